"""Let texts of different lengths share a decoder's step, each with only its own keys and values.

The stored graph wants the shorter ones padded in front, in its mask and in its state. Here the mask stays so,
since the model makes its positions and windows from it, but the state holds no padding and none is read.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fbmodel.interop.engine import ENGINE_DOMAIN, PADDING
from fbmodel.ir.builder import make_node
from fbmodel.ir.dtypes import DType
from fbmodel.ir.graph import Graph, Initializer, Node, Value
from fbmodel.ir.names import NameSource, all_defined_names
from fbmodel.ir.tensor_type import TensorType

_PAST, _LENGTHS, _BIAS = slice(3, 5), 5, 10
# With any other, the operator itself would look at positions.
_PLAIN_ATTRIBUTES = {"num_heads", "kv_num_heads", "scale", "softcap"}
_LEAST_OPSET = 15


def with_ragged_rows(graph: Graph, opset: int, state: Mapping[str, str]) -> Graph:
    """The graph gets the input `PADDING`, if all its state of several axes belongs to fused attention."""
    attentions = {id(node): node for node in graph.nodes if _is_plain_attention(node)}
    covered = {name for node in attentions.values() for name in node.inputs[_PAST]}
    by_row = {
        v.name for v in graph.inputs if v.name in state and len(getattr(v.type, "shape", ()) or ()) != 1
    }
    if not attentions or covered != by_row or opset < _LEAST_OPSET:
        return graph
    if PADDING in (defined := all_defined_names(graph)):
        return graph
    edit = _Edit(NameSource(defined))
    for node in graph.nodes:
        edit.nodes.append(edit.unpadded(node) if id(node) in attentions else node)
    return graph.replace(
        inputs=[*graph.inputs, Value(PADDING, TensorType(DType.INT64, (PADDING,)))],
        initializers=[*graph.initializers, Initializer(PADDING, np.zeros(1, np.int64)), *edit.constants],
        nodes=edit.nodes,
    )


def _is_plain_attention(node: Node) -> bool:
    return (
        (node.op_type, node.domain) == ("GroupQueryAttention", ENGINE_DOMAIN)
        and len(node.inputs) == _BIAS + 1
        and all(node.inputs[: _LENGTHS + 1])
        and bool(node.inputs[_BIAS])
        and node.attributes.keys() <= _PLAIN_ATTRIBUTES
        and not node.pinned
    )


class _Edit:
    """Whatever several layers need is made once."""

    def __init__(self, names: NameSource) -> None:
        self._names, self._made = names, dict[object, str]()
        self.nodes: list[Node] = []
        self.constants: list[Initializer] = []

    def unpadded(self, node: Node) -> Node:
        inputs, add = list(node.inputs), self._add
        inputs[_LENGTHS] = add("Sub", inputs[_LENGTHS], add("Cast", PADDING, to=DType.INT32.onnx))
        # Each row of the bias loses its padding at the front. What comes in at the back is never read.
        shape = add("Shape", bias := inputs[_BIAS])
        total = add("Gather", shape, 3)
        places = add("Add", add("Range", 0, total, 1), add("Reshape", PADDING, (-1, 1, 1, 1)))
        inputs[_BIAS] = add("GatherElements", bias, add("Expand", add("Mod", places, total), shape), axis=3)
        return node._replace(inputs=tuple(inputs))

    def _add(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        names = [given if isinstance(given, str) else self._constant(given) for given in inputs]
        if (key := (op_type, *names)) not in self._made:
            self._made[key] = self._names.fresh(op_type.lower())
            self.nodes.append(make_node(op_type, names, self._made[key], **attributes))
        return self._made[key]

    def _constant(self, numbers: Any) -> str:
        if numbers not in self._made:
            self._made[numbers] = self._names.fresh("constant")
            self.constants.append(Initializer(self._made[numbers], np.array(numbers, np.int64)))
        return self._made[numbers]
