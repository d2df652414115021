"""One interface over everything that a model can be written to."""

import contextlib
import errno
import io
import os
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, Union

import xxhash

from fbmodel.errors import SerializationError
from fbmodel.storage import system
from fbmodel.storage.atomic import Guard, replacing
from fbmodel.storage.in_use import use_under_way
from fbmodel.storage.input import is_plain_file, stream_name
from fbmodel.storage.paths import named_descriptor
from fbmodel.storage.urls import is_url, local_path, refuse_url, without_credentials

# What only a URL or a stream needs is imported on first use, to keep it out of `import fbmodel`.

Target = Union[str, "os.PathLike[str]", IO[bytes], "OutputFile"]

_RESERVED_FROM_BYTES = 1 << 20


class Written(NamedTuple):
    """What a codec reports of its dump. `tensor_bytes` is the part of `total_bytes` that is tensor data."""

    total_bytes: int
    tensor_bytes: int
    content_hash: str


class HashingWriter:
    """A forward-only stream that counts and hashes what passes through it."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._hash = xxhash.xxh3_128()
        self._size = 0

    def write(self, data: Any) -> int:
        self._hash.update(data)
        count = self._stream.write(data)
        self._size += count
        return count

    def tell(self) -> int:
        return self._size

    def flush(self) -> None:
        self._stream.flush()

    def written(self, tensor_bytes: int) -> Written:
        return Written(self._size, tensor_bytes, self._hash.hexdigest())


class OutputFile:
    """A path or URL, replaced atomically, or a binary file object, written from its current position."""

    def __init__(self, file: Target) -> None:
        self.path: str | None = None  # Unlike `name`, it has a URL whole, with its credentials.
        self._stream: IO[bytes] | None = None
        self._access_from: str | None = None
        # Files that a second file must not replace.
        self.spared: tuple[str, ...] = ()
        # For a path. `review` is given the finished file, and either may raise to keep the old one.
        self.review: Callable[[IO[bytes]], None] | None = None
        self.guard: Guard = contextlib.nullcontext
        if isinstance(file, OutputFile):
            self.name: str = file.name
            self.path, self._stream = file.path, file._stream
        elif isinstance(file, str | os.PathLike):
            self.path = local_path(os.fsdecode(file))
            if ":" in self.path and not is_url(self.path):
                refuse_url(self.path)
            self.name = without_credentials(self.path)
        elif hasattr(file, "write") and not isinstance(file, io.TextIOBase):
            self.name, self._stream = stream_name(file), file
        else:
            raise TypeError(f"expected a path or a binary file object, not {type(file).__name__}")

    @contextlib.contextmanager
    def seekable(self, *, durable: bool = False, size: int = 0) -> Iterator[IO[bytes]]:
        """Yield a stream that can seek, not always at position 0. Leave it at the end of what you wrote.

        `size`, if given, is exactly how much will be written.
        """
        if self.path is not None and is_url(self.path):
            from fbmodel.storage.remote.filesystems import uploading

            writing = uploading(self.path)
        elif self.path is not None:
            writing = _writing_path(self, self.path, durable, size)
        else:
            assert self._stream is not None
            writing = _writing_stream(self._stream, durable)
        with writing as stream:
            yield stream
            if use := use_under_way():
                use.confirm()  # What follows cannot be taken back.

    @contextlib.contextmanager
    def sequential(self, *, durable: bool = False) -> Iterator[HashingWriter]:
        """For formats that are written front to back and hold no hash of their own."""
        with self.seekable(durable=durable) as stream:
            yield HashingWriter(stream)

    def companion(self, location: str) -> "OutputFile":
        """A second file, which if it is new is open to the same users as this one."""
        second = OutputFile(location)
        second._access_from, second.guard = self.path, self.guard
        return second

    def has_folder(self) -> bool:
        """Whether a second file could lie beside this one."""
        return self.path is not None and named_descriptor(self.path) is None and not _is_device(self.path)

    def path_in_folder(self) -> str:
        """The path, for a save that needs a second file."""
        if self.path is None or not self.has_folder():
            raise SerializationError(f"{self.name}: this needs a second file beside it; save to a path")
        return self.path

    def __repr__(self) -> str:
        return f"<OutputFile {self.name!r}>"


@contextlib.contextmanager
def _writing_path(file: OutputFile, path: str, durable: bool, size: int) -> Iterator[IO[bytes]]:
    if os.path.isdir(path) or not os.path.basename(path):
        hint = "; for a hub-style folder, end its name with a slash" if os.path.basename(path) else ""
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR) + hint, path)
    if (descriptor := named_descriptor(path)) is not None:
        # Opening /dev/stdout anew would empty a file that the shell opened to append to.
        with open(descriptor, "wb", closefd=False) as opened, _writing_stream(opened, durable) as stream:
            yield stream
    elif _is_device(path):
        with open(path, "wb") as device, _writing_stream(device, durable) as stream:
            yield stream
    else:
        with replacing(path, durable=durable, access_from=file._access_from, guard=file.guard) as stream:
            if size >= _RESERVED_FROM_BYTES:
                system.reserve(stream.fileno(), size)
            yield stream
            if file.review is not None:
                file.review(stream)


def _is_device(path: str) -> bool:
    """A pipe or device is written to, never replaced."""
    return os.path.exists(path) and not os.path.isfile(path)


@contextlib.contextmanager
def _writing_stream(stream: IO[bytes], durable: bool) -> Iterator[IO[bytes]]:
    plain = is_plain_file(stream)
    # An unbuffered file may write short, and one that appends cannot go back to write an index.
    if isinstance(stream, io.BytesIO) or (
        plain and isinstance(stream, io.BufferedIOBase) and not system.may_append(stream)
    ):
        yield stream
    else:
        import tempfile

        with tempfile.TemporaryFile() as spool:
            yield spool
            spool.seek(0)
            while chunk := spool.read(1 << 20):
                _write_fully(stream, chunk)
    if hasattr(stream, "flush"):
        stream.flush()
    if durable and plain:
        system.sync(stream.fileno())


def _write_fully(stream: IO[bytes], chunk: bytes) -> None:
    while chunk:
        count = stream.write(chunk)
        chunk = chunk[count or 0 :] if isinstance(stream, io.RawIOBase) else b""
