"""Find the codec of each `GraphDumpFormat`: it is in `fbm/`, or the folder that the member's value names."""

import functools
import importlib
import os

from fbmodel.errors import UnsupportedFormatError
from fbmodel.formats.codec import Codec
from fbmodel.options import GraphDumpFormat


def as_format(format: object) -> GraphDumpFormat:
    """Accept a member or its value, such as "onnx"."""
    try:
        return GraphDumpFormat(format)
    except ValueError:
        known = ", ".join(member.value for member in GraphDumpFormat)
        raise UnsupportedFormatError(f"{format!r} is not a supported format; use one of {known}") from None


@functools.cache
def codec_for(format: GraphDumpFormat) -> Codec:
    folder = "fbm" if format is GraphDumpFormat.FLATBUFFERS else format.value
    codec: Codec = importlib.import_module(f"{__package__}.{folder}").CODEC
    return codec


def writable_formats() -> list[GraphDumpFormat]:
    """Without importing a writer, some of which need a library."""
    return [format for format in GraphDumpFormat if type(codec_for(format)).writer is not Codec.writer]


def format_for_name(name: str) -> GraphDumpFormat | None:
    """The format that a target's name asks for, if it is one of theirs."""
    # Only a suffix or a folder's slash can ask, so a save to a stream need not import every codec.
    if not os.path.splitext(name)[1] and not name.endswith(("/", os.sep)):
        return None
    return next((format for format in GraphDumpFormat if codec_for(format).is_named(name)), None)
