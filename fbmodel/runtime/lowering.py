"""A method as the engine wants it: one flat graph, whose large tensors are initializers at its top."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fbmodel.errors import ExecutionError
from fbmodel.formats.fbm.bulk import collector_paused
from fbmodel.interop.engine import CPU, ENGINE_DOMAIN
from fbmodel.interop.external import is_large
from fbmodel.interop.onnx_writer import EngineModel, for_engine
from fbmodel.ir.editor import GraphEditor, all_nodes, tensor_of
from fbmodel.ir.graph import Function, Graph, Initializer, Node, Value, onnx_opset
from fbmodel.ir.model import Model, ModelInfo, find_method
from fbmodel.ir.names import without_shadowing
from fbmodel.ir.plan import Plan, PlanWeight, Platform, Use
from fbmodel.ir.stored import InterleavedFloats, RawBytes
from fbmodel.ir.tensors import AnyTensor
from fbmodel.ir.types import OptionalType
from fbmodel.options import DEFAULT_LIMITS, Limits
from fbmodel.passes.flatten import flat_model, hoist
from fbmodel.passes.folding import constant_value
from fbmodel.passes.prune import needed_graph
from fbmodel.passes.validation import validate
from fbmodel.runtime.attention import with_lean_attention
from fbmodel.runtime.kernels.adapted import with_adapted_products
from fbmodel.runtime.kernels.fallback import with_engine_products, without_gguf_types
from fbmodel.runtime.kernels.library import chosen_path
from fbmodel.runtime.kernels.operators import DOMAIN
from fbmodel.runtime.kernels.rewrite import with_our_operators
from fbmodel.runtime.request import CompileRequest
from fbmodel.runtime.signature import Signature
from fbmodel.runtime.weight_uses import uses_of
from fbmodel.storage.extents import Interleaving

# Before this IR version every initializer had to be listed as an input too, and was still a constant.
_OVERRIDABLE_SINCE = 4
_OLDEST_OPSET = 7
# For a plan that is never saved.
_THIS_PROCESS = Platform("", "", 0)


class Lowered(NamedTuple):
    graph: Graph
    opsets: dict[str, int]
    info: ModelInfo
    functions: list[Function]
    signature: Signature

    def serialized(self, is_external: Callable[[AnyTensor], bool] = is_large) -> EngineModel:
        return for_engine(self.graph, self.opsets, self.info, self.functions, is_external=is_external)

    def has_pinned_nodes(self) -> bool:
        return any(node.pinned for node in all_nodes(self.graph))

    def as_plan(self, method: str, platform: Platform = _THIS_PROCESS, *, finished: bool = False) -> Plan:
        """The engine's optimizer would rewrite pinned nodes, so with those a plan is finished as it is."""
        finished = finished or self.has_pinned_nodes()
        graph, tensors = self.serialized(is_plan_weight)
        uses = uses_of(self.graph, self.functions, finished=finished)
        weights = tuple(PlanWeight(*_as_stored(t), uses.get(id(t), Use.STREAMED)) for t in tensors)
        inputs, outputs, optional, ignored, state = self.signature
        ends = inputs, optional, tuple(map(Value, sorted(ignored))), outputs, state
        return Plan(method, platform, np.frombuffer(graph, np.uint8), weights, finished, *ends)


def _as_stored(tensor: AnyTensor) -> tuple[AnyTensor, Interleaving | None]:
    return (tensor.tensor, tensor.interleaving) if isinstance(tensor, InterleavedFloats) else (tensor, None)


def is_plan_weight(tensor: AnyTensor) -> bool:
    return isinstance(tensor, InterleavedFloats | RawBytes) or is_large(tensor)


def lowered_plan(model: Model, request: CompileRequest, limits: Limits) -> Plan:
    """One for this process alone, which the engine is yet to optimize."""
    with collector_paused():
        plan = lower(model, request, limits).as_plan(request.method)
    if plan.finished:
        import logging  # Slow to import, so only on first use.

        logging.getLogger("fbmodel").warning(
            "%s runs a module with optimize=False, so the engine rewrites none of it", request.method
        )
    return plan


def lower(model: Model, request: CompileRequest, limits: Limits = DEFAULT_LIMITS) -> Lowered:
    validate(model, limits=limits)
    method = find_method(model, request.method)[2]
    flat = flat_model(model, request.method, needed_graph(model, request.method, request.outputs, limits))
    # The engine takes buffers only for the initializers of the main graph.
    graph = hoist(_constants_as_initializers(flat.graph), is_mapped)
    bound_names, info = {bound.name for bound in graph.initializers}, model.info
    if 0 < info.ir_version < _OVERRIDABLE_SINCE:
        graph = graph.replace(inputs=[value for value in graph.inputs if value.name not in bound_names])
        info = info._replace(ir_version=_OVERRIDABLE_SINCE)
    optional = tuple(v for v in graph.inputs if v.name in bound_names or isinstance(v.type, OptionalType))
    optional_names, taken = {value.name for value in optional}, {value.name for value in graph.inputs}
    given = {value.name for value in graph.outputs}
    signature = Signature(
        inputs=tuple(value for value in graph.inputs if value.name not in optional_names),
        outputs=graph.outputs,
        optional=optional,
        ignored=frozenset(
            v.name for v in method.arguments if v.name not in taken and v.name not in bound_names
        ),
        state=tuple(pair for pair in method.state.items() if pair[0] in taken and pair[1] in given),
    )
    graph, opsets = without_shadowing(graph), flat.opsets
    if request.provider_names == [CPU]:
        graph = with_lean_attention(graph, onnx_opset(opsets), dict(signature.state))
    has_kernel = request.provider_names == [CPU] and chosen_path() is not None
    if request.rounds and not has_kernel:
        from fbmodel.passes.engine_products import with_blocks_for_engine  # Most starts need not wait for it.

        graph, opsets = with_blocks_for_engine(graph, opsets)
    if request.provider_names == [CPU] and (opset := onnx_opset(opsets)) >= _OLDEST_OPSET:
        rewritten = (
            with_our_operators(graph, opset, request.rounds) if has_kernel else with_engine_products(graph)
        )
        if rewritten is not graph:
            graph, opsets = rewritten, {DOMAIN if has_kernel else ENGINE_DOMAIN: 1} | opsets
            graph = with_adapted_products(graph)
    return Lowered(without_gguf_types(graph), opsets, info, flat.functions, signature)


@contextlib.contextmanager
def blaming_old_opset(model: Model) -> Iterator[None]:
    """Some older graphs run, so none is refused unseen. For the rest the engine names only an operator."""
    try:
        yield
    except ExecutionError as error:
        if not 0 < (opset := onnx_opset(model.opset_imports)) < _OLDEST_OPSET:
            raise
        raise ExecutionError(
            f"this model is of ONNX opset {opset}, and ONNX Runtime supports {_OLDEST_OPSET} and later; "
            f"export it again, or upgrade it with onnx.version_converter.convert_version ({error})"
        ) from error


def is_mapped(bound: Initializer) -> bool:
    return (tensor := tensor_of(bound)) is not None and is_large(tensor)


def _constants_as_initializers(graph: Graph) -> Graph:
    editor = GraphEditor(graph)

    def kept(node: Node) -> Node | None:
        tensor = constant_value(node)
        if tensor is None or len(node.outputs) != 1 or node.outputs[0] is None or not is_large(tensor):
            return node.map_subgraphs(_constants_as_initializers) if node.attributes else node
        editor.initializers.append(Initializer(node.outputs[0], tensor))
        return None

    return editor.rewrite(kept)
