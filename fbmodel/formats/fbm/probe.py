"""Our own files have an identifier at byte 4, where another format may happen to have the same text."""

from fbmodel.formats.codec import Fault, Finding, cut_short
from fbmodel.formats.fbm.header import HEADER_SIZE, MAGIC, PROBED_FIELDS, VERSION, has_magic
from fbmodel.options import GraphDumpFormat
from fbmodel.storage import InputFile

_CURRENT = Finding("fbmodel", GraphDumpFormat.FLATBUFFERS, str(VERSION))
_REMNANT = Finding("fbmodel", GraphDumpFormat.FLATBUFFERS, tentative=True)
# Text that holds the identifier has no such small number after it.
_MAX_HEADER_SIZE = 0xFFFF


def probe(source: InputFile) -> Finding | None:
    if source.size >= PROBED_FIELDS.size:
        identifier, header_size, version, _ = PROBED_FIELDS.unpack_from(source.head)
        if identifier == MAGIC and header_size <= _MAX_HEADER_SIZE:
            return _CURRENT if version == VERSION else _CURRENT._replace(version=str(version))
    return _REMNANT if has_magic(source) else None


def shortfall(source: InputFile) -> Fault | None:
    if source.size >= PROBED_FIELDS.size:
        _, header_size, _, file_size = PROBED_FIELDS.unpack_from(source.head)
        if header_size <= _MAX_HEADER_SIZE:
            return cut_short(source, file_size)
    return cut_short(source, HEADER_SIZE, exact=False)
