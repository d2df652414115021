"""Protocol buffers have no magic, so ONNX, Core ML and TensorFlow are known by the shape of their fields."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from fbmodel.identification.result import Identification, truncation
from fbmodel.identification.window import Window
from fbmodel.options import GraphDumpFormat

_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_MAX_FIELDS = 64
_MAX_VERSION = 99
# A tag and a varint, ten bytes each at most.
_FIELD_HEAD_BYTES = 20

# The wire type of each field number.
_ONNX_MODEL = {1: _VARINT, 5: _VARINT} | dict.fromkeys((2, 3, 4, 6, 7, 8, 14, 20, 25, 26), _SIZED)
_ONNX_GRAPH = dict.fromkeys((1, 2, 5, 10, 11, 12, 13, 14, 15, 16), _SIZED)
_ONNX_GRAPH_FIELD = 7
_GRAPH_DEF = {3: _VARINT} | dict.fromkeys((1, 2, 4, 5), _SIZED)
_FIRST_COREML_MODEL_FIELD = 200
_TENSORFLOW_NAME = re.compile(rb"[\w.][\w./>-]*")
_TENSORFLOW_OP = re.compile(rb"_*[A-Z][\w>]*|__inference_\w+")


class _Field(NamedTuple):
    """`value` is a varint's number. The payload of any other field is the bytes from `start` to `end`."""

    number: int
    wire_type: int
    value: int
    start: int
    end: int


def check(window: Window) -> Identification | None:
    if window.head[0] == 1 << 3 | _SIZED:
        return Identification("tensorflow") if _is_graph_def(window, 0, window.size) else None
    if window.head[0] != 1 << 3 | _VARINT:
        return None
    top = list(itertools.islice(_fields(window, 0, window.size), _MAX_FIELDS))
    if not 1 <= top[0].value <= _MAX_VERSION:
        return None
    version = str(top[0].value)
    return _onnx(window, top, version) or _described_model(window, top, version)


def _onnx(window: Window, top: list[_Field], version: str) -> Identification | None:
    known = itertools.takewhile(lambda field: _ONNX_MODEL.get(field.number) == field.wire_type, top)
    graph = next((field for field in known if field.number == _ONNX_GRAPH_FIELD), None)
    if graph is None:
        return None
    opening = list(itertools.islice(_fields(window, graph.start, graph.end), 2))
    if graph.start < graph.end and not (opening and _fit(opening, _ONNX_GRAPH, graph.end)):
        return None
    # More fields may have followed the one that was cut.
    last = top[-1]
    problem = truncation(window.size, last.end, exact=False) if last.number in _ONNX_MODEL else None
    return Identification("onnx", GraphDumpFormat.ONNX, version, problem)


def _described_model(window: Window, top: list[_Field], version: str) -> Identification | None:
    """Core ML and a SavedModel both start with a version and a message."""
    if len(top) < 2 or top[1][:2] != (2, _SIZED):
        return None
    message = top[1]
    inner = list(itertools.islice(_fields(window, message.start, message.end), _MAX_FIELDS))
    if message.start < message.end and not (inner and inner[-1].end <= message.end):
        return None
    last = top[-1]
    if last.number >= _FIRST_COREML_MODEL_FIELD and last.wire_type == _SIZED and last.end == window.size:
        return Identification("coreml", version=version)
    if any(field[:2] == (2, _SIZED) and _is_graph_def(window, field.start, field.end) for field in inner):
        return Identification("tensorflow", version=version)
    return None


def _is_graph_def(window: Window, start: int, end: int) -> bool:
    opening = list(itertools.islice(_fields(window, start, end), 3))
    nodes = [field for field in opening if field.number == 1]
    return bool(nodes) and _fit(opening, _GRAPH_DEF, end) and all(_is_node_def(window, n) for n in nodes)


def _is_node_def(window: Window, node: _Field) -> bool:
    fields = list(itertools.islice(_fields(window, node.start, node.end), 4))
    if [field[:2] for field in fields[:2]] != [(1, _SIZED), (2, _SIZED)] or fields[-1].end > node.end:
        return False
    name, op, *rest = (window.read(field.start, min(field.end - field.start, 256)) for field in fields)
    # An ONNX node starts with two names as well, but its fourth field is an operator and not a device.
    devices = (text for field, text in zip(fields[2:], rest, strict=True) if field.number == 4 and text)
    named = _TENSORFLOW_NAME.fullmatch(name) and _TENSORFLOW_OP.fullmatch(op)
    return bool(named) and all(b":" in device for device in devices)


def _fit(fields: list[_Field], schema: dict[int, int], end: int) -> bool:
    return all(schema.get(field.number) == field.wire_type and field.end <= end for field in fields)


def _fields(window: Window, position: int, end: int) -> Iterator[_Field]:
    """A message's fields, as far as they are well formed. The last may claim to run past the end."""
    while position < end:
        data = window.read(position, _FIELD_HEAD_BYTES)
        tag, used = _varint(data, 0)
        number, wire_type, value = tag >> 3, tag & 7, 0
        if not number or used > len(data):
            return
        if wire_type in _FIXED_BYTES:
            length = _FIXED_BYTES[wire_type]
        elif wire_type in (_VARINT, _SIZED):
            value, used = _varint(data, used)
            length = value if wire_type == _SIZED else 0
        else:
            return
        start = position + used
        position = start + length
        yield _Field(number, wire_type, value, start, position)


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """The number and where it ends. One that `data` cuts short is 0, and ends a byte past `data`."""
    value = shift = 0
    for place in range(start, len(data)):
        byte = data[place]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, place + 1
        shift += 7
    return 0, len(data) + 1
