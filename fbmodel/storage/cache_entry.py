"""One file in the cache: data from offset 0, then small named parts, a JSON table of them, and a trailer."""

import contextlib
import json
import mmap
import os
import struct
import threading
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import xxhash

from fbmodel.storage import cache
from fbmodel.storage.atomic import replacing
from fbmodel.storage.cache import CacheError

# The engine silently copies a packed weight that is not aligned to 256 bytes.
ALIGNMENT = 4096

_MAGIC = b"FBMCACHE"
# The table's size and checksum, then the magic.
_TRAILER = struct.Struct("<QQ8s")
_MAX_TABLE_BYTES = 16 << 20


class Key(NamedTuple):
    """A changed source keeps its `path`, and so replaces its old entry, but has another `state`."""

    path: str
    state: str
    description: dict[str, Any]


class Entry:
    """An open entry whose table is sound. Raises `CacheError`, or `OSError` if it cannot be read."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.descriptor = stream.fileno()
        end = os.fstat(self.descriptor).st_size - _TRAILER.size
        trailer = os.pread(self.descriptor, _TRAILER.size, max(end, 0)).rjust(_TRAILER.size)
        size, checksum, magic = _TRAILER.unpack(trailer)
        if magic != _MAGIC or size > min(end, _MAX_TABLE_BYTES):
            raise CacheError("the cache entry is damaged: its end is missing")
        self._table = json.loads(self._read("table", end - size, size, checksum))
        self.state: str = self._table["state"]
        self.description: dict[str, Any] = self._table["description"]
        self.data_size: int = self._table["data"][0]
        if self.data_size > end:
            raise CacheError("the cache entry is damaged: some of its data is missing")

    def part(self, name: str) -> bytes:
        return self._read(name, *self._table["parts"][name])

    def check(self) -> None:
        with self.checking_data():
            for name in self._table["parts"]:
                self.part(name)

    @contextlib.contextmanager
    def checking_data(self) -> Iterator[None]:
        """Hash the data in a thread while the block runs, and raise at its end if it is damaged."""
        # One call for all of it, which needs the GIL only to start: the engine may hold that throughout.
        # The mapping is then dropped, so that pages which the engine does not use do not stay resident.
        with (
            mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ) as mapping,
            memoryview(mapping)[: self.data_size] as data,
        ):
            hasher = xxhash.xxh3_64()
            hashing = threading.Thread(target=hasher.update, args=(data,))
            hashing.start()
            try:
                yield
            finally:
                hashing.join()
                if hasher.intdigest() != self._table["data"][1]:
                    raise CacheError("the cache entry is damaged: its data does not match its checksum")

    def _read(self, name: str, offset: int, size: int, checksum: int) -> bytes:
        content = os.pread(self.descriptor, size, offset)
        if xxhash.xxh3_64_intdigest(content) != checksum:
            raise CacheError(f"the cache entry is damaged: its {name} does not match its checksum")
        return content


@contextlib.contextmanager
def reading(key: Key) -> Iterator[Entry]:
    with open(key.path, "rb", buffering=0) as stream:
        entry = Entry(stream)
        if entry.state != key.state:
            raise CacheError("the cache entry is stale: the model's file has changed")
        yield entry
    cache.mark_used(key.path)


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


class EntryWriter:
    """Collects an entry's data, and in `parts` the small things that go with it."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream
        self.parts: dict[str, bytes] = {}
        self._hasher = xxhash.xxh3_64()

    def align(self) -> int:
        """Pad the data, and return the offset of what is written next."""
        self.write(bytes(-self.stream.tell() % ALIGNMENT))
        return self.stream.tell()

    def write(self, data: Any) -> None:
        self._hasher.update(data)
        self.stream.write(data)

    def finish(self, key: Key) -> None:
        data, parts = (self.stream.tell(), self._hasher.intdigest()), {}
        for name, content in self.parts.items():
            parts[name] = self.stream.tell(), len(content), xxhash.xxh3_64_intdigest(content)
            self.stream.write(content)
        fields = {"state": key.state, "description": key.description, "data": data, "parts": parts}
        table = json.dumps(fields).encode()
        self.stream.write(table + _TRAILER.pack(len(table), xxhash.xxh3_64_intdigest(table), _MAGIC))
        cache.check_room(self.stream.tell())


@contextlib.contextmanager
def creating(key: Key) -> Iterator[EntryWriter]:
    """The entry appears, whole, if the block ends without an error."""
    # Replacing a file would sync it first, and the checksums already cover a crash.
    with contextlib.suppress(FileNotFoundError):
        os.unlink(key.path)
    with replacing(key.path) as stream:
        writer = EntryWriter(stream)
        yield writer
        writer.finish(key)
