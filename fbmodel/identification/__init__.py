"""Tell model files apart by their content."""

from typing import NamedTuple

from fbmodel.options import GraphDumpFormat
from fbmodel.storage import Source, open_input

__all__ = ["Identification", "identify"]


class Identification(NamedTuple):
    """What a file is. `format` is set if fbmodel can load it, and `problem` if something is wrong with it."""

    kind: str
    format: GraphDumpFormat | None = None
    version: str | None = None
    problem: str | None = None


def identify(file: Source) -> Identification:
    source = open_input(file)
    head = source.read(0, min(source.size, 16)).tobytes()
    if head[4:8] == b"FBM1":
        return Identification("fbmodel", GraphDumpFormat.FLATBUFFERS)
    if head[:1] == b"\x08":
        return Identification("onnx", GraphDumpFormat.ONNX)
    return Identification("unknown")
