"""Find the codec of each `GraphDumpFormat`: it is in `fbm/`, or the folder that the member's value names."""

import functools
import importlib
import os

from fbmodel.errors import UnsupportedFormatError
from fbmodel.formats.codec import Codec, Writer
from fbmodel.options import GraphDumpFormat
from fbmodel.storage.urls import is_url

SHARD_INDEX_SUFFIX = ".safetensors.index.json"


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


def writer_for(format: GraphDumpFormat, name: str) -> Writer | None:
    """safetensors can be one file, shards or a hub-style folder, and the target's name says which."""
    is_sharded = name.lower().endswith(SHARD_INDEX_SUFFIX)
    if format is GraphDumpFormat.SAFETENSORS and (is_sharded or names_folder(name)):
        module = "safetensors.shard_writer" if is_sharded else "folder_writer"
        writer: Writer = importlib.import_module(f"{__package__}.{module}")
        return writer
    return codec_for(format).writer()


def names_folder(name: str) -> bool:
    return name.endswith(("/", os.sep)) and not is_url(name)


def format_for_name(name: str) -> GraphDumpFormat | None:
    """The format that a file name's suffix asks for, if it is one of theirs."""
    if name.lower().endswith(SHARD_INDEX_SUFFIX) or names_folder(name):
        return GraphDumpFormat.SAFETENSORS
    if suffix := os.path.splitext(name)[1].lower():
        return next((format for format in GraphDumpFormat if suffix in codec_for(format).suffixes), None)
    return None
