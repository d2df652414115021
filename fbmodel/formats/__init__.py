"""Codecs: each turns the bytes of one format into a `Model`, and back.

A codec is a module with `load(source, config) -> Model`. One that writes adds
`dump(model, target, config) -> Written` and `losses(model) -> list[str]`, the things it could not keep.
One whose format has checksums adds `verify(source, config)` and one that has a hash of its content
`content_hasher(model)`, which gives a function that computes it.
"""

import functools
import importlib
import os
from types import ModuleType
from typing import NamedTuple

from fbmodel.errors import UnsupportedFormatError
from fbmodel.options import GraphDumpFormat


class _Row(NamedTuple):
    module: str
    suffixes: tuple[str, ...]


_CODECS = {
    GraphDumpFormat.FLATBUFFERS: _Row("fbmodel.formats.fbm", (".fbm",)),
    GraphDumpFormat.ONNX: _Row("fbmodel.formats.onnx", (".onnx",)),
    GraphDumpFormat.SAFETENSORS: _Row("fbmodel.formats.safetensors", (".safetensors",)),
    GraphDumpFormat.GGUF: _Row("fbmodel.formats.gguf", (".gguf",)),
    GraphDumpFormat.NPZ: _Row("fbmodel.formats.npz", (".npz",)),
    GraphDumpFormat.PYTORCH: _Row("fbmodel.formats.pytorch", (".pt", ".pth")),
}


def as_format(format: object) -> GraphDumpFormat:
    """Accept a member or its value, such as "onnx"."""
    try:
        return GraphDumpFormat(format)
    except ValueError:
        known = ", ".join(member.value for member in GraphDumpFormat)
        raise UnsupportedFormatError(f"{format!r} is not a supported format; use one of {known}") from None


@functools.cache
def codec_for(format: GraphDumpFormat) -> ModuleType:
    return importlib.import_module(_CODECS[format].module)


def format_for_name(name: str) -> GraphDumpFormat:
    """The format that a file name's suffix asks for. Ours, unless the suffix belongs to another."""
    suffix = os.path.splitext(name)[1].lower()
    matches = (format for format, row in _CODECS.items() if suffix in row.suffixes)
    return next(matches, GraphDumpFormat.FLATBUFFERS)
