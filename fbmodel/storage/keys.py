"""A key file, read once. It may be a pipe, and what it holds should not change under a server."""

import os
from dataclasses import dataclass, field

from fbmodel.errors import SignatureError
from fbmodel.options import Location
from fbmodel.storage.urls import refuse_url

_MOST_BYTES = 1 << 16


@dataclass(frozen=True)
class Key:
    """It serves wherever the path of a key does."""

    path: str
    content: bytes = field(repr=False)

    def read_bytes(self) -> bytes:
        return self.content

    def __fspath__(self) -> str:
        return self.path


def read_key(key: Location) -> Key:
    if isinstance(key, Key):
        return key
    # The error of a missing file would put the key in a log.
    if "-----BEGIN" in (path := os.fsdecode(key)):
        raise SignatureError("a key is given by the path of its file, and this is the key's own text")
    refuse_url(path)
    with open(path, "rb") as file:
        return Key(path, file.read(_MOST_BYTES))
