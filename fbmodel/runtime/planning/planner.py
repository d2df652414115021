"""From a model's methods to their plans."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fbmodel.errors import ExecutionError
from fbmodel.interop.external import is_large
from fbmodel.ir.blocking import padded_shape
from fbmodel.ir.graph import ONNX_DOMAINS, Graph, Value, onnx_opset
from fbmodel.ir.model import Model
from fbmodel.ir.names import without_shadowing
from fbmodel.ir.plan import Plan, PlanWeight, Platform, Use
from fbmodel.ir.tensors import AnyTensor, SparseTensor, identity_of, info_of
from fbmodel.options import Limits
from fbmodel.passes.flatten import hoist
from fbmodel.passes.matrices import is_plain, is_product
from fbmodel.passes.prune import remove_dead_nodes
from fbmodel.runtime.direct import compile_direct
from fbmodel.runtime.lowering import Lowered, is_mapped, lower
from fbmodel.runtime.planning.blockings import choose_blockings
from fbmodel.runtime.planning.lent import Blocks
from fbmodel.runtime.planning.pinned import HiddenNodes
from fbmodel.runtime.planning.products import OLDEST_OPSET, with_blocked_products
from fbmodel.runtime.planning.recognizing import Originals
from fbmodel.runtime.planning.saving import Saved, saved_by_engine
from fbmodel.runtime.planning.veils import unveiled
from fbmodel.runtime.platform import BLOCKED_DOMAIN, this_platform
from fbmodel.runtime.request import CompileRequest
from fbmodel.storage.extents import Blocking

# These would fold other weights into a convolution's, which could then not be stored once.
_WEIGHT_FOLDING = ("ConvBNFusion", "ConvMulFusion", "ConvAddFusion")
# Only there have blocked products been found as quick as packed ones.
_BLOCKING_MACHINES = ("x86_64", "amd64")
# A file may hold this much that the engine computed from its weights, and this share of them more.
_FREE_DERIVED_BYTES, _FREE_DERIVED_SHARE = 1 << 18, 0.02


class Planned(NamedTuple):
    """`packing` has the packed forms of the plan's PACKED weights, if it is finished and has any."""

    plan: Plan
    packing: Saved | None


def plan_methods(
    model: Model, requests: Sequence[CompileRequest], limits: Limits, scratch: str, *, for_cache: bool = False
) -> list[Planned]:
    """The plans' tensors may lie in the folder `scratch`. For the cache, every plan is finished."""
    platform = this_platform()
    methods = [lower(model, request, limits) for request in requests]
    methods = [method._replace(graph=without_shadowing(method.graph)) for method in methods]
    try:
        methods = [_with_types(*pair, scratch) for pair in zip(methods, requests, strict=True)]
        planners = [_Planner(*pair, platform, scratch) for pair in zip(methods, requests, strict=True)]
        return _with_one_layout_each(_planned_together(planners, platform, for_cache))
    except ExecutionError as error:
        for request in requests:
            compile_direct(model, request, limits)  # Raises if the fault is the model's.
        raise PlanningError(f"the engine could not save its work ({error})") from error


class PlanningError(ExecutionError):
    """The method runs, and yet no plan could be made of it."""


def _with_types(method: Lowered, request: CompileRequest, scratch: str) -> Lowered:
    """The engine cannot see through a blocked product, and its fusions need shapes. This checks them too."""
    graph, signature = method.graph, method.signature
    products = {node.outputs[0] for node in graph.nodes if is_product(node)}
    sums = {node.outputs[0] for node in graph.nodes if is_plain(node, "Add") and products & {*node.inputs}}
    typed = {value.name for value in (*graph.inputs, *graph.outputs, *graph.value_info)}
    factors = {node.inputs[0] for node in graph.nodes if is_product(node) and node.inputs}
    factors -= {bound.name for bound in graph.initializers}
    asked = tuple(
        Value(name) for name in sorted(filter(None, factors | products | sums)) if name not in typed
    )
    asking = method._replace(
        graph=graph.replace(outputs=graph.outputs + asked),
        signature=signature._replace(outputs=signature.outputs + asked),
    )
    inferred = saved_by_engine(
        asking, request, scratch, lambda _, tensor: is_large(tensor), disabled=()
    ).method.signature
    outputs, inner = inferred.outputs[: len(signature.outputs)], inferred.outputs[len(signature.outputs) :]
    graph = graph.replace(value_info=[*graph.value_info, *(value for value in inner if value.type)])
    return method._replace(graph=graph, signature=signature._replace(outputs=outputs))


