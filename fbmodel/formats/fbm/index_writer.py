"""Assemble columns into the FlatBuffer, with room for the header."""

import struct
from collections.abc import Mapping
from typing import Any

import flatbuffers
import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ValidationError
from fbmodel.formats.fbm import layout_generated as layout
from fbmodel.formats.fbm.header import HEADER_END, HEADER_SIZE, HEADER_START, MAGIC, MAX_INDEX_SIZE
from fbmodel.formats.fbm.table import Fields

_PREPEND_SCALAR = {1: "PrependUint8Slot", 4: "PrependUint32Slot", 8: "PrependInt64Slot"}
# More than the tables, lengths and padding around the vectors can take.
_OVERHEAD_BYTES = 2048


def build_index(catalog: Mapping[str, Any], bodies: Mapping[str, Any] | None) -> tuple[memoryview, int]:
    """The index with a blank header, and the size of its catalog."""
    root_fields = _encoded(catalog, layout.INDEX)
    body_fields = _encoded(bodies or {}, layout.BODIES)
    values = [*root_fields.values(), *body_fields.values()]
    size = sum(value.nbytes for value in values if isinstance(value, np.ndarray)) + _OVERHEAD_BYTES
    if size > MAX_INDEX_SIZE:
        raise ValidationError(f"the model's index takes {size:,} bytes, and the format allows under 2 GiB")

    # A FlatBuffer is built back to front, so the bodies end up last.
    builder = flatbuffers.Builder(-(-size // 8) * 8)
    tables = {} if bodies is None else {"bodies": _add_table(builder, body_fields, layout.BODIES, {})}
    bodies_size = builder.Offset()
    builder.Finish(_add_table(builder, root_fields, layout.INDEX, tables), MAGIC)

    # Offsets are relative, so moving the first eight bytes forward changes only the root's.
    index = memoryview(builder.Bytes)[builder.Head() - HEADER_SIZE :]
    (root,) = struct.unpack_from("<I", index, HEADER_SIZE)
    index[:HEADER_START] = struct.pack("<I4s", root + HEADER_SIZE, MAGIC)
    index[HEADER_START:HEADER_END] = bytes(HEADER_SIZE)
    return index, len(index) - bodies_size


def _encoded(values: Mapping[str, Any], fields: Fields) -> dict[str, int | NDArray[Any]]:
    """Scalars and non-empty vectors, in the schema's order so that equal models give equal bytes."""
    encoded: dict[str, int | NDArray[Any]] = {}
    for field, (_, dtype) in fields.items():
        value = values.get(field, ())
        try:
            if isinstance(value, int):
                encoded[field] = int(dtype.type(value))
            elif len(value):
                # Zeros first, as numpy would leave the padding inside records undefined.
                encoded[field] = vector = np.zeros(len(value), dtype)
                vector[:] = value
        except (OverflowError, TypeError, ValueError) as error:
            raise ValidationError(f"the model's {field} cannot be stored: {error}") from error
    return encoded


def _add_table(builder: Any, values: Mapping[str, Any], fields: Fields, tables: dict[str, int]) -> int:
    offsets = tables | {
        field: _add_vector(builder, value) for field, value in values.items() if isinstance(value, np.ndarray)
    }
    builder.StartObject(len(fields))
    for field, (slot, dtype) in fields.items():
        if field in offsets:
            builder.PrependUOffsetTRelativeSlot(slot, offsets[field], 0)
        elif field in values:
            getattr(builder, _PREPEND_SCALAR[dtype.itemsize])(slot, values[field], 0)
    return int(builder.EndObject())


def _add_vector(builder: Any, vector: NDArray[Any]) -> int:
    builder.StartVector(vector.itemsize, len(vector), vector.dtype.alignment)
    builder.head -= vector.nbytes
    memoryview(builder.Bytes)[builder.head : builder.head + vector.nbytes] = vector.view(np.uint8).data
    return int(builder.EndVector())
