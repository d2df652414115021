"""Spare a decoder's fused attention the keys and values that a batch would only repeat or pad."""

from collections.abc import Mapping

import numpy as np

from fbmodel.interop.engine import ENGINE_DOMAIN, PADDING, SOURCES
from fbmodel.ir.dtypes import DType
from fbmodel.ir.editor import GraphEditor, reader_counts
from fbmodel.ir.graph import Graph, Initializer, Node, Value
from fbmodel.ir.names import all_defined_names
from fbmodel.ir.tensor_type import TensorType

# The inputs of attention over a text's own past, and those of attention over a source.
_PAST, _LENGTHS, _BIAS = slice(3, 5), 5, 10
_SOURCE, _SOURCE_BIAS = slice(1, 3), 5
# With any other, the operator itself would look at positions.
_PLAIN_ATTRIBUTES = {"num_heads", "kv_num_heads", "scale", "softcap"}
_LEAST_OPSET = 15


def with_lean_attention(graph: Graph, opset: int, state: Mapping[str, str]) -> Graph:
    return _with_shared_source(_with_ragged_rows(graph, state)) if state and opset >= _LEAST_OPSET else graph


def _with_ragged_rows(graph: Graph, state: Mapping[str, str]) -> Graph:
    """With the input `PADDING`, texts of different lengths share a step, and their state has no padding.

    The mask is padded in front as ever, since the model makes its positions and windows from it.
    """
    attentions = {
        id(node): node
        for node in graph.nodes
        if _is_plain(node, "GroupQueryAttention", given=(*range(7), _BIAS))
    }
    covered = {name for node in attentions.values() for name in node.inputs[_PAST]}
    by_row = {
        v.name for v in graph.inputs if v.name in state and len(getattr(v.type, "shape", ()) or ()) != 1
    }
    if not attentions or covered != by_row or PADDING in all_defined_names(graph):
        return graph
    editor = GraphEditor(graph, merges=True)
    editor.initializers.append(Initializer(PADDING, np.zeros(1, np.int64)))
    graph = editor.rewrite(lambda node: _unpadded(editor, node) if id(node) in attentions else node)
    return graph.replace(inputs=[*graph.inputs, Value(PADDING, TensorType(DType.INT64, (PADDING,)))])


def _with_shared_source(graph: Graph) -> Graph:
    """What an encoder gave may then have one row, which all beams read at once."""
    readers, sources = reader_counts(graph), dict[str | None, Value]()
    for value in graph.inputs:
        match value.type:
            case TensorType(dtype=dtype, shape=(str(), int(heads), length, int(width))) if (
                readers[value.name] == 1
            ):
                sources[value.name] = Value(value.name, TensorType(dtype, (SOURCES, heads, length, width)))
    attentions = {
        id(node): node
        for node in graph.nodes
        if _is_plain(node, "MultiHeadAttention", given=(0, 1, 2, _SOURCE_BIAS))
        and len(node.outputs) == 1
        and sources.keys() >= set(node.inputs[_SOURCE])
    }
    if not (shared := [name for node in attentions.values() for name in node.inputs[_SOURCE]]):
        return graph
    editor, first = GraphEditor(graph, merges=True), next(iter(attentions.values()))
    graph = editor.rewrite(lambda node: _grouped(editor, node, first) if id(node) in attentions else node)
    return graph.replace(inputs=[sources[v.name] if v.name in shared else v for v in graph.inputs])


def _is_plain(node: Node, op_type: str, given: tuple[int, ...]) -> bool:
    return (
        (node.op_type, node.domain) == (op_type, ENGINE_DOMAIN)
        and tuple(position for position, name in enumerate(node.inputs) if name) == given
        and node.attributes.keys() <= _PLAIN_ATTRIBUTES
        and not node.pinned
    )


def _unpadded(editor: GraphEditor, node: Node) -> Node:
    inputs, add = list(node.inputs), editor.add
    inputs[_LENGTHS] = add("Sub", inputs[_LENGTHS], add("Cast", PADDING, to=DType.INT32.onnx))
    # Each row of the bias loses its padding at the front. What comes in at the back is never read.
    shape = add("Shape", bias := inputs[_BIAS])
    total = add("Gather", shape, 3)
    places = add("Add", add("Range", 0, total, 1), add("Reshape", PADDING, (-1, 1, 1, 1)))
    inputs[_BIAS] = add("GatherElements", bias, add("Expand", add("Mod", places, total), shape), axis=3)
    return node._replace(inputs=tuple(inputs))


def _grouped(editor: GraphEditor, node: Node, first: Node) -> Node:
    """The queries of all the rows that share a row of the source become one row's.

    All attentions have the rows of the `first`. A bias may have one row for them all.
    """
    add, inputs = editor.add, list(node.inputs)
    rows, queries = add("Shape", first.inputs[1], end=1), add("Shape", inputs[0])
    each_row = add("Concat", add("Shape", first.inputs[0], end=1), (1, 1, 1), axis=0)
    bias = add("Transpose", add("Expand", inputs[_SOURCE_BIAS], each_row), perm=(0, 2, 1, 3))
    bias = add("Reshape", bias, add("Concat", rows, (-1,), add("Shape", bias, start=2), axis=0))
    inputs[_SOURCE_BIAS] = add("Transpose", bias, perm=(0, 2, 1, 3))
    inputs[0] = add("Reshape", inputs[0], add("Concat", rows, (-1, 0), axis=0))
    editor.append(node._replace(inputs=tuple(inputs), outputs=(result := editor.fresh("attended"),)))
    return Node("Reshape", (result, queries), node.outputs)
