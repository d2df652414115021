"""One interface over everything that a model can be read from."""

import errno
import io
import mmap
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import IO, Any, NamedTuple, Union, cast

import numpy as np

from fbmodel.errors import CorruptFileError, SerializationError, TruncatedFileError
from fbmodel.options import Mode
from fbmodel.storage.in_use import use_under_way
from fbmodel.storage.mapping import Bytes, map_file, read_file
from fbmodel.storage.paths import is_inside_folder, paths_beside
from fbmodel.storage.read_cache import ReadCache
from fbmodel.storage.system import advise, changed_ns, open_to_read
from fbmodel.storage.urls import local_path, refuse_url, without_credentials
from fbmodel.storage.watch import UNWATCHED, Watch, watched

Source = Union[str, "os.PathLike[str]", IO[bytes], bytes, bytearray, memoryview, Bytes, "InputFile"]

PATH_TYPES = (str, os.PathLike)
HEAD_BYTES = 4096
FETCH_AGAIN = "fetch or copy it again"

_CHUNK_BYTES = 64 << 20


class MissingSiblingError(CorruptFileError):
    """A file that another refers to is not beside it."""


class FileIdentity(NamedTuple):
    """What tells one state of a local file from another without reading it."""

    device: int
    inode: int
    size: int
    changed_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> "FileIdentity":
        return cls(status.st_dev, status.st_ino, status.st_size, changed_ns(status))


class _Head:
    """A file's first bytes, which every probe looks at. Like `cached_property`, without its lock."""

    def __get__(self, file: "InputFile | None", owner: type) -> bytes:
        if file is None:
            return b""
        head = vars(file)["head"] = file._copy_of(0, min(file.size, HEAD_BYTES))
        return head


