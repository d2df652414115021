"""Tell model files apart by their content."""

import functools
import struct
from collections.abc import Callable

from fbmodel.identification.result import Identification, truncation
from fbmodel.identification.window import Window
from fbmodel.options import GraphDumpFormat
from fbmodel.storage import Source

__all__ = ["Identification", "identify"]

# The identifier, the header's size, the format version and the file's size.
_OWN_HEADER = struct.Struct("<4x4sII16xQ")
_LEAST_OWN_HEADER_BYTES = 64


def identify(file: Source) -> Identification:
    """Say what a file is from a bounded part of its content. No content makes this raise."""
    window = Window(file)
    try:
        return _identify(window)
    finally:
        window.close()


def _identify(window: Window) -> Identification:
    if window.size >= _OWN_HEADER.size:
        identifier, header_size, version, size = _OWN_HEADER.unpack_from(window.head)
        # Text that happens to hold the identifier has no such small number after it.
        if identifier == b"FBM1" and header_size < 1 << 16:
            problem = truncation(window.size, size)
            return Identification("fbmodel", GraphDumpFormat.FLATBUFFERS, str(version), problem)
    found = _other_formats()(window)
    if found.kind == "unknown" and window.head[4:8] == b"FBM1":
        problem = truncation(window.size, _LEAST_OWN_HEADER_BYTES, exact=False)
        return Identification("fbmodel", GraphDumpFormat.FLATBUFFERS, problem=problem)
    return found


@functools.cache
def _other_formats() -> Callable[[Window], Identification]:
    """Imported on need, so that a process that loads only our own files pays for no other format."""
    from fbmodel.identification.others import identify_other

    return identify_other
