"""safetensors: the length of a JSON header, the header, then the data that it places."""

import re

from fbmodel.identification.result import Identification, truncation
from fbmodel.identification.window import Window
from fbmodel.options import GraphDumpFormat

_MAX_HEADER_BYTES = 100_000_000
_TAIL_BYTES = 512
_SCANNED_BYTES = 16 << 20
_OPENING = re.compile(rb'\s*\{\s*(?:["}]|\Z)')
_KNOWN_KEY = re.compile(rb'"(?:dtype|data_offsets|__metadata__)"')
_DATA_END = re.compile(rb'"data_offsets"\s*:\s*\[\s*\d+\s*,\s*(\d{1,20})\s*\]')


def check(window: Window) -> Identification | None:
    length = int.from_bytes(window.head[:8], "little")
    if not 2 <= length <= _MAX_HEADER_BYTES or not _OPENING.match(window.head, 8, 8 + length):
        return None
    data_start = 8 + length
    if data_start > window.size:
        problem = truncation(window.size, data_start, exact=False)
    else:
        tail = _header_tail(window, length, _TAIL_BYTES)
        if tail.rstrip()[-1:] not in (b"}", b"") and not _KNOWN_KEY.search(window.head):
            return None
        # Writers list tensors in the order of their data, so the last entry nearly always settles it.
        problem = None if data_start + _data_size(tail) == window.size else _shortfall(window, length)
    return Identification("safetensors", GraphDumpFormat.SAFETENSORS, problem=problem)


def _shortfall(window: Window, length: int) -> str | None:
    needed = 8 + length + _data_size(_header_tail(window, length, _SCANNED_BYTES))
    return truncation(window.size, needed, exact=length <= _SCANNED_BYTES)


def _header_tail(window: Window, length: int, most: int) -> bytes:
    count = min(length, most)
    return window.read(8 + length - count, count)


def _data_size(entries: bytes) -> int:
    return max(map(int, _DATA_END.findall(entries)), default=0)
