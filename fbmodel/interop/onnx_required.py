"""What ONNX requires and the IR leaves open. Both of its writers supply the same, and this needs no onnx."""

from collections.abc import Mapping

from fbmodel.ir.attributes import Attribute, AttributeKind
from fbmodel.ir.graph import Initializer, Node
from fbmodel.ir.model import ModelInfo
from fbmodel.ir.tensors import SparseTensor
from fbmodel.version import __version__

# The first IR version with local functions.
_LEAST_IR_VERSION = 8
# The IR version that came with each opset, where it is later than that. A test holds these against onnx.
_STANDARD = {19: 9, 20: 9, 21: 10, 22: 10, 23: 11, 24: 12, 25: 13, 26: 13, 27: 13, 28: 14, 29: 14}
IR_VERSIONS = {"": _STANDARD, "ai.onnx": _STANDARD, "ai.onnx.preview": _STANDARD, "ai.onnx.ml": {4: 9, 5: 10}}


def needed_ir_version(opsets: Mapping[str, int]) -> int:
    """An opset that is unknown to this release asks for no more than the least."""
    versions = (IR_VERSIONS.get(domain, {}).get(version, 0) for domain, version in opsets.items())
    return max([_LEAST_IR_VERSION, *versions])


def completed_info(info: ModelInfo, ir_version: int) -> ModelInfo:
    """For a model that did not come from ONNX, and so has no blanks to be faithful to."""
    if not info.producer_name:
        info = info._replace(producer_name="fbmodel", producer_version=__version__)
    return info._replace(ir_version=max(ir_version, _LEAST_IR_VERSION))


def unnamed_graph(info: ModelInfo) -> str:
    """What to call a graph that has no name."""
    return "" if info.ir_version else "main"


def constant_node(bound: Initializer) -> Node:
    """An ONNX function has no initializers."""
    if isinstance(bound.tensor, SparseTensor):
        attributes = {"sparse_value": Attribute(AttributeKind.SPARSE_TENSOR, bound.tensor)}
    else:
        attributes = {"value": Attribute(AttributeKind.TENSOR, bound.tensor)}
    return Node("Constant", (), (bound.name,), attributes)
