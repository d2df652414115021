"""A flat graph as the ONNX model that the engine gets: what it computes, and nothing that could say more."""

from collections.abc import Iterable, Mapping

import onnx
from google.protobuf.message import Message

from fbmodel.errors import ValidationError
from fbmodel.interop import onnx_fields
from fbmodel.interop.to_onnx import Placer, ProtoWriter
from fbmodel.ir.graph import Function, Graph, Node
from fbmodel.ir.model import ModelInfo


def for_engine(
    graph: Graph,
    opsets: Mapping[str, int],
    info: ModelInfo | None = None,
    functions: Iterable[Function] = (),
    place: Placer | None = None,
) -> onnx.ModelProto:
    """The only external data in it is what `place` marks."""
    return _EngineWriter(place).model(graph, opsets, info, functions)


class _EngineWriter(ProtoWriter):
    def _start(self, proto: Message, extra: bytes, of: onnx_fields.Message) -> None:
        """No `onnx_extra` is ever written."""

    def _node(self, proto: onnx.NodeProto, node: Node) -> None:
        if _names_a_file(node):
            raise ValidationError(f"this would make the engine open a file that is not the model's: {node}")
        super()._node(proto, node)


def _names_a_file(node: Node) -> bool:
    """Two operators can. A reference to a function's attribute counts, as it could stand for anything."""
    if node.op_type == "EPContext":
        embedded = node.attributes.get("embed_mode")
        return embedded is not None and embedded.value != 1
    if node.op_type == "StringNormalizer" and (locale := node.attributes.get("locale")):
        return not isinstance(locale.value, str) or "/" in locale.value
    return False
