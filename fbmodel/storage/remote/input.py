"""An `InputFile` that fetches each range when it is asked for."""

import contextlib
import posixpath
import tempfile
import threading
from collections.abc import Iterable, Iterator
from urllib.parse import quote, urlsplit

import numpy as np

from fbmodel.options import Mode
from fbmodel.storage.input import InputFile
from fbmodel.storage.mapping import Bytes
from fbmodel.storage.remote import filesystems
from fbmodel.storage.remote.http import HttpTransport
from fbmodel.storage.remote.hub import commit_of, hub_transport
from fbmodel.storage.remote.read_ahead import ReadAhead
from fbmodel.storage.remote.transport import RangesIgnored, Transport, changed, translated_errors
from fbmodel.storage.strided_reads import MERGED_BYTES
from fbmodel.storage.urls import is_http, without_credentials


class RemoteInputFile(InputFile):
    """One state of the file at a URL: a read gives that state's bytes, or raises.

    `version` is stable while the file is unchanged, and "" if the server has nothing to tell states apart by.
    """

    def __init__(self, url: str, mode: Mode = "mmap", commit: str | None = None) -> None:
        """`commit` holds a file of the hub to the revision of the others of its model."""
        self.name, self._url, self.mode = without_credentials(url), url, mode
        self._ahead: ReadAhead | None = None
        self._copy: InputFile | None = None
        self._lock = threading.Lock()
        self._kept: dict[tuple[int, int], Bytes] = {}
        self._keeping_threads: set[int] = set()
        with translated_errors(url, "read"):
            self._commit = commit or commit_of(url)
            self._transport = transport = _connect(url, self._commit)
            self.version = transport.version
            self.size = self._downloaded().size if transport.size is None else transport.size
        # Without a version, only a format's checksums could tell that two ranges belong together.
        self._ranges_are_safe = bool(self.version)

    def trust_ranges(self) -> None:
        self._ranges_are_safe = True

    def serves_parts(self) -> bool:
        return bool(self.version) or self.has_copy

    def whole(self) -> InputFile:
        if self._copy is None:
            self._copy = InputFile(self.read(0, self.size))
        # Later reads come from the copy, so it must not see what is written.
        return InputFile(self._copy.read(0, self.size), "cow") if self.mode == "cow" else self._copy

    @property
    def has_copy(self) -> bool:
        """Whether reads come from a local copy of the whole file."""
        return self._copy is not None

    def read_from(self, copy: InputFile) -> None:
        """Answer later reads from `copy`, a read-only file that the caller knows to have the same bytes."""
        self._copy = copy

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        """Keep the ranges that this thread reads meanwhile, so that they are never fetched again."""
        self._keeping_threads.add(threading.get_ident())
        try:
            yield
        finally:
            self._keeping_threads.discard(threading.get_ident())

    @contextlib.contextmanager
    def expecting(self, ranges: Iterable[tuple[int, int]]) -> Iterator[None]:
        """Meanwhile, these offsets and sizes come in merged requests, several at a time."""
        if self._copy is not None or not self._ranges_are_safe or self._ahead is not None:
            yield
            return
        with contextlib.closing(ReadAhead(set(ranges) - self._kept.keys(), self._fetch)) as self._ahead:
            try:
                yield
            finally:
                self._ahead = None

    def chunks(self, offset: int, length: int) -> Iterator[Bytes]:
        if self._ahead is None or (offset, length) in self._kept:
            return super().chunks(offset, length)
        self.check_range(offset, length)
        # In pieces of one request, so that none has to be put together.
        starts = range(offset, offset + length, MERGED_BYTES)
        return (self.read(start, min(MERGED_BYTES, offset + length - start)) for start in starts)

    def read(self, offset: int, length: int) -> Bytes:
        self.check_range(offset, length)
        # What lies in a local copy is read there, so that a cache entry can borrow it.
        head = self._transport.head if self._copy is None else b""
        if not length or offset + length <= len(head):
            data = np.frombuffer(head[offset : offset + length], np.uint8)
        elif (offset, length) in self._kept:
            data = self._kept[offset, length]
        else:
            with translated_errors(self.place, "read"):
                ahead = self._ahead
                data = ahead.read(offset, length) if ahead else self._fetch(offset, length)
            # A part of a merged request is no one reader's to write to.
            data.flags.writeable = data.flags.writeable and ahead is None
            if threading.get_ident() in self._keeping_threads:
                data.flags.writeable = False
                self._kept[offset, length] = data
        if self.mode == "cow":
            return data if data.flags.writeable else data.copy()
        data.flags.writeable = False
        return data

    def _fetch(self, offset: int, length: int) -> Bytes:
        if self._copy is None and self._ranges_are_safe:
            try:
                return self._transport.fetch(offset, length)
            except RangesIgnored:
                pass
        return self._downloaded().read(offset, length)

    def _downloaded(self) -> InputFile:
        """The whole file from a single response, in a temporary file."""
        with self._lock:
            if self._copy is None:
                with tempfile.TemporaryFile() as spool:
                    self._transport.download(spool)
                    spool.seek(0)
                    copy = InputFile(spool)
                size, head = self._transport.size, self._transport.head
                if size not in (None, copy.size) or copy.read(0, min(len(head), copy.size)).tobytes() != head:
                    raise changed(self.name)
                self._copy = copy
            return self._copy

    def _open_sibling(self, location: str) -> InputFile:
        if is_http(self.place):
            # The query stays: it may be a signature that covers the whole folder, and the server is the same.
            parts = urlsplit(self.place)
            url = parts._replace(path=posixpath.join(posixpath.dirname(parts.path), quote(location))).geturl()
        else:
            url = f"{self.place.rpartition('/')[0]}/{posixpath.normpath(location)}"
        try:
            return RemoteInputFile(url, self.mode, self._commit)
        except (FileNotFoundError, IsADirectoryError):
            raise self._missing_sibling(location) from None


def _connect(url: str, commit: str | None) -> Transport:
    if is_http(url):
        return HttpTransport(without_credentials(url), url)
    scheme = filesystems.scheme_of(url)
    if scheme == "hf":
        return hub_transport(url, commit)
    if scheme in filesystems.S3_SCHEMES:
        return filesystems.S3Transport(url)
    return filesystems.FilesystemTransport(url)
