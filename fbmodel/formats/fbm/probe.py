"""Our own files have an identifier at byte 4, where another format may happen to have the same text."""

from fbmodel.formats.codec import Fault, Finding, cut_short
from fbmodel.formats.fbm.header import HEADER_SIZE, VERSION, glance, has_magic
from fbmodel.options import GraphDumpFormat
from fbmodel.storage import InputFile

_CURRENT = Finding("fbmodel", GraphDumpFormat.FLATBUFFERS, str(VERSION))
_REMNANT = Finding("fbmodel", GraphDumpFormat.FLATBUFFERS, tentative=True)
# Text that holds the identifier has no such small number after it.
_MAX_HEADER_SIZE = 0xFFFF


def probe(source: InputFile) -> Finding | None:
    if not has_magic(source):
        return None
    if (seen := glance(source)) is None or seen[0] > _MAX_HEADER_SIZE:
        return _REMNANT
    return _CURRENT if seen[1] == VERSION else _CURRENT._replace(version=str(seen[1]))


def shortfall(source: InputFile) -> Fault | None:
    if (seen := glance(source)) is None or seen[0] > _MAX_HEADER_SIZE:
        return cut_short(source, HEADER_SIZE, exact=False)
    return cut_short(source, seen[2])