def _planned_together(planners: list["_Planner"], platform: Platform, for_cache: bool) -> list[Planned]:
    """A method that cannot be finished reads its matrices plain, and so the others have to start again."""
    unfinished: dict[_Planner, Planned] = {}
    while True:
        blockings = {}
        if platform.block and platform.machine in _BLOCKING_MACHINES:
            blockings = choose_blockings((planner.method.graph for planner in planners), platform.block)
        taken = {identity_of(weight.tensor) for plan, _ in unfinished.values() for weight in plan.weights}
        blockings = {key: blocking for key, blocking in blockings.items() if key not in taken}
        planned = {p: unfinished.get(p) or p.planned(blockings, for_cache) for p in planners}
        if not (failed := {p: planned[p] for p in planners if p.gave_up and p not in unfinished}):
            return list(planned.values())
        unfinished |= failed


class _Planner:
    def __init__(self, method: Lowered, request: CompileRequest, platform: Platform, scratch: str) -> None:
        self.method, self._request, self._platform, self._scratch = method, request, platform, scratch
        self._own = {identity_of(tensor): tensor for tensor in _large_tensors(method.graph).values()}
        self.gave_up = False

    def planned(self, blockings: dict[object, Blocking], for_cache: bool) -> Planned:
        """A finished plan, unless a file cannot have one."""
        method = self.method
        if blockings and onnx_opset(method.opsets) >= OLDEST_OPSET:
            graph = with_blocked_products(method.graph, blockings, onnx_opset(method.opsets))
            method = method._replace(graph=graph, opsets=method.opsets | {BLOCKED_DOMAIN: 1})
        finished = self._finished(method)
        tensors, looked_up = _large_tensors(finished.graph), _looked_up(finished.graph)
        plain = {identity_of(t): t for t in tensors.values() if not isinstance(t, Blocks)}
        try:
            packing = saved_by_engine(
                finished,
                self._request,
                self._scratch,
                lambda name, tensor: isinstance(tensor, Blocks) or name in looked_up,
                pack=True,
            )
        except ExecutionError:  # It cannot always load what it has saved.
            if for_cache:
                raise
            return self._give_up({identity_of(tensors[name]) for name in looked_up})
        packed = {identity_of(tensor) for name, tensor in tensors.items() if packing.is_packed(name)}
        derived = _nbytes(tensor for key, tensor in plain.items() if key not in self._own)
        allowed = _FREE_DERIVED_BYTES + _FREE_DERIVED_SHARE * _nbytes(self._own.values())
        if for_cache or derived <= allowed:
            return Planned(self._plan(finished, packed, finished=True), packing if packed else None)
        return self._give_up(plain.keys() - packed)

    def _give_up(self, in_place: set[object]) -> Planned:
        """The engine does its work at each start, unless that would rewrite pinned nodes."""
        self.gave_up, is_final = True, self.method.has_pinned_nodes()
        return Planned(self._plan(self.method, self._own.keys() - in_place, finished=is_final), None)

    def _finished(self, method: Lowered) -> Lowered:
        hidden = HiddenNodes(method.graph)
        untouched = hidden.read | _looked_up(method.graph)
        try:
            saved = saved_by_engine(
                method._replace(graph=hidden.graph),
                self._request,
                self._scratch,
                lambda name, tensor: isinstance(tensor, Blocks) or (name in untouched and is_large(tensor)),
                disabled=_WEIGHT_FOLDING if self._platform.block else (*_WEIGHT_FOLDING, "NchwcTransformer"),
            ).method
        except ExecutionError:
            if not method.has_pinned_nodes():
                raise
            # An old opset's If cannot hide every type. Nothing is rewritten then.
            return method._replace(graph=unveiled(method.graph))
        graph = hoist(remove_dead_nodes(unveiled(hidden.restored(saved.graph))), is_mapped)
        originals = Originals(self._own.values(), self._platform.block)
        found = {
            name: original
            for name, tensor in _large_tensors(graph).items()
            if not isinstance(tensor, Blocks)
            and identity_of(tensor) not in self._own
            and (original := originals.find(tensor)) is not None
        }
        initializers = [
            bound._replace(tensor=found.get(bound.name, bound.tensor)) for bound in graph.initializers
        ]
        # The engine saves them in no fixed order. It starts sooner without the types of inner values.
        graph = graph.replace(initializers=sorted(initializers, key=lambda bound: bound.name), value_info=())
        domains = {node.domain for nested in graph.walk() for node in nested.nodes} | method.opsets.keys()
        opsets = {domain: version for domain, version in sorted(saved.opsets.items()) if domain in domains}
        return saved._replace(graph=graph, opsets=opsets)

    def _plan(self, method: Lowered, packed: set[object], *, finished: bool) -> Plan:
        graph, tensors = method.serialized(_is_lent)
        named = _large_tensors(method.graph)
        looked_up = {identity_of(named[name]) for name in _looked_up(method.graph) & named.keys()}

        def weight(tensor: AnyTensor) -> PlanWeight:
            if isinstance(tensor, Blocks):
                return tensor.weight
            key = identity_of(tensor)
            return PlanWeight(
                tensor,
                None,
                Use.PACKED if key in packed else Use.LOOKED_UP if key in looked_up else Use.STREAMED,
            )

        inputs, outputs, optional, ignored, state = method.signature
        ends = inputs, optional, tuple(map(Value, sorted(ignored))), outputs, state
        serialized = np.frombuffer(graph, np.uint8)
        return Plan(
            self._request.method, self._platform, serialized, tuple(map(weight, tensors)), finished, *ends
        )


