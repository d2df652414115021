"""A download in the cache: its bytes from offset 0, then a JSON table that describes them, and a trailer."""

import contextlib
import json
import mmap
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import xxhash

from fbmodel.storage import cache
from fbmodel.storage.atomic import replacing
from fbmodel.storage.cache import CacheError, Key
from fbmodel.storage.cache_space import check_room
from fbmodel.storage.mapping import Bytes
from fbmodel.storage.system import read_at

_MAGIC = b"FBMCACHE"
# The table's size and checksum, then the magic.
_TRAILER = struct.Struct("<QQ8s")
_MAX_TABLE_BYTES = 16 << 20


class Entry:
    """An open entry whose table is sound. Raises `CacheError`, or `OSError` if it cannot be read."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.descriptor = stream.fileno()
        end = os.fstat(self.descriptor).st_size - _TRAILER.size
        trailer = read_at(self.descriptor, _TRAILER.size, max(end, 0)).rjust(_TRAILER.size)
        size, checksum, magic = _TRAILER.unpack(trailer)
        if magic != _MAGIC or size > min(end, _MAX_TABLE_BYTES):
            raise CacheError("the cache entry is damaged: its end is missing")
        table = read_at(self.descriptor, size, end - size)
        if xxhash.xxh3_64_intdigest(table) != checksum:
            raise CacheError("the cache entry is damaged: its table does not match its checksum")
        self._table = json.loads(table)
        self.state: str = self._table["state"]
        self.description: dict[str, Any] = self._table["description"]
        self.data_size: int = self._table["data"][0]
        if self.data_size > end:
            raise CacheError("the cache entry is damaged: some of its data is missing")

    def check(self) -> None:
        with (
            mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ) as mapping,
            memoryview(mapping)[: self.data_size] as data,
        ):
            if xxhash.xxh3_64_intdigest(data) != self._table["data"][1]:
                raise CacheError("the cache entry is damaged: its data does not match its checksum")


@contextlib.contextmanager
def reading(key: Key) -> Iterator[Entry]:
    with open(key.path, "rb", buffering=0) as stream:
        entry = Entry(stream)
        if entry.state != key.state:
            raise CacheError("the cache entry is stale: the model's file has changed")
        yield entry
        cache.mark_used(key.path, entry.descriptor)


def is_sound(key: Key, *, log: bool = False) -> bool:
    """Whether the entry is there, current and undamaged. With `log`, says what is wrong with it."""
    try:
        with reading(key) as entry:
            entry.check()
    except FileNotFoundError:
        return False
    except (CacheError, OSError) as error:
        if log:
            cache.logger().info("%s: making a new entry, because %s", key.description["source"], str(error))
        return False
    return True


def describe(path: str) -> dict[str, Any]:
    """What an entry was made from. Empty if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as stream:
            return Entry(stream).description
    except (CacheError, OSError):
        return {}


def write_entry(key: Key, chunks: Iterable[Bytes], check: Callable[[int], None]) -> None:
    """The entry appears, whole, unless `check` raises. That is given a descriptor of the data."""
    # Replacing a file would sync it first, and the checksums already cover a crash.
    with contextlib.suppress(FileNotFoundError):
        os.unlink(key.path)
    with replacing(key.path) as stream:
        hasher = xxhash.xxh3_64()
        for chunk in chunks:
            hasher.update(chunk.data)
            stream.write(chunk.data)
        stream.flush()
        check(stream.fileno())
        data = stream.tell(), hasher.intdigest()
        table = json.dumps({"state": key.state, "description": key.description, "data": data}).encode()
        stream.write(table + _TRAILER.pack(len(table), xxhash.xxh3_64_intdigest(table), _MAGIC))
        check_room(stream.tell())
    cache.mark_used(key.path)
