"""Where a loaded model came from."""

import contextlib
import posixpath
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, cast

from fbmodel.errors import SerializationError
from fbmodel.formats.codec import Checked, Contents, Finding
from fbmodel.formats.registry import codec_for
from fbmodel.options import GraphDumpFormat, GraphLoadConfig
from fbmodel.storage import InputFile
from fbmodel.storage.places import is_same_place

if TYPE_CHECKING:
    from fbmodel.storage.remote import RemoteInputFile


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
        """The source, and the shards or external data that it refers to."""
        return self.source, *self.source.siblings

    def content_hash(self) -> str | None:
        return self.contents.content_hash()

    def verify(self) -> Checked:
        """Check every checksum, if the format has them."""
        return self.contents.verify()

    def is_made_of(self, location: str) -> bool:
        """Whether writing to a path or URL would replace one of the model's files."""
        places = [file.place for file in self.files]
        places += [posixpath.join(self.folder or "", name) for name in self.asset_files]
        return any(is_same_place(location, place) for place in places)

    def download(self) -> list[InputFile]:
        """Bring the remote files into the cache, and read them from there. Returns the new copies."""
        if not (remote := self._remote_files()):
            return []
        from fbmodel.storage.downloads import download

        copies = (
            download(file, self.content_hash(), self._check_copy if file is self.source else None)
            for file in remote
        )
        return [copy for copy in copies if copy is not None]

    @contextlib.contextmanager
    def keeping_ranges(self) -> Iterator[None]:
        """What is fetched inside the block is not fetched again."""
        with contextlib.ExitStack() as stack:
            for file in self._remote_files():
                stack.enter_context(file.keeping())
            yield

    def _remote_files(self) -> list["RemoteInputFile"]:
        return [cast("RemoteInputFile", file) for file in self.files if file.buffer is None]

    def _check_copy(self, copy: InputFile) -> None:
        contents = codec_for(self.format).read(copy, self.config)
        if isinstance(contents, Contents):
            if contents.content_hash() != self.content_hash():
                raise SerializationError(f"{copy.name}: changed while it was being read; load it again")
            contents.verify()
