"""Protocol buffers have no magic, so Core ML and TensorFlow are known by the shape of their fields."""

import re

from fbmodel.formats.codec import Finding
from fbmodel.interop.protobuf import SIZED, VARINT, fit, peeked_fields, versioned_fields
from fbmodel.storage import InputFile

_MAX_FIELDS = 64
# The wire type of each field number.
_GRAPH_DEF = {3: VARINT} | dict.fromkeys((1, 2, 4, 5), SIZED)
_FIRST_COREML_MODEL_FIELD = 200
_TENSORFLOW_NAME = re.compile(rb"[\w.][\w./>-]*")
_TENSORFLOW_OP = re.compile(rb"_*[A-Z][\w>]*|__inference_\w+")


def probe(source: InputFile) -> Finding | None:
    if source.head[0] == 1 << 3 | SIZED:
        return Finding("tensorflow") if _is_graph_def(source, 0, source.size) else None
    # Core ML and a SavedModel both start with a version and a message.
    top = versioned_fields(source)
    if len(top) < 2 or top[1][:2] != (2, SIZED):
        return None
    version, (start, end) = str(top[0][2]), top[1][3:]
    inner = peeked_fields(source, start, end, _MAX_FIELDS)
    if start < end and not (inner and inner[-1][4] <= end):
        return None
    number, wire_type, *_, last_end = top[-1]
    if number >= _FIRST_COREML_MODEL_FIELD and wire_type == SIZED and last_end == source.size:
        return Finding("coreml", version=version)
    if any(field[:2] == (2, SIZED) and _is_graph_def(source, *field[3:]) for field in inner):
        return Finding("tensorflow", version=version)
    return None


def _is_graph_def(source: InputFile, start: int, end: int) -> bool:
    opening = peeked_fields(source, start, end, 3)
    nodes = [field[3:] for field in opening if field[0] == 1]
    return bool(nodes) and fit(opening, _GRAPH_DEF, end) and all(_is_node_def(source, *n) for n in nodes)


def _is_node_def(source: InputFile, start: int, end: int) -> bool:
    fields = peeked_fields(source, start, end, 4)
    if [field[:2] for field in fields[:2]] != [(1, SIZED), (2, SIZED)] or fields[-1][4] > end:
        return False
    name, op, *rest = (source.peek(first, min(last - first, 256)) for *_, first, last in fields)
    # An ONNX node starts with two names as well, but its fourth field is an operator and not a device.
    devices = (text for field, text in zip(fields[2:], rest, strict=True) if field[0] == 4 and text)
    named = _TENSORFLOW_NAME.fullmatch(name) and _TENSORFLOW_OP.fullmatch(op)
    return bool(named) and all(b":" in device for device in devices)
