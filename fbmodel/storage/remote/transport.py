"""What a `RemoteInputFile` needs of a protocol, and the errors that all protocols share."""

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import IO, Protocol

from fbmodel.errors import FbmodelError, SerializationError
from fbmodel.storage.mapping import Bytes
from fbmodel.storage.urls import redacted, without_credentials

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


def changed(url: str) -> SerializationError:
    return SerializationError(f"{without_credentials(url)}: changed while it was being read; load it again")


def a_folder(url: str) -> IsADirectoryError:
    return IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), without_credentials(url))


@contextlib.contextmanager
def translated_errors(url: str, action: str) -> Iterator[None]:
    """Each protocol's client has exceptions of its own, with no base class in common.

    None is kept as a cause, since it may quote the URL whole, or a signed one to which that redirects.
    """
    try:
        yield
    except Exception as error:
        translated = _translated(error, url, action)
        try:
            raise translated from None
        finally:
            translated.__context__ = None


def _translated(error: Exception, url: str, action: str) -> Exception:
    name = without_credentials(url)
    if isinstance(error, FbmodelError | RangesIgnored):
        return error
    if isinstance(error, IsADirectoryError):
        return a_folder(url)
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
    reason = redacted(str(error), url).strip().partition("\n")[0] or type(error).__name__
    return SerializationError(
        f"{name}: cannot {action} it ({reason}); check the address, the network and your credentials"
    )
