"""Cut the main graph's weights out of a serialized model, so that protobuf never copies them."""

from collections.abc import Iterator

from fbmodel.errors import ValidationError

_MODEL_GRAPH, _GRAPH_INITIALIZER, _TENSOR_RAW_DATA = 7, 5, 9
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


def without_weights(model: memoryview) -> tuple[bytes, list[tuple[int, int] | None]]:
    """The model less each initializer's `raw_data`, and for each the offset and length that it had."""
    spans: list[tuple[int, int] | None] = []

    def tensor(start: int, end: int) -> bytes:
        pieces, span = [], None
        for field_start, content, field_end in _fields(model, start, end, _TENSOR_RAW_DATA):
            pieces.append(model[start:field_start])
            start, span = field_end, (content, field_end - content)
        spans.append(span)
        return b"".join([*pieces, model[start:end]])

    def rewritten(start: int, end: int, number: int) -> bytes:
        pieces: list[bytes | memoryview] = []
        for field_start, content, field_end in _fields(model, start, end, number):
            inner = (
                rewritten(content, field_end, _GRAPH_INITIALIZER)
                if number == _MODEL_GRAPH
                else tensor(content, field_end)
            )
            pieces += [
                model[start:field_start],
                _varint(number << 3 | _DELIMITED),
                _varint(len(inner)),
                inner,
            ]
            start = field_end
        return b"".join([*pieces, model[start:end]])

    return rewritten(0, len(model), _MODEL_GRAPH), spans


def _fields(data: memoryview, position: int, end: int, number: int) -> Iterator[tuple[int, int, int]]:
    """For each length-delimited field `number`: where it starts, where its content does, and its end."""
    while position < end:
        start = position
        tag, position = _read_varint(data, position, end)
        wire_type = tag & 7
        if wire_type in (_VARINT, _DELIMITED):
            value, content = _read_varint(data, position, end)
            position = content + (value if wire_type == _DELIMITED else 0)
        elif wire_type in (_FIXED64, _FIXED32):
            position += 8 if wire_type == _FIXED64 else 4
        else:
            raise ValidationError(f"byte {start:,} does not start a protobuf field")
        if position > end:
            raise ValidationError(f"the field at byte {start:,} runs past the end of its message")
        if tag == number << 3 | _DELIMITED:
            yield start, content, position


def _read_varint(data: memoryview, position: int, end: int) -> tuple[int, int]:
    value = shift = 0
    while position < end and shift < 70:
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    raise ValidationError(f"the number before byte {position:,} does not end")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
