"""Where a loaded model came from."""

from collections.abc import Callable
from typing import NamedTuple

from fbmodel import formats
from fbmodel.ir.model import Model
from fbmodel.options import GraphDumpFormat, GraphLoadConfig
from fbmodel.storage import InputFile


class Origin(NamedTuple):
    """Where a model was loaded from, and how. `folder` is set if the caller named a folder."""

    source: InputFile
    format: GraphDumpFormat
    config: GraphLoadConfig
    content_hash: Callable[[], str | None]
    folder: str | None = None

    @property
    def files(self) -> tuple[InputFile, ...]:
        """The source, and the shards or external data that it refers to."""
        return self.source, *self.source.siblings

    def verify(self) -> None:
        """Check every checksum, if the format has them."""
        if check := getattr(formats.codec_for(self.format), "verify", None):
            check(self.source, self.config)


def decoded(source: InputFile, format: GraphDumpFormat, config: GraphLoadConfig) -> tuple[Model, Origin]:
    codec = formats.codec_for(format)
    model = codec.load(source, config)
    content_hash = codec.content_hasher(model) if hasattr(codec, "content_hasher") else lambda: None
    return model, Origin(source, format, config, content_hash)