def _with_one_layout_each(planned: list[Planned]) -> list[Planned]:
    """A kernel that is needed in two layouts stays plain, and its blocks become a tensor of their own."""
    layouts = defaultdict(set)
    for plan, _ in planned:
        for weight in plan.weights:
            layouts[identity_of(weight.tensor)].add(weight.blocking)
    copies: dict[object, AnyTensor] = {}

    def settled(weight: PlanWeight) -> PlanWeight:
        key = identity_of(weight.tensor)
        if weight.blocking is None or len(layouts[key]) == 1:
            return weight
        blocks = Blocks(weight, padded_shape(weight.tensor.shape, weight.blocking))
        return PlanWeight(copies.setdefault((key, weight.blocking), blocks), None, weight.use)

    return [
        Planned(plan._replace(weights=tuple(map(settled, plan.weights))), packing)
        for plan, packing in planned
    ]


def _is_lent(tensor: AnyTensor) -> bool:
    return isinstance(tensor, Blocks) or is_large(tensor)


def _large_tensors(graph: Graph) -> dict[str, AnyTensor]:
    return {
        bound.name: tensor
        for bound in graph.initializers
        if not isinstance(tensor := bound.tensor, SparseTensor | None) and _is_lent(tensor)
    }


def _looked_up(graph: Graph) -> set[str]:
    """The weights from which only parts are taken, along any axis."""
    tables, others = set[str](), {value.name for nested in graph.walk() for value in nested.outputs}
    for nested in graph.walk():
        for node in nested.nodes:
            is_lookup = node.op_type == "Gather" and node.domain in ONNX_DOMAINS
            tables.update(filter(None, node.inputs[:is_lookup]))
            others.update(filter(None, node.inputs[is_lookup:]))
    return (tables - others) & _large_tensors(graph).keys()


def _nbytes(tensors: Iterable[AnyTensor]) -> int:
    return sum(info_of(tensor).nbytes for tensor in tensors)
