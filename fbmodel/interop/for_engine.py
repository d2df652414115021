"""A flat graph as the ONNX model that the engine gets: what it computes, and nothing that could say more."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import onnx
from google.protobuf.message import Message

from fbmodel.errors import ValidationError
from fbmodel.interop import onnx_fields
from fbmodel.interop.onnx_tensors import mark_external
from fbmodel.interop.to_onnx import ProtoWriter
from fbmodel.ir.graph import Function, Graph, Initializer, Node
from fbmodel.ir.model import ModelInfo
from fbmodel.ir.tensors import AnyTensor, info_of


class EngineModel(NamedTuple):
    """A serialized ModelProto. Its only external data is `weights`, each with its position as location."""

    graph: bytes
    weights: list[AnyTensor]


def for_engine(
    graph: Graph,
    opsets: Mapping[str, int],
    info: ModelInfo | None = None,
    functions: Iterable[Function] = (),
    *,
    is_external: Callable[[AnyTensor], bool] | None = None,
) -> EngineModel:
    """`is_external` is asked of the main graph's dense initializers, except those that hold strings."""
    weights: list[AnyTensor] = []
    main_initializers = set(map(id, graph.initializers))

    def place(proto: onnx.TensorProto, tensor: AnyTensor, bound: Initializer | None) -> bool:
        if is_external is None or id(bound) not in main_initializers or not is_external(tensor):
            return False
        mark_external(proto, str(len(weights)), 0, info_of(tensor).nbytes)
        weights.append(tensor)
        return True

    return EngineModel(
        _EngineWriter(place).model(graph, opsets, info, functions).SerializeToString(), weights
    )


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
