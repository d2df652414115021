"""A method: a graph with a signature."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from fbmodel.ir.attributes import NO_ATTRIBUTES
from fbmodel.ir.graph import Graph, Value


class _Fields(NamedTuple):
    graph: Graph
    defaults: Mapping[str, Any] = NO_ATTRIBUTES
    output_structure: Any = None


# `state` is no field of the tuple, since released programs may unpack a method into three.
class Method(_Fields):
    """A graph with a signature. The arguments are the graph's inputs, and `defaults` makes some optional.

    `output_structure` is how the original function arranged its results: output names, nested in lists,
    tuples and dicts. None means the graph's outputs in order. `state` maps an input to the output that
    feeds it in the next call of a sequence.
    """

    def __new__(
        cls,
        graph: Graph,
        defaults: Mapping[str, Any] = NO_ATTRIBUTES,
        output_structure: Any = None,
        state: Mapping[str, str] | None = None,
    ) -> "Method":
        method = super().__new__(cls, graph, defaults, output_structure)
        if state:
            vars(method)["_state"] = dict(state)
        return method

    @property
    def arguments(self) -> tuple[Value, ...]:
        return self.graph.inputs

    @property
    def state(self) -> Mapping[str, str]:
        return MappingProxyType(vars(self).get("_state", {}))

    def _replace(self, **changes: Any) -> "Method":
        fields: dict[str, Any] = self._asdict() | {"state": self.state}
        return Method(**fields | changes)

    def __eq__(self, other: object) -> bool:
        return tuple.__eq__(self, other) is True and self.state == getattr(other, "state", {})

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = _Fields.__hash__
