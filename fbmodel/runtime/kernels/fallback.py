"""Do without our operators: the engine's own then get weights that they can take, and copy them."""

import functools
from collections.abc import Container

import numpy as np

from fbmodel.interop.engine import ENGINE_DOMAIN
from fbmodel.ir.builder import as_attributes, make_node
from fbmodel.ir.dtypes import DType
from fbmodel.ir.editor import (
    GraphEditor,
    constants_of,
    is_plain,
    map_initializers,
    remove_dead_nodes,
    tensor_of,
)
from fbmodel.ir.graph import Graph, Initializer, Node
from fbmodel.ir.names import renamed_edges
from fbmodel.ir.tensors import LazyTensor, PackedTensor, identity_of, info_of, to_array
from fbmodel.passes.matrices import is_product, matrices_of

_TRANSPOSED = as_attributes({"transB": 1})


def with_engine_products(graph: Graph) -> Graph:
    """The same object if no product needs to change. No name may be shadowed."""
    matrices = matrices_of(graph, (DType.FLOAT32, DType.BFLOAT16))
    stored = {id(tensor): name for name, tensor in constants_of(graph).items()}
    editor, changed = GraphEditor(graph), []

    def replaced(node: Node) -> Node:
        if not is_product(node) or not (matrix := matrices.get(node.inputs[1] or "")):
            return node
        if matrix.dtype is DType.BFLOAT16:
            changed.append(node)
            return _in_float32(node, editor)
        # A captured linear layer has this form, and the engine would copy the transpose before it packs it.
        if matrix.transposed and is_plain(node, "MatMul") and info_of(matrix.tensor).dtype is DType.FLOAT32:
            changed.append(node)
            node = node._replace(inputs=(node.inputs[0], stored[id(matrix.tensor)]), attributes=_TRANSPOSED)
            return node._replace(op_type="FusedMatMul", domain=ENGINE_DOMAIN)
        return node

    rewritten = editor.rewrite(replaced, nested=True)
    return remove_dead_nodes(rewritten) if changed else graph


def _in_float32(node: Node, editor: GraphEditor) -> Node:
    """The engine has no product in bfloat16."""
    wide, result = {name: editor.fresh(name) for name in node.inputs if name}, editor.fresh("wide")
    for name, new in wide.items():
        editor.append(make_node("Cast", (name,), new, to=DType.FLOAT32.value))
    editor.append(node._replace(inputs=renamed_edges(node.inputs, wide), outputs=(result,)))
    return make_node("Cast", (result,), str(node.outputs[0]), to=DType.BFLOAT16.value)


def without_gguf_types(graph: Graph, kept: Container[DType] = ()) -> Graph:
    """ONNX lacks them. In a graph they stand for their values, which are float32. Tied tensors stay tied."""
    widened = {
        identity_of(tensor): LazyTensor(np.float32, tensor.shape, functools.partial(to_array, tensor))
        for nested in graph.walk()
        for bound in nested.initializers
        if isinstance(tensor := bound.tensor, PackedTensor | LazyTensor)
        if tensor.dtype.block_size > 1 and tensor.dtype not in kept
    }

    def replaced(bound: Initializer) -> Initializer:
        tensor = tensor_of(bound)
        return bound if tensor is None else bound._replace(tensor=widened.get(identity_of(tensor), tensor))

    return map_initializers(graph, replaced) if widened else graph
