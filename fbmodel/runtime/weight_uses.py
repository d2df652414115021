"""What the engine does with each weight of a lowered graph: reads it where it lies, or copies it."""

from collections.abc import Collection

from fbmodel.ir.editor import all_nodes, constants_of
from fbmodel.ir.graph import ONNX_DOMAINS, Function, Graph, Node
from fbmodel.ir.plan import Use
from fbmodel.ir.tensors import AnyTensor
from fbmodel.runtime.kernels.operators import DOMAIN, LOOKUP

# The engine's operators that rearrange a constant operand, other than the first, into memory of their own.
_PACKING_MATRICES = frozenset({"MatMul", "Gemm", "FusedMatMul", "FusedGemm"})
_PACKING = frozenset(
    {
        "MatMulNBits",
        "MatMulInteger",
        "MatMulIntegerToFloat",
        "DynamicQuantizeMatMul",
        "QLinearMatMul",
        "QGemm",
    }
    | {"QLinearConv", "ConvTranspose", "LSTM", "GRU", "DynamicQuantizeLSTM", "Attention", "QAttention"}
)


def uses_of(graph: Graph, functions: Collection[Function], *, finished: bool) -> dict[int, Use]:
    """By the `id` of each constant. Unless the graph is `finished`, the engine is yet to optimize it."""
    constants, called = constants_of(graph), {(function.domain, function.name) for function in functions}
    uses: dict[int, Use] = {}

    def use(node: Node, position: int, tensor: AnyTensor) -> Use:
        if node.domain == DOMAIN:
            return Use.LOOKED_UP if node.op_type == LOOKUP else Use.STREAMED
        if node.op_type == "Gather" and node.domain in ONNX_DOMAINS and not position:
            return Use.LOOKED_UP
        if (rank := len(tensor.shape)) < 2:
            return Use.STREAMED
        is_packed = position and (
            node.op_type in _PACKING or (node.op_type in _PACKING_MATRICES and rank == 2)
        )
        is_rewritten = not finished and (
            (node.op_type == "Conv" and position)
            or all(name is None or name in constants for name in node.inputs)
        )
        return (
            Use.PACKED if is_packed or is_rewritten or (node.domain, node.op_type) in called else Use.STREAMED
        )

    for node in all_nodes(graph):
        for position, name in enumerate(node.inputs):
            if name in constants:
                new, old = use(node, position, tensor := constants[name]), uses.get(id(tensor))
                if old in (None, Use.LOOKED_UP) or new is Use.PACKED:
                    uses[id(tensor)] = new
    return uses
