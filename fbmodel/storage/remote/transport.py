"""What a `RemoteInputFile` needs of a protocol, and the errors that all protocols share."""

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import IO, Protocol

from fbmodel.errors import FbmodelError, SerializationError
from fbmodel.storage.mapping import Bytes

HEAD_BYTES = 64 << 10


class RangesIgnored(Exception):
    """The server answered a request for a range with the whole file."""


class Transport(Protocol):
    """One state of a remote file. Once that state is gone, `fetch` and `download` raise."""

    size: int | None
    version: str
    head: bytes

    def fetch(self, offset: int, length: int) -> Bytes:
        """A new array from one request."""

    def download(self, stream: IO[bytes]) -> None:
        """Write the whole file, from one request."""


def changed(name: str) -> SerializationError:
    return SerializationError(f"{name}: changed while it was being read; load it again")


@contextlib.contextmanager
def translated_errors(name: str, action: str) -> Iterator[None]:
    """Each protocol's client has exceptions of its own, with no base class in common."""
    try:
        yield
    except (FbmodelError, RangesIgnored, IsADirectoryError):
        raise
    except FileNotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name) from error
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise SerializationError(
            f"{name}: cannot {action} it ({reason}); check the address, the network and your credentials"
        ) from error
