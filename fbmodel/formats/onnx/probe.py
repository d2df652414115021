"""A protocol buffer has no magic, so an ONNX model is known by the numbers and types of its fields."""

import itertools

from fbmodel.formats.codec import Finding, cut_short
from fbmodel.interop.protobuf import SIZED, VARINT, fit, peeked_fields, versioned_fields
from fbmodel.options import GraphDumpFormat
from fbmodel.storage import InputFile

# The wire type of each field number.
_MODEL = {1: VARINT, 5: VARINT} | dict.fromkeys((2, 3, 4, 6, 7, 8, 14, 20, 25, 26), SIZED)
_GRAPH = dict.fromkeys((1, 2, 5, 10, 11, 12, 13, 14, 15, 16), SIZED)
_GRAPH_FIELD = 7


def probe(source: InputFile) -> Finding | None:
    if not (top := versioned_fields(source)):
        return None
    known = itertools.takewhile(lambda field: _MODEL.get(field[0]) == field[1], top)
    graph = next((field for field in known if field[0] == _GRAPH_FIELD), None)
    if graph is None:
        return None
    start, end = graph[3:]
    opening = peeked_fields(source, start, end, 2)
    if start < end and not (opening and fit(opening, _GRAPH, end)):
        return None
    # More fields may have followed the one that was cut.
    last_number, *_, last_end = top[-1]
    fault = cut_short(source, last_end, exact=False) if last_number in _MODEL else None
    return Finding("onnx", GraphDumpFormat.ONNX, str(top[0][2]), fault)
