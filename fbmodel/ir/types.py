"""The types of the values in a graph. They are ONNX's."""

from dataclasses import dataclass

from fbmodel.ir.dtypes import DType
from fbmodel.ir.tensor_type import Dim as Dim
from fbmodel.ir.tensor_type import TensorType as TensorType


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
