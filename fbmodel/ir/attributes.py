"""The constant arguments of a node."""

import enum
from typing import Any, NamedTuple, NoReturn


class AttributeKind(enum.IntEnum):
    """The kind of value that an `Attribute` holds. The numbers are those of ONNX."""

    FLOAT = 1
    INT = 2
    STRING = 3
    TENSOR = 4
    GRAPH = 5
    FLOATS = 6
    INTS = 7
    STRINGS = 8
    TENSORS = 9
    GRAPHS = 10
    SPARSE_TENSOR = 11
    SPARSE_TENSORS = 12
    TYPE = 13
    TYPES = 14


# Each list kind, by the kind of its elements, and the reverse.
LIST_KINDS = {kind: AttributeKind[kind.name + "S"] for kind in AttributeKind if not kind.name.endswith("S")}
ELEMENT_KINDS = {many: one for one, many in LIST_KINDS.items()}


class Attribute(NamedTuple):
    """A constant argument of a node: a `value` and its `kind`.

    Lists are tuples, and a string that is not UTF-8 is `bytes`. In a function, `reference` may name one of
    the function's own attributes, and `value` is then None. `onnx_extra` holds the fields of its ONNX message
    that inference does not need.
    """

    kind: AttributeKind
    value: Any
    reference: str = ""
    onnx_extra: bytes = b""

    @property
    def element_kind(self) -> AttributeKind:
        return ELEMENT_KINDS.get(self.kind, self.kind)

    @property
    def elements(self) -> tuple[Any, ...]:
        """The value as a tuple, whether or not the kind is a list."""
        if self.reference:
            return ()
        return tuple(self.value) if self.kind in ELEMENT_KINDS else (self.value,)

    def with_elements(self, elements: tuple[Any, ...]) -> "Attribute":
        if self.reference:
            return self
        return self._replace(value=elements if self.kind in ELEMENT_KINDS else elements[0])


def text_or_bytes(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


class Attributes(dict[str, Attribute]):
    """A dict that cannot be changed, since nodes and methods are shared between models."""

    __slots__ = ()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a node or method cannot be changed; make another with its _replace(...)")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return Attributes, (dict(self),)


NO_ATTRIBUTES = Attributes()
