"""A captured linear layer multiplies by the transpose of its weight, which the engine would copy to fold."""

from fbmodel.interop.engine import ENGINE_DOMAIN
from fbmodel.ir.attributes import Attribute, AttributeKind, Attributes
from fbmodel.ir.dtypes import DType
from fbmodel.ir.graph import ONNX_DOMAINS, Node
from fbmodel.ir.tensors import info_of
from fbmodel.passes.folding import constants_of
from fbmodel.passes.prune import remove_dead_nodes
from fbmodel.runtime.lowering import Lowered

_TRANSPOSED = Attributes(transB=Attribute(AttributeKind.INT, 1))


def with_fused_transposes(method: Lowered) -> Lowered:
    """Such products become the engine's own operator, which packs the weight straight from the file."""
    constants = constants_of(method.graph)
    weights = {
        node.outputs[0]: node.inputs[0]
        for node in method.graph.nodes
        if _is_flip(node)
        and (tensor := constants.get(node.inputs[0] or "")) is not None
        and len(tensor.shape) == 2
        and info_of(tensor).dtype is DType.FLOAT32
    }
    if not weights:
        return method

    def fused(node: Node) -> Node:
        if not _is(node, "MatMul", inputs=2) or node.inputs[1] not in weights:
            return node
        inputs = node.inputs[0], weights[node.inputs[1]]
        return node._replace(
            op_type="FusedMatMul", domain=ENGINE_DOMAIN, inputs=inputs, attributes=_TRANSPOSED
        )

    graph = remove_dead_nodes(method.graph.replace(nodes=list(map(fused, method.graph.nodes))))
    return method._replace(graph=graph, opsets={ENGINE_DOMAIN: 1} | method.opsets)


def _is(node: Node, op_type: str, inputs: int) -> bool:
    return node.op_type == op_type and node.domain in ONNX_DOMAINS and len(node.inputs) == inputs


def _is_flip(node: Node) -> bool:
    if not _is(node, "Transpose", inputs=1) or len(node.outputs) != 1:
        return False
    return "perm" not in node.attributes or node.attributes["perm"].value == (1, 0)
