"""Where a loaded model came from."""

from typing import NamedTuple

from fbmodel import formats
from fbmodel.options import GraphDumpFormat, GraphLoadConfig
from fbmodel.storage import InputFile


class Origin(NamedTuple):
    """Where a model was loaded from, and how. `folder` is set if the caller named a folder."""

    source: InputFile
    format: GraphDumpFormat
    config: GraphLoadConfig
    folder: str | None

    @property
    def files(self) -> tuple[InputFile, ...]:
        """The source, and the shards or external data that it refers to."""
        return self.source, *self.source.siblings

    def content_hash(self) -> str | None:
        hash_of = getattr(formats.codec_for(self.format), "content_hash", None)
        return hash_of and hash_of(self.source)

    def verify(self) -> None:
        """Check every checksum, if the format has them."""
        if check := getattr(formats.codec_for(self.format), "verify", None):
            check(self.source, self.config)
