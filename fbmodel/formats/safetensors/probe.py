"""A safetensors file starts with the length of a JSON header. A shard index is JSON with a weight map."""

import re

from fbmodel.errors import UnsupportedFormatError
from fbmodel.formats.codec import Fault, Finding, cut_short
from fbmodel.formats.reencoding import reencoding_fault
from fbmodel.formats.text import as_utf8
from fbmodel.options import GraphDumpFormat
from fbmodel.storage import InputFile

LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000

_FILE = Finding("safetensors", GraphDumpFormat.SAFETENSORS)
_INDEX = Finding("safetensors-index", GraphDumpFormat.SAFETENSORS)
_TAIL_BYTES = 512
_SCANNED_BYTES = 16 << 20
_INDEX_BYTES = 1 << 20
_OPENING = re.compile(rb'\s*\{\s*(?:["}]|\Z)')
_KNOWN_KEY = re.compile(rb'"(?:dtype|data_offsets|__metadata__)"')
_DATA_END = re.compile(rb'"data_offsets"\s*:\s*\[\s*\d+\s*,\s*(\d{1,20})\s*\]')
_FIRST_KEY = re.compile(rb'\s*\{\s*"(metadata")?')
_WEIGHT_MAP = re.compile(rb'"weight_map"\s*:\s*\{')


def header_length(source: InputFile) -> int:
    return int.from_bytes(source.head[:LENGTH_BYTES], "little")


def is_text(source: InputFile) -> bool:
    """A header's length ends in four zero bytes, which no text has."""
    return source.size >= LENGTH_BYTES and header_length(source) >> 32 > 0


def probe(source: InputFile) -> Finding | None:
    head, length = source.head, header_length(source)
    if length > MAX_HEADER_BYTES:
        if is_text(source) or not (_OPENING.match(head, LENGTH_BYTES) and _KNOWN_KEY.search(head)):
            return _INDEX if is_shard_index(source) else None
        sizes = f"its header has {length:,} bytes, and safetensors allows {MAX_HEADER_BYTES:,}"
        advice = "it needs fewer names or less metadata"
        return _FILE._replace(fault=Fault(UnsupportedFormatError, f"{sizes}; {advice}"))
    if length < 2 or not _OPENING.match(head, LENGTH_BYTES, LENGTH_BYTES + length):
        return None
    if _KNOWN_KEY.search(head) or LENGTH_BYTES + length > source.size:
        return _FILE
    return _FILE if _header_tail(source, length, _TAIL_BYTES).rstrip()[-1:] in (b"}", b"") else None


def shortfall(source: InputFile) -> Fault | None:
    length = header_length(source)
    if length > MAX_HEADER_BYTES:
        return None
    data_start = LENGTH_BYTES + length
    if data_start > source.size:
        return cut_short(source, data_start, exact=False)
    # Writers list tensors in the order of their data, so the last entry nearly always settles it.
    if data_start + _data_size(_header_tail(source, length, _TAIL_BYTES)) == source.size:
        return None
    needed = data_start + _data_size(_header_tail(source, length, _SCANNED_BYTES))
    return cut_short(source, needed, exact=length <= _SCANNED_BYTES) or (
        reencoding_fault(source) if needed < source.size else None
    )


def _header_tail(source: InputFile, length: int, most: int) -> bytes:
    count = min(length, most)
    return source.peek(LENGTH_BYTES + length - count, count)


def _data_size(entries: bytes) -> int:
    return max(map(int, _DATA_END.findall(entries)), default=0)


def is_shard_index(source: InputFile) -> bool:
    head = as_utf8(source.head)
    opening = _FIRST_KEY.match(head)
    if opening is None:
        return False
    if _WEIGHT_MAP.search(head):
        return True
    # Only an index's metadata comes before its map, so no other JSON is worth a longer look.
    return bool(opening[1] and _WEIGHT_MAP.search(as_utf8(source.peek(0, _INDEX_BYTES))))
