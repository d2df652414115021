"""The types of the values in a graph. They are ONNX's."""

from dataclasses import dataclass

from fbmodel.ir.dtypes import DType

# A size, the name of a symbolic size, or None for an unknown one.
Dim = int | str | None


@dataclass(frozen=True)
class TensorType:
    """A dense or sparse tensor. A `shape` of None leaves even the rank open."""

    dtype: DType | None
    shape: tuple[Dim, ...] | None = None
    sparse: bool = False

    def __post_init__(self) -> None:
        if self.dtype is not None:
            object.__setattr__(self, "dtype", DType.of(self.dtype))
        if self.shape is not None:
            dims = tuple(dim if dim is None or isinstance(dim, str) else int(dim) for dim in self.shape)
            object.__setattr__(self, "shape", dims)

    def __str__(self) -> str:
        dims = "..." if self.shape is None else ", ".join("?" if d is None else str(d) for d in self.shape)
        return f"{'sparse ' if self.sparse else ''}{self.dtype or '?'}[{dims}]"


@dataclass(frozen=True)
class SequenceType:
    element: "ValueType | None"

    def __str__(self) -> str:
        return f"sequence<{self.element or '?'}>"


@dataclass(frozen=True)
class OptionalType:
    element: "ValueType | None"

    def __str__(self) -> str:
        return f"optional<{self.element or '?'}>"


@dataclass(frozen=True)
class MapType:
    key: DType | None
    element: "ValueType | None"

    def __str__(self) -> str:
        return f"map<{self.key or '?'}, {self.element or '?'}>"


@dataclass(frozen=True)
class OpaqueType:
    domain: str
    name: str

    def __str__(self) -> str:
        return f"opaque<{self.domain}, {self.name}>"


ValueType = TensorType | SequenceType | OptionalType | MapType | OpaqueType
