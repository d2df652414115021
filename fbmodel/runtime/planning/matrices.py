"""Find the constant matrices that can be stored in blocks alone, because nothing reads them otherwise."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from fbmodel.interop.external import is_large
from fbmodel.ir.blocking import blocked_nbytes
from fbmodel.ir.dtypes import DType
from fbmodel.ir.graph import ONNX_DOMAINS, Graph, Node
from fbmodel.ir.tensors import AnyTensor, identity_of, info_of
from fbmodel.passes.folding import constants_of
from fbmodel.storage.extents import Blocking

# Padding may double a matrix, and add this much.
_FREE_PADDING_BYTES = 1 << 18


class Matrix(NamedTuple):
    """What a name stands for."""

    tensor: AnyTensor
    transposed: bool


def matrices_of(graph: Graph) -> dict[str, Matrix]:
    """Its float32 matrices, and what Identity and Transpose make of them. No name may be shadowed."""
    found = {
        name: Matrix(tensor, False)
        for name, tensor in constants_of(graph).items()
        if (info := info_of(tensor)).dtype is DType.FLOAT32 and len(info.shape) == 2 and is_large(tensor)
    }
    readers = defaultdict(list)
    for nested in graph.walk():
        for node in filter(is_alias, nested.nodes):
            readers[node.inputs[0]].append(node)
    pending = list(found)
    while pending:
        tensor, transposed = found[name := pending.pop()]
        for node in readers[name]:
            flips = node.op_type == "Transpose" and tuple(attribute(node, "perm", (1, 0))) == (1, 0)
            found[alias := str(node.outputs[0])] = Matrix(tensor, transposed != flips)
            pending.append(alias)
    return found


def choose_blockings(graphs: Iterable[Graph], block: int) -> dict[object, Blocking]:
    """By `identity_of`. All methods decide together, since each weight is stored once."""
    axes: dict[object, set[int | None]] = defaultdict(set)
    tensors: dict[object, AnyTensor] = {}
    for graph in graphs:
        matrices = matrices_of(graph)
        keys = {name: identity_of(matrix.tensor) for name, matrix in matrices.items()}
        tensors |= {keys[name]: matrix.tensor for name, matrix in matrices.items()}
        defaulted = {value.name for value in graph.inputs}
        for bound in graph.initializers:
            if bound.name in defaulted and not isinstance(bound.tensor, tuple | None):
                axes[identity_of(bound.tensor)].add(None)
        for nested in graph.walk():
            for name in (value.name for value in nested.outputs if value.name in keys):
                axes[keys[name]].add(None)
            for node in nested.nodes:
                for position, read in enumerate(node.inputs):
                    if read in keys and not is_alias(node) and not (position == 0 and is_lookup(node)):
                        axes[keys[read]].add(_output_axis(node, matrices[read]) if position == 1 else None)
    chosen = {}
    for key, (axis, *others) in axes.items():
        if axis is not None and not others:
            blocking, (_, shape, nbytes) = Blocking(block, block, axis), info_of(tensors[key])
            if blocked_nbytes(shape, blocking) <= 2 * nbytes + _FREE_PADDING_BYTES:
                chosen[key] = blocking
    return chosen


def is_plain(node: Node, *op_types: str) -> bool:
    """Whether it is one of these standard operators, and may be rewritten."""
    return node.op_type in op_types and node.domain in ONNX_DOMAINS and not node.pinned and all(node.outputs)


def is_alias(node: Node) -> bool:
    return is_plain(node, "Identity", "Transpose") and len(node.inputs) == len(node.outputs) == 1


def is_product(node: Node) -> bool:
    return is_plain(node, "MatMul", "Gemm")


def is_lookup(node: Node) -> bool:
    return is_plain(node, "Gather") and attribute(node, "axis", 0) == 0


def attribute(node: Node, name: str, default: Any) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def _output_axis(node: Node, matrix: Matrix) -> int | None:
    return int(matrix.transposed == bool(attribute(node, "transB", 0))) if is_product(node) else None
