"""Do without our operators: the engine's own then get weights that they can take, and copy them."""

import functools
from collections.abc import Container

import numpy as np

from fbmodel.interop.engine import ENGINE_DOMAIN
from fbmodel.ir.builder import as_attributes, make_node
from fbmodel.ir.dtypes import DType
from fbmodel.ir.graph import Graph, Initializer, Node
from fbmodel.ir.names import NameSource, all_defined_names
from fbmodel.ir.tensors import LazyTensor, PackedTensor, SparseTensor, identity_of, info_of, to_array
from fbmodel.passes.folding import constants_of
from fbmodel.passes.matrices import is_plain, is_product, matrices_of
from fbmodel.passes.prune import remove_dead_nodes
from fbmodel.passes.weights import map_nested

_TRANSPOSED = as_attributes({"transB": 1})


def with_engine_products(graph: Graph) -> Graph:
    """The same object if no product needs to change. No name may be shadowed."""
    matrices = matrices_of(graph, (DType.FLOAT32, DType.BFLOAT16))
    stored = {id(tensor): name for name, tensor in constants_of(graph).items()}
    names, changed = NameSource(all_defined_names(graph)), []

    def replaced(node: Node) -> list[Node]:
        if not is_product(node) or not (matrix := matrices.get(node.inputs[1] or "")):
            return [node]
        if matrix.dtype is DType.BFLOAT16:
            changed.append(node)
            return _in_float32(node, names)
        # A captured linear layer has this form, and the engine would copy the transpose before it packs it.
        if matrix.transposed and is_plain(node, "MatMul") and info_of(matrix.tensor).dtype is DType.FLOAT32:
            changed.append(node)
            inputs = node.inputs[0], stored[id(matrix.tensor)]
            return [
                node._replace(
                    op_type="FusedMatMul", domain=ENGINE_DOMAIN, inputs=inputs, attributes=_TRANSPOSED
                )
            ]
        return [node]

    rewritten = map_nested(
        graph, lambda g: g.replace(nodes=[new for node in g.nodes for new in replaced(node)])
    )
    return remove_dead_nodes(rewritten) if changed else graph


def _in_float32(node: Node, names: NameSource) -> list[Node]:
    """The engine has no product in bfloat16."""
    wide, result = {name: names.fresh(name) for name in node.inputs if name}, names.fresh("wide")
    return [
        *(make_node("Cast", (name,), new, to=DType.FLOAT32.value) for name, new in wide.items()),
        node._replace(inputs=tuple(name and wide[name] for name in node.inputs), outputs=(result,)),
        make_node("Cast", (result,), str(node.outputs[0]), to=DType.BFLOAT16.value),
    ]


def without_gguf_types(graph: Graph, kept: Container[DType] = ()) -> Graph:
    """ONNX lacks them. In a graph they stand for their values, which are float32. Tied tensors stay tied."""
    widened = {
        identity_of(tensor): LazyTensor(np.float32, tensor.shape, functools.partial(to_array, tensor))
        for nested in graph.walk()
        for bound in nested.initializers
        if (tensor := _of_gguf(bound)) is not None and tensor.dtype not in kept
    }

    def replaced(bound: Initializer) -> Initializer:
        if (tensor := _of_gguf(bound)) is None:
            return bound
        return bound._replace(tensor=widened.get(identity_of(tensor), tensor))

    if not widened:
        return graph
    return map_nested(graph, lambda nested: nested.replace(initializers=map(replaced, nested.initializers)))


def _of_gguf(bound: Initializer) -> PackedTensor | LazyTensor | None:
    tensor = bound.tensor
    return (
        None
        if isinstance(tensor, np.ndarray | SparseTensor | None) or tensor.dtype.block_size == 1
        else tensor
    )