class InputFile:
    """The bytes of a path, a buffer, or a binary file object from its current position.

    `mode` is as for `load`. `size` is in bytes. `name` is for messages, and has no credentials.
    """

    name: str
    size: int
    mode: Mode
    buffer: Bytes | None = None  # All the bytes, or None in a subclass that fetches each range on demand.
    path: str | None = None  # Set for a local file.
    _url: str | None = None
    _status: os.stat_result | None = None
    watch: Watch = UNWATCHED  # That of the buffer.
    head = cast(bytes, _Head())
    siblings: tuple["InputFile", ...] = ()
    _read_cache: ReadCache | None = None
    _has_page_cache = False

    def __init__(self, file: Source, mode: Mode = "mmap") -> None:
        self.mode = mode
        if isinstance(file, PATH_TYPES):
            self._open_path(local_path(file if type(file) is str else os.fsdecode(file)))
        elif isinstance(file, bytes | bytearray | memoryview | np.ndarray | mmap.mmap):
            self.name = "<buffer>"
            self._adopt(file)
        elif hasattr(file, "read") and not isinstance(file, io.TextIOBase | InputFile):
            self._open_stream(file)
        else:
            raise TypeError(f"expected a path, a buffer or a binary file object, not {type(file).__name__}")

    @property
    def identity(self) -> FileIdentity | None:
        return FileIdentity.of(self._status) if self._status and self.path else None

    @property
    def place(self) -> str:
        """The absolute path, or else the whole URL with its credentials. It is never shown or stored."""
        return self.path or self._url or self.name

    def read(self, offset: int, length: int) -> Bytes:
        """`length` bytes at `offset`: a view wherever `buffer` is set."""
        self.check_range(offset, length)
        return np.ndarray(length, np.uint8, self.buffer, offset)

    def chunks(self, offset: int, length: int) -> Iterator[Bytes]:
        """A range in pieces, for work that need not hold all of it at once."""
        for start in range(offset, offset + length, _CHUNK_BYTES):
            yield self.read(start, min(_CHUNK_BYTES, offset + length - start))

    def peek(self, offset: int, length: int) -> bytes:
        """Up to `length` bytes, for parsing: fewer where the file ends first. None is fetched twice."""
        end = offset + length if offset + length < self.size else self.size
        if not 0 <= offset < end:
            return b""
        if end <= HEAD_BYTES:
            return self.head[offset:end]
        if self.buffer is not None or self._has_page_cache:
            return self._copy_of(offset, end - offset)
        if self._read_cache is None:
            self._read_cache = ReadCache(self.size)
        return self._read_cache.read(offset, end - offset, self._copy_of)

    def _copy_of(self, offset: int, length: int) -> bytes:
        if self.buffer is None:
            return self.read(offset, length).tobytes()
        return self.buffer.data[offset : offset + length].tobytes()

    def whole(self) -> "InputFile":
        """The same bytes in a file that has a `buffer`, for a format that cannot be read by ranges."""
        return self

    def serves_parts(self) -> bool:
        """Whether any range can be had on its own, and is of the same state of the file as all others."""
        return self.buffer is not None

    def trust_ranges(self) -> None:
        """Say that checksums will tell if two ranges come from different states of the file."""

    def expecting(self, ranges: Iterable[tuple[int, int]]) -> AbstractContextManager[None]:
        """While these offsets and sizes are read, a remote file fetches them together."""
        return nullcontext()

    def release(self) -> None:
        """Give back the descriptor of a file that was opened only to be peeked at."""

    def release_pages(self) -> None:
        """Stop what has been read from counting against this process. Views stay valid."""
        if self.mode == "mmap" and (mapping := getattr(self.buffer, "_mmap", None)):
            advise(mapping, "MADV_DONTNEED")

    def check_range(self, offset: int, length: int) -> None:
        if offset < 0 or length < 0:
            raise CorruptFileError(f"{self.name}: a negative offset or length ({offset}, {length})")
        if offset + length > self.size:
            raise TruncatedFileError(f"{self.name}: {truncation(self.size, offset + length)}")

    def sibling(self, location: str) -> "InputFile":
        """Open a file that this one refers to. Its name may not lead out of this file's folder."""
        if not is_inside_folder(location):
            raise CorruptFileError(
                f"{self.name}: refers to {location!r}, which is not a path inside its own folder"
            )
        return self.with_sibling(self._open_sibling(location))

    def with_sibling(self, opened: "InputFile") -> "InputFile":
        """Count another file as part of this one. Returns what to read it from."""
        self.siblings += (opened,)
        return opened

    def _open_sibling(self, location: str) -> "InputFile":
        if self.path is None:
            raise SerializationError(f"{self.name}: refers to the file {location!r}; load it by its path")
        for path in paths_beside(self.path, location):
            if os.path.isfile(path):
                return InputFile(path, self.mode)
        raise self._missing_sibling(location)

    def _missing_sibling(self, location: str) -> CorruptFileError:
        return MissingSiblingError(f"{self.name}: needs {location!r} beside it, and that file is missing")

    def _open_path(self, path: str) -> None:
        self.name = path
        if ":" in path:
            refuse_url(path)
        descriptor = open_to_read(path)
        try:
            status = os.fstat(descriptor)
            if stat.S_ISREG(status.st_mode):
                is_absolute = path[0] == os.sep == "/" or os.path.isabs(path)
                self.path = path if is_absolute else os.path.join(os.getcwd(), path)
                self._load(descriptor, status)
            elif stat.S_ISFIFO(status.st_mode):
                self._adopt(io.FileIO(descriptor, closefd=False).readall())
            elif stat.S_ISDIR(status.st_mode):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
            else:
                raise SerializationError(f"{path}: is a device or socket, not a file")
        finally:
            os.close(descriptor)

    def _open_stream(self, stream: IO[bytes]) -> None:
        self.name = stream_name(stream)
        if is_plain_file(stream):
            stream.flush()
            self._load(stream.fileno(), os.fstat(stream.fileno()))
            if start := min(stream.tell(), self.size):
                self.watch.start = start
                self.own(self.read(start, self.size - start), self.watch)
        elif isinstance(stream, io.BytesIO):
            self._adopt(memoryview(stream.getvalue())[stream.tell() :])
        else:
            start = stream.tell() if is_seekable(stream) else -1
            self._adopt(stream.read())
            if start >= 0:
                stream.seek(start)

    def own(self, buffer: Bytes, watch: Watch) -> None:
        self.buffer, self.watch, self.size = watched(buffer, watch), watch, buffer.size

    def _load(self, descriptor: int, status: os.stat_result) -> None:
        self._status = status
        size = self.size = status.st_size
        if not size:
            self._adopt(b"")
        elif self.mode == "read":
            self.own(read_file(descriptor, size, self.name), Watch(self.name, None, self.path))
            Watch(self.name, status, self.path, descriptor).confirm()
        else:
            buffer: Any = map_file(descriptor, size, self.path, writable=self.mode == "cow")
            # The mapping has taken the lowest free descriptor, which is usually the next.
            watch = self.watch = buffer._watch = Watch(self.name, status, self.path, descriptor + 1)
            self.buffer, watch.is_writable = buffer, self.mode == "cow"
            if (use := use_under_way()) and use.strictly:
                use.hold(watch)

    def _adopt(self, memory: Any) -> None:
        buffer, watch = np.frombuffer(memoryview(memory).toreadonly(), np.uint8), Watch(self.name)
        if self.mode == "cow":
            watch.original, watch.is_writable = buffer, True
        if self.mode != "mmap":
            buffer = buffer.copy()
            buffer.flags.writeable = self.mode == "cow"
        self.own(buffer, watch)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}, {self.size:,} bytes>"


def family_of(file: InputFile) -> tuple[InputFile, ...]:
    """The file, its siblings, and theirs."""
    return file, *(member for sibling in file.siblings for member in family_of(sibling))


def named_buffer(name: str, data: Bytes | bytes) -> InputFile:
    file = InputFile(data)
    file.name = name
    return file


def truncation(size: int, needed: int, *, exact: bool = True) -> str:
    """What to say of a file of `size` bytes whose content calls for `needed`."""
    return f"truncated, {size:,} of {'' if exact else 'at least '}{needed:,} bytes; {FETCH_AGAIN}"


def stream_name(stream: object) -> str:
    return without_credentials(str(getattr(stream, "name", "<stream>")))


def is_seekable(stream: object) -> bool:
    return bool(getattr(stream, "seekable", bool)())


def is_plain_file(stream: object) -> bool:
    """Whether the stream's bytes are its descriptor's. A gzip stream, say, has a descriptor but differs."""
    raw = (
        stream.raw
        if isinstance(stream, io.BufferedReader | io.BufferedWriter | io.BufferedRandom)
        else stream
    )
    return isinstance(raw, io.FileIO) and stat.S_ISREG(os.fstat(raw.fileno()).st_mode)
