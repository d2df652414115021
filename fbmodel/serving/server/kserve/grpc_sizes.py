"""Size up a gRPC message before it is parsed. Two bytes on the wire can become a hundred in memory."""

from typing import Any

import numpy as np

from fbmodel.interop.protobuf import SIZED, fields

# A message or a string, with the list that holds it, which grows by doubling.
_FIELD_BYTES = 128


def may_outgrow(message: bytes, room: int) -> bool:
    return len(message) // 2 * _FIELD_BYTES > room


def outgrows(message: bytes, descriptor: Any, room: int) -> bool:
    """Raises `ValidationError` if it is malformed."""
    return _room_after(message, 0, len(message), descriptor, room) < 0


def _room_after(message: bytes, position: int, end: int, descriptor: Any, room: int) -> int:
    for number, wire_type, _, start, stop in fields(message, position, end):
        room -= _FIELD_BYTES
        if wire_type == SIZED and (field := descriptor.fields_by_number.get(number)):
            if field.message_type:
                room = _room_after(message, start, stop, field.message_type, room)
            elif field.cpp_type in (field.CPPTYPE_INT64, field.CPPTYPE_UINT64):
                room -= 16 * _varints(message, start, stop)
            elif field.cpp_type in (field.CPPTYPE_INT32, field.CPPTYPE_UINT32):
                room -= 8 * _varints(message, start, stop)
        if room < 0:
            break
    return room


def _varints(message: bytes, start: int, stop: int) -> int:
    """Only the last byte of each is below 128."""
    return int(np.count_nonzero(np.frombuffer(message, np.int8, stop - start, start) >= 0))
