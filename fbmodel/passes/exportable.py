"""Refuse what ONNX cannot express."""

from collections.abc import Collection

from fbmodel.ir.graph import ONNX_DOMAINS, Graph, Node
from fbmodel.passes.node_errors import node_error

_TORCH_DOMAINS = ("aten", "prim", "org.pytorch.aten", "pkg.torch.ops")
_PACKED_SEQUENCES = "packed sequences have no ONNX form; give the RNN the padded batch and its lengths"
_BY_OPERATOR = {
    "PythonOp": "a Python operator cannot be stored; express it with ONNX operators",
    "CppOp": "a native operator cannot be stored; express it with ONNX operators",
    "PackPadded": _PACKED_SEQUENCES,
    "PadPacked": _PACKED_SEQUENCES,
}


def check_exportable(graph: Graph, domains: Collection[str]) -> None:
    """Operators of the custom `domains` that the model imports pass, whatever they are."""
    passed = set()
    for nested in graph.walk():
        for position, node in enumerate(nested.nodes):
            if (operator := (node.domain, node.op_type)) not in passed:
                if problem := _problem(node, domains):
                    raise node_error(problem, nested, position)
                passed.add(operator)


def _problem(node: Node, domains: Collection[str]) -> str | None:
    namespace, _, op_type = node.op_type.rpartition("::")
    from_torch = node.domain in _TORCH_DOMAINS or namespace in _TORCH_DOMAINS
    if not from_torch and node.domain not in ONNX_DOMAINS and node.domain in domains:
        return None
    if op_type in _BY_OPERATOR:
        return _BY_OPERATOR[op_type]
    if from_torch or (node.domain in ONNX_DOMAINS and op_type == "ATen"):
        return "a PyTorch operator was left untranslated; replace it with ONNX operators"
    if node.domain not in ONNX_DOMAINS:
        return f"the model does not import the domain {node.domain!r}; add it to opset_imports"
    return None
