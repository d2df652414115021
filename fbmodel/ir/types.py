"""The types of the values in a graph. They are ONNX's."""

from dataclasses import dataclass

from fbmodel.ir.dtypes import DType
from fbmodel.ir.tensor_type import Dim as Dim
from fbmodel.ir.tensor_type import TensorType as TensorType


@dataclass(frozen=True)
class SequenceType:
    """The type of a list of values of the type `element`."""

    element: "ValueType | None"

    def __str__(self) -> str:
        return f"sequence<{self.element or '?'}>"


@dataclass(frozen=True)
class OptionalType:
    """The type of a value that is either absent or of the type `element`."""

    element: "ValueType | None"

    def __str__(self) -> str:
        return f"optional<{self.element or '?'}>"


@dataclass(frozen=True)
class MapType:
    """The type of a dict whose keys have the dtype `key`, and whose values have the type `element`."""

    key: DType | None
    element: "ValueType | None"

    def __str__(self) -> str:
        return f"map<{self.key or '?'}, {self.element or '?'}>"


@dataclass(frozen=True)
class OpaqueType:
    """A type that only the operators of `domain` understand, where it is called `name`."""

    domain: str
    name: str

    def __str__(self) -> str:
        return f"opaque<{self.domain}, {self.name}>"


ValueType = TensorType | SequenceType | OptionalType | MapType | OpaqueType
