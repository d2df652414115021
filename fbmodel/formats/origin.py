"""Where a loaded model came from."""

import contextlib
import functools
import posixpath
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple, cast

from fbmodel.errors import ChecksumError, SerializationError
from fbmodel.formats.codec import Borrowing, Checked, Contents, Finding
from fbmodel.formats.registry import codec_for
from fbmodel.ir.stored import StoredTensor
from fbmodel.ir.tensors import AnyTensor
from fbmodel.options import GraphDumpFormat, GraphLoadConfig
from fbmodel.storage import Bytes, InputFile
from fbmodel.storage.in_use import FilesInUse
from fbmodel.storage.input import family_of
from fbmodel.storage.paths import is_same_place, signature_place
from fbmodel.storage.provenance import Provenance
from fbmodel.storage.urls import without_credentials

if TYPE_CHECKING:
    from fbmodel.storage.checksum_state import ChecksumState
    from fbmodel.storage.remote.input import RemoteInputFile

# What only remote files need is imported on first use, to keep it out of `import fbmodel`.


class Origin(NamedTuple):
    """The file, what it was found to be, and how it was read. `folder` is set if the caller named one."""

    source: InputFile
    found: Finding
    format: GraphDumpFormat
    config: GraphLoadConfig
    contents: Contents
    folder: str | None = None
    asset_files: tuple[str, ...] = ()

    @property
    def files(self) -> tuple[InputFile, ...]:
        """The source, and the shards, external data or bases that it refers to."""
        return tuple(dict.fromkeys(family_of(self.source))) if self.source.siblings else (self.source,)

    @property
    def own_files(self) -> tuple[InputFile, ...]:
        """Without those of an overlay's base."""
        return (self.source,) if self.contents.base else self.files

    @property
    def is_split(self) -> bool:
        """Whether it has shards or external data. An overlay's base is neither."""
        return bool(self.source.siblings) and self.contents.base is None

    def content_hash(self) -> str | None:
        return self.contents.content_hash()

    def content_hashes(self) -> dict[InputFile, str | None]:
        """Of the source and its bases. A base goes by its own, so that all its overlays find one copy."""
        hashes, base = {self.source: self.content_hash()}, self.contents.base
        while base is not None:
            hashes[base.source], base = base.content_hash(), base.further
        return hashes

    def provenance(self) -> Provenance:
        unopened = (
            [posixpath.join(self.folder, name) for name in ("", *self.asset_files)] if self.folder else []
        )
        statuses = {file.place: file._status for file in self.files if file._status}
        base = self.contents.base and self.contents.base.source.place
        return Provenance(self.source.place, dict.fromkeys(unopened) | statuses, base)

    def verify(self) -> Checked:
        """Check every checksum, if the format has them."""
        # Of a base, only what is borrowed is read.
        whole = [file.watch for file in self.own_files if file.watch.checksums]
        bases = [f for f in self.files[len(self.own_files) :] if f.mode != "cow" and f.watch.checksums]
        with self.in_use():
            try:
                checked = self.contents.verify()
            except ChecksumError:
                for file in self.files:
                    file.watch.forget_check()
                raise
        for watch in whole:
            cast("ChecksumState", watch.checksums).is_complete = True
            watch.remember_check()
        for file in bases:
            cast("ChecksumState", file.watch.checksums).count_noted(cast(Bytes, file.buffer))
            file.watch.remember_check()
        return checked

    def in_use(self, *, trusting: bool = False) -> FilesInUse:
        """For a `with` statement that reads the model's files."""
        return FilesInUse([file.watch for file in self.files], trusting=trusting)

    def is_made_of(self, location: str) -> bool:
        """Whether writing to a path or URL would replace one of the model's files."""
        places = [file.place for file in self.files]
        places += [signature_place(self.source.place)] if self.config.key else []
        assets = (without_credentials(posixpath.join(self.folder or "", name)) for name in self.asset_files)
        return any(is_same_place(location, place) for place in places) or any(
            is_same_place(without_credentials(location), asset) for asset in assets
        )

    def download(self) -> list[InputFile]:
        """Bring the remote files into the cache, and read them from there. Returns the new copies."""
        if not (remote := self._remote_files()):
            return []
        from fbmodel.formats.downloads import download

        # Bases come first, since they are needed to check their overlays.
        hashes, checks = self.content_hashes(), self._copy_checks()
        copies = [download(file, hashes.get(file), checks.get(file)) for file in reversed(remote)]
        return [copy for copy in copies if copy is not None]

    @contextlib.contextmanager
    def keeping_ranges(self) -> Iterator[None]:
        """What is fetched inside the `with` statement is not fetched again."""
        with contextlib.ExitStack() as stack:
            for file in self._remote_files():
                stack.enter_context(file.keeping())
            yield

    @contextlib.contextmanager
    def reading_ahead(self, tensors: Callable[[], Iterable[AnyTensor]]) -> Iterator[None]:
        """While these tensors are read from a remote file, neighbours come in one request."""
        ranges: dict[InputFile, list[tuple[int, int]]] = {file: [] for file in self._remote_files()}
        if not ranges:
            yield
            return
        from fbmodel.formats.zip_member import in_archive

        for tensor in tensors():
            if isinstance(tensor, StoredTensor):
                extent = in_archive(tensor.extent)
                ranges.get(extent.source, []).append((extent.offset, extent.size))
        with contextlib.ExitStack() as stack:
            for file in self._remote_files():
                stack.enter_context(file.expecting(ranges[file]))
            yield

    def _remote_files(self) -> list["RemoteInputFile"]:
        return [cast("RemoteInputFile", file) for file in self.files if file.buffer is None]

    def _copy_checks(self) -> dict[InputFile, Callable[[InputFile], None]]:
        checks: dict[InputFile, Callable[[InputFile], None]] = {}
        file, content_hash, base = self.source, self.content_hash(), self.contents.base
        while base is not None:
            checks[file] = base.verify_copy
            if (content_hash := base.content_hash()) is None:
                # Only its overlay has checksums for a base of another format.
                return checks | {
                    p: functools.partial(_check_borrowed, base, p) for p in family_of(base.source)
                }
            file, base = base.source, base.further
        return checks | {file: functools.partial(self._check_copy, content_hash)}

    def _check_copy(self, content_hash: str | None, copy: InputFile) -> None:
        contents = codec_for(self.format).read(copy, self.config)
        if isinstance(contents, Contents):
            if contents.content_hash() != content_hash:
                raise SerializationError(f"{copy.name}: changed while it was being read; load it again")
            contents.verify()


def _check_borrowed(base: Borrowing, file: InputFile, copy: InputFile) -> None:
    for extent in base.extents():
        if extent.source is file:
            extent._replace(source=copy).check()
