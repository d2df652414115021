"""Decode the table of value types."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fbmodel.formats.fbm.header import NONE
from fbmodel.formats.fbm.index import Index
from fbmodel.formats.fbm.layout_generated import AxisKind, TypeKind
from fbmodel.formats.fbm.table import Cursor
from fbmodel.formats.fbm.tensor_store import dtype_for
from fbmodel.ir.tensor_type import Dim, TensorType

if TYPE_CHECKING:
    from fbmodel.ir.types import ValueType


def read_types(index: Index, text: Callable[[int], str]) -> list["ValueType"]:
    types: list[ValueType] = []
    depths: list[int] = []
    axes = Cursor(index, "axes")

    def dim(size: int, symbol: int, kind: int) -> Dim:
        if kind not in (AxisKind.UNKNOWN, AxisKind.FIXED, AxisKind.SYMBOLIC):
            raise index.corrupt(f"an axis is of the unknown kind {kind}")
        return size if kind == AxisKind.FIXED else text(symbol) if kind == AxisKind.SYMBOLIC else None

    for axes_start, axes_count, element_id, domain, name, code, kind, has_shape in index.rows("types"):
        index.check_limit("max_rank", axes_count, "the rank of a type")
        shape = tuple(dim(*axis) for axis in axes.take(axes_start, axes_count))
        dtype = dtype_for(index, code) if code else None
        element: Any = None if element_id == NONE else index.item(types, element_id, "type")
        depths.append(1 if element is None else depths[element_id] + 1)
        index.check_limit("max_depth", depths[-1], "the nesting of a type")
        if kind in (TypeKind.TENSOR, TypeKind.SPARSE_TENSOR):
            types.append(TensorType(dtype, shape if has_shape else None, kind == TypeKind.SPARSE_TENSOR))
            continue
        # These are rare, and slow to define.
        from fbmodel.ir.types import MapType, OpaqueType, OptionalType, SequenceType

        match kind:
            case TypeKind.SEQUENCE:
                types.append(SequenceType(element))
            case TypeKind.OPTIONAL:
                types.append(OptionalType(element))
            case TypeKind.MAP:
                types.append(MapType(dtype, element))
            case TypeKind.OPAQUE:
                types.append(OpaqueType(text(domain), text(name)))
            case _:
                raise index.corrupt(f"a type is of the unknown kind {kind}")
    return types
