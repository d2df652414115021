"""The wire format of protocol buffers, for where the library would copy too much or is not installed."""

import math
import operator
import struct
from collections.abc import Iterable, Iterator, Mapping

from fbmodel.errors import ValidationError
from fbmodel.storage import InputFile

VARINT, SIZED = 0, 2
_GROUP_START, _GROUP_END = 3, 4
_FIXED64, _FIXED32 = 1, 5
_FIXED_BYTES = {_FIXED64: 8, _FIXED32: 4}
_ONE_BYTE = [bytes([value]) for value in range(0x80)]
# A tag and a varint, ten bytes each at most.
_FIELD_HEAD_BYTES = 20
_MOST_TOP_FIELDS = 64
_MAX_VERSION = 99

# A field's number, its wire type, a varint's value, and where the payload of any other starts and ends.
Field = tuple[int, int, int, int, int]


def fields(data: bytes | memoryview, position: int, end: int) -> Iterator[Field]:
    """The fields of the message between two positions. Raises `ValidationError` at a malformed one."""
    while position < end:
        # Nearly every field has a tag of one byte, and a short payload.
        tag = data[position]
        if tag & 0x87 == SIZED and tag > 7 and position + 1 < end and (length := data[position + 1]) < 0x80:
            field: Field | None = tag >> 3, SIZED, length, position + 2, position + 2 + length
        else:
            field = _field_at(data, position, 0)
        if field is None:
            raise ValidationError(f"byte {position:,} does not start a protobuf field")
        if field[4] > end:
            raise ValidationError(f"the field at byte {position:,} runs past the end of its message")
        position = field[4]
        yield field


def ungrouped_fields(data: bytes, position: int, end: int) -> Iterator[Field]:
    """As `fields`, but steps over groups, which the library keeps as unknown fields."""
    depth = 0
    while position < end:
        tag, after_tag = _varint(data, position)
        if tag & 7 in (_GROUP_START, _GROUP_END):
            depth, position = depth + (1 if tag & 7 == _GROUP_START else -1), after_tag
            if depth < 0:
                raise ValidationError(f"a group ends at byte {position:,} that never started")
        else:
            field = next(fields(data, position, end))
            position = field[4]
            if not depth:
                yield field


def peeked_fields(source: InputFile, position: int, end: int, most: int) -> list[Field]:
    """A message's first fields, as far as they are well formed. The last may claim to run past the end."""
    found: list[Field] = []
    while position < end and len(found) < most:
        field = _field_at(source.peek(position, _FIELD_HEAD_BYTES), 0, position)
        if field is None:
            break
        found.append(field)
        position = field[4]
    return found


def versioned_fields(source: InputFile) -> list[Field]:
    """The first fields of a file that opens with a small version number, as model formats do. Else none."""
    if source.head[0] != 1 << 3 | VARINT:
        return []
    top = peeked_fields(source, 0, source.size, _MOST_TOP_FIELDS)
    return top if 1 <= top[0][2] <= _MAX_VERSION else []


def fit(found: list[Field], wire_types: Mapping[int, int], end: int) -> bool:
    """Whether each field has the wire type given for its number, and lies before `end`."""
    return all(wire_types.get(field[0]) == field[1] and field[4] <= end for field in found)


def sized_field(number: int, payload: bytes) -> bytes:
    if number < 16 and len(payload) < 0x80:
        return b"%c%c%b" % (number << 3 | SIZED, len(payload), payload)
    return b"".join([_encoded_varint(number << 3 | SIZED), _encoded_varint(len(payload)), payload])


def text_field(number: int, text: str) -> bytes:
    """This and the writers below raise `TypeError` or `ValueError` for a value that the field cannot hold."""
    data = str.encode(text)
    if number < 16 and len(data) < 0x80:  # Most of a model is short names, so they are spared a call.
        return b"%c%c%b" % (number << 3 | SIZED, len(data), data)
    return sized_field(number, data)


def integer_field(number: int, value: int) -> bytes:
    return _encoded_varint(number << 3 | VARINT) + _encoded_int64(value)


def integers_field(number: int, values: Iterable[int]) -> bytes:
    """Packed, which a parser accepts for any repeated number."""
    payload = b"".join(map(_encoded_int64, values))
    return payload and sized_field(number, payload)


def float_field(number: int, value: float) -> bytes:
    return _encoded_varint(number << 3 | _FIXED32) + _encoded_float(value)


def floats_field(number: int, values: Iterable[float]) -> bytes:
    payload = b"".join(map(_encoded_float, values))
    return payload and sized_field(number, payload)


def _field_at(data: bytes | memoryview, position: int, base: int) -> Field | None:
    """`base` is where `data` starts in its file."""
    tag, start = _varint(data, position)
    number, wire_type, value = tag >> 3, tag & 7, 0
    if not number:
        return None
    if wire_type in (VARINT, SIZED):
        value, start = _varint(data, start)
        length = value if wire_type == SIZED else 0
    elif wire_type in _FIXED_BYTES:
        length = _FIXED_BYTES[wire_type]
    else:
        return None
    return number, wire_type, value, base + start, base + start + length


def _varint(data: bytes | memoryview, position: int) -> tuple[int, int]:
    """The number and where it ends. One that does not end is 0, and ends a byte past `data`."""
    value = shift = 0
    size = len(data)
    while position < size and shift < 70:
        byte = data[position]
        position += 1
        if byte < 0x80:
            return value | byte << shift, position
        value |= (byte & 0x7F) << shift
        shift += 7
    return 0, size + 1


def _encoded_varint(value: int) -> bytes:
    if value < 0x80:
        return _ONE_BYTE[value]
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def _encoded_int64(value: int) -> bytes:
    value = operator.index(value)
    if 0 <= value < 0x80:
        return _ONE_BYTE[value]
    if not -(1 << 63) <= value < 1 << 63:
        raise ValueError(f"{value} does not fit in 64 bits")
    return _encoded_varint(value % (1 << 64))


def _encoded_float(value: float) -> bytes:
    try:
        return struct.pack("<f", value)
    except OverflowError:  # The library rounds it to infinity too.
        return struct.pack("<f", math.copysign(math.inf, value))
    except struct.error:
        raise TypeError(f"expected a float, not {type(value).__name__}") from None
