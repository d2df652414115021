"""A base of another format: safetensors or GGUF, in one file or several."""

import os
from collections.abc import Mapping, Sequence
from typing import cast

from fbmodel.errors import UnsupportedFormatError
from fbmodel.formats.codec import Codec, Contents, Part, Split
from fbmodel.formats.registry import codec_for
from fbmodel.formats.stored import Located, records_of
from fbmodel.options import GraphDumpFormat, GraphLoadConfig, Limits, Mode
from fbmodel.storage import InputFile, Source, open_input
from fbmodel.storage.extents import PLAIN, Extent, xxh3_of
from fbmodel.storage.sharing import apart_from
from fbmodel.storage.urls import file_name, is_url

# What only a folder or shards need is imported on first use, to keep it out of opening an overlay.

_FORMATS = GraphDumpFormat.GGUF, GraphDumpFormat.SAFETENSORS


def base_input(base: Source, mode: Mode = "mmap") -> InputFile:
    """What a caller names as a base. A folder stands for the file that holds or lists its weights."""
    if isinstance(base, InputFile):
        return apart_from(base)
    try:
        return open_input(base, mode)
    except IsADirectoryError as error:
        # The error shows a URL without its credentials.
        location = str(base) if is_url(error.filename) else error.filename
    from fbmodel.formats.folder import main_file
    from fbmodel.storage.folders import Folder

    name = main_file(folder := Folder(location))
    # Not by the folder's real path, since a link to it may be what lies beside the overlay.
    return folder.open(name, mode) if is_url(location) else InputFile(os.path.join(location, name), mode)


def is_foreign(file: InputFile) -> bool:
    return _codec(file) is not None


def foreign_tensors(file: InputFile, limits: Limits) -> dict[str, Located]:
    """Those that can be borrowed, by name. Its shards or later parts become the siblings of `file`."""
    if isinstance(contents := _read(file, limits), Split):
        from fbmodel.storage.links import open_part

        parts = []
        for name in contents.names:
            if isinstance(own := _read(part := open_part(file, name), limits), Split):
                raise UnsupportedFormatError(f"{part.name}: is a shard, and yet names other files")
            parts.append(Part(part, own))
        contents = contents.join(parts)
    records = cast(Mapping[str, Located], records_of(contents.model.tensors))
    return {name: found for name, found in records.items() if found[1].size and found[1].layout == PLAIN}


def part_names(file: InputFile, limits: Limits) -> Sequence[str]:
    """Of the shards or later parts that it has. The header of a file that can have none is not parsed."""
    found = codec_for(GraphDumpFormat.SAFETENSORS).probe(file) if file.size else None
    may_have = (found and found.kind == "safetensors-index") or "-00001-of-" in file_name(file.name)
    return contents.names if may_have and isinstance(contents := _read(file, limits), Split) else ()


def checksum_of(extent: Extent) -> int:
    return xxh3_of(extent.source.chunks(extent.offset, extent.size))


def _read(file: InputFile, limits: Limits) -> Contents | Split:
    if (codec := _codec(file)) is None:
        raise UnsupportedFormatError(f"{file.name}: is part of a base, and is not safetensors or GGUF")
    return codec.read(file, GraphLoadConfig(limits=limits))


def _codec(file: InputFile) -> Codec | None:
    for codec in map(codec_for, _FORMATS if file.size else ()):
        if (found := codec.probe(file)) and found.format:
            if found.fault:
                raise found.fault.cause(f"{file.name}: {found.fault.text}")
            return codec
    return None
