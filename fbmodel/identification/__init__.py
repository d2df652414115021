"""Tell model files apart by their content."""

import struct

from fbmodel.identification.result import Identification, truncation
from fbmodel.identification.window import HEAD_BYTES, Window, open_ranged
from fbmodel.options import GraphDumpFormat
from fbmodel.storage import InputFile, Source

__all__ = ["Identification", "identify"]

# The identifier, the header's size, the format version and the file's size.
_OWN_HEADER = struct.Struct("<4x4sII16xQ")
_OWN_HEADER_BYTES = 64


def identify(file: Source) -> Identification:
    """Say what a file is from a bounded part of its content. No content makes this raise."""
    source = file if isinstance(file, InputFile) else open_ranged(file)
    head = source.read(0, min(source.size, HEAD_BYTES))
    if source.size >= _OWN_HEADER.size:
        identifier, header_size, version, size = _OWN_HEADER.unpack_from(head.data)
        if identifier == b"FBM1" and header_size == _OWN_HEADER_BYTES:
            problem = truncation(source.size, size)
            return Identification("fbmodel", GraphDumpFormat.FLATBUFFERS, str(version), problem)
    # Every load comes through here, and one of our own files should pay for no other format.
    from fbmodel.identification.others import identify_other

    window = Window(source, head.tobytes())
    found = identify_other(window)
    if found.kind == "unknown" and window.head[4:8] == b"FBM1":
        problem = truncation(source.size, _OWN_HEADER_BYTES, exact=False)
        return Identification("fbmodel", GraphDumpFormat.FLATBUFFERS, problem=problem)
    return found
