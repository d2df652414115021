"""Find a graph's constant matrices, and how it reads them."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from fbmodel.interop.external import is_large
from fbmodel.ir.dtypes import DType
from fbmodel.ir.editor import all_nodes, attribute, constants_of, is_plain, reader_counts, tensor_of
from fbmodel.ir.graph import Graph, Node
from fbmodel.ir.tensors import AnyTensor, identity_of, info_of

FLOATS = DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16
# GGUF's blocks stand for float32 values in a graph.
WEIGHTS = (*FLOATS, *(dtype for dtype in DType if dtype.block_size > 1))
# With this `accuracy_level`, a quantized product rounds each row of its input to int8 too, on its own.
INT8_ARITHMETIC = 4


class Matrix(NamedTuple):
    """What a name stands for. `dtype` is the name's own, which may be wider than the tensor's."""

    tensor: AnyTensor
    transposed: bool
    dtype: DType


def matrices_of(graph: Graph, dtypes: Collection[DType] = FLOATS) -> dict[str, Matrix]:
    """Its matrices, and what transposing and widening make of them. No name may be shadowed."""
    found = {
        name: Matrix(tensor, False, info.dtype if info.dtype in FLOATS else DType.FLOAT32)
        for name, tensor in constants_of(graph).items()
        if len(tensor.shape) == 2 and (info := info_of(tensor)).dtype in dtypes and is_large(tensor)
    }
    readers = defaultdict(list)
    for node in filter(is_alias, all_nodes(graph)):
        readers[node.inputs[0]].append(node)
    pending = list(found)
    while pending:
        tensor, transposed, dtype = found[name := pending.pop()]
        for node in readers[name]:
            flips = node.op_type == "Transpose" and tuple(attribute(node, "perm", (1, 0))) == (1, 0)
            found[alias := str(node.outputs[0])] = Matrix(
                tensor, transposed != flips, DType.FLOAT32 if node.op_type == "Cast" else dtype
            )
            pending.append(alias)
    return found


class MatrixUses(NamedTuple):
    """The axes of `tensor` that become the outputs of products, and those along which rows are looked up."""

    tensor: AnyTensor
    output_axes: set[int]
    row_axes: set[int]


def matrix_uses(graphs: Iterable[Graph], dtypes: Collection[DType] = FLOATS) -> dict[object, MatrixUses]:
    """By `identity_of`, for each matrix that these graphs read in no other way, and only as float32."""
    uses, others = dict[object, MatrixUses](), set[object]()
    for graph in graphs:
        matrices = matrices_of(graph, dtypes)
        keys = {name: identity_of(matrix.tensor) for name, matrix in matrices.items()}
        for name, key in keys.items():
            uses.setdefault(key, MatrixUses(matrices[name].tensor, set(), set()))
        widened = _only_widened(graph)
        defaulted = {value.name for value in graph.inputs}
        for bound in graph.initializers:
            if bound.name in defaulted and (default := tensor_of(bound)) is not None:
                others.add(identity_of(default))
        for nested in graph.walk():
            others.update(keys[value.name] for value in nested.outputs if value.name in keys)
            for node in itertools.filterfalse(is_alias, nested.nodes):
                for position, read in enumerate(node.inputs):
                    if read not in keys:
                        continue
                    is_wide = matrices[read].dtype is DType.FLOAT32
                    if position == 0 and is_lookup(node) and (is_wide or node.outputs[0] in widened):
                        uses[keys[read]].row_axes.add(int(matrices[read].transposed))
                    elif position == 1 and is_product(node) and is_wide:
                        flipped = bool(attribute(node, "transB", 0))
                        uses[keys[read]].output_axes.add(int(matrices[read].transposed == flipped))
                    else:
                        others.add(keys[read])
    return {key: found for key, found in uses.items() if key not in others}


def scaled_operands(graph: Graph) -> set[object]:
    """The identities of the matrices of a Gemm that scales or transposes another operand."""
    matrices = matrices_of(graph, WEIGHTS)
    return {
        identity_of(matrices[node.inputs[1]].tensor)
        for node in filter(is_product, all_nodes(graph))
        if node.inputs[1] in matrices
        if attribute(node, "transA", 0) or not attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
    }


def _only_widened(graph: Graph) -> set[str | None]:
    widenings = Counter(node.inputs[0] for node in all_nodes(graph) if is_widening(node))
    return {name for name, count in reader_counts(graph).items() if count == widenings[name]}


def is_alias(node: Node) -> bool:
    if is_plain(node, "Identity", "Transpose") and len(node.inputs) == len(node.outputs) == 1:
        return attribute(node, "perm", (1, 0)) in ((0, 1), (1, 0))
    return is_widening(node)


def is_widening(node: Node) -> bool:
    is_cast = is_plain(node, "Cast") and len(node.inputs) == len(node.outputs) == 1
    return is_cast and attribute(node, "to", None) == DType.FLOAT32.value


def is_product(node: Node) -> bool:
    return is_plain(node, "MatMul", "Gemm") and len(node.inputs) >= 2 and len(node.outputs) == 1


def is_lookup(node: Node) -> bool:
    is_gather = is_plain(node, "Gather") and len(node.inputs) == 2 and len(node.outputs) == 1
    return is_gather and attribute(node, "axis", 0) == 0
