"""From a model's methods to plans that are worth saving: lowered, and then optimized by the engine."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence

from fbmodel.errors import ExecutionError
from fbmodel.interop.external import is_large
from fbmodel.ir.editor import all_nodes, remove_dead_nodes, tensor_of
from fbmodel.ir.graph import Graph
from fbmodel.ir.interleaving import padded_shape
from fbmodel.ir.model import Model
from fbmodel.ir.plan import Plan, PlanWeight, Platform, Use
from fbmodel.ir.stored import InterleavedFloats, RawBytes
from fbmodel.ir.tensors import AnyTensor, identity_of, info_of
from fbmodel.options import Limits
from fbmodel.passes.flatten import hoist
from fbmodel.runtime.lowering import Lowered, blaming_old_opset, is_mapped, is_plan_weight, lower
from fbmodel.runtime.planning.exactness import has_inexact_folds
from fbmodel.runtime.planning.optimizing import optimized_by_engine
from fbmodel.runtime.planning.ordering import in_fixed_order
from fbmodel.runtime.planning.pinned import HiddenNodes
from fbmodel.runtime.planning.weight_matching import WeightMatcher
from fbmodel.runtime.platform import has_convolutions, this_platform
from fbmodel.runtime.request import CompileRequest
from fbmodel.runtime.starting import start
from fbmodel.runtime.weight_uses import uses_of

# These would fold other weights into a convolution's, which could then not be stored once.
_WEIGHT_FOLDING = ("ConvBNFusion", "ConvMulFusion", "ConvAddFusion")
# A file may hold this much that the engine computed from its weights, and this share of them more.
_FREE_DERIVED_BYTES, _FREE_DERIVED_SHARE = 1 << 18, 0.02


class PlanningError(ExecutionError):
    """The method runs, and yet no plan could be made of it."""


def plan_methods(
    model: Model,
    requests: Sequence[CompileRequest],
    limits: Limits,
    scratch: str,
    platform: Platform | None = None,
) -> list[Plan]:
    """The plans' tensors may lie in the folder `scratch`. A `platform` has to fit this process."""
    methods = [(lower(model, request, limits), request) for request in requests]
    graphs = [method.graph for method, _ in methods] + [f.graph for f in methods[0][0].functions]
    platform = platform or this_platform(interleaved=has_convolutions(graphs))
    try:
        return _with_one_layout_each([_planned(*pair, platform, scratch) for pair in methods])
    except ExecutionError as error:
        with blaming_old_opset(model):
            for method, request in methods:
                start(method.as_plan(request.method), request)  # Raises if the fault is the model's.
        raise PlanningError(f"the engine could not save its work ({error})") from error


def _planned(method: Lowered, request: CompileRequest, platform: Platform, scratch: str) -> Plan:
    """A finished plan, unless a file cannot have one. The engine then does its work at each start."""
    own = {identity_of(tensor): tensor for tensor in _plan_weights(method.graph).values()}
    finished = _finished(method, request, own, platform.lanes, scratch)
    derived = (
        tensor
        for tensor in _plan_weights(finished.graph).values()
        if not isinstance(tensor, InterleavedFloats) and identity_of(tensor) not in own
    )
    is_small = _nbytes(derived) <= _FREE_DERIVED_BYTES + _FREE_DERIVED_SHARE * _nbytes(own.values())
    if is_small and not has_inexact_folds(method.graph, finished.graph):
        plan = finished.as_plan(request.method, platform, finished=True)
        with contextlib.suppress(ExecutionError):  # It cannot always load what it has saved.
            start(plan, request._replace(threads=1))
            return plan
    return method._replace(signature=finished.signature).as_plan(request.method, platform)


def _finished(
    method: Lowered, request: CompileRequest, own: dict[object, AnyTensor], lanes: int, scratch: str
) -> Lowered:
    hidden, uses = HiddenNodes(method.graph), uses_of(method.graph, method.functions, finished=True)

    def is_withheld(name: str, tensor: AnyTensor) -> bool:
        is_untouched = name in hidden.read or uses.get(id(tensor)) is Use.LOOKED_UP
        return isinstance(tensor, RawBytes) or (is_untouched and is_large(tensor))

    try:
        saved = optimized_by_engine(
            method._replace(graph=hidden.graph),
            request,
            scratch,
            is_withheld,
            disabled=_WEIGHT_FOLDING if lanes else (*_WEIGHT_FOLDING, "NchwcTransformer"),
        )
    except ExecutionError:
        if not method.has_pinned_nodes():
            raise
        # An old opset's If cannot hide every type. Nothing is rewritten then.
        start(method.as_plan(request.method), request._replace(threads=1))
        return method
    graph = hoist(remove_dead_nodes(hidden.restored(saved.graph)), is_mapped)
    matcher = WeightMatcher((tensor for tensor in own.values() if not isinstance(tensor, RawBytes)), lanes)
    found = {
        name: original
        for name, tensor in sorted(_plan_weights(graph).items())
        if identity_of(tensor) not in own and (original := matcher.find(tensor)) is not None
    }
    initializers = [
        bound._replace(tensor=found.get(bound.name, bound.tensor)) for bound in graph.initializers
    ]
    # The engine saves them in no fixed order. It starts sooner without the types of inner values.
    graph = graph.replace(initializers=sorted(initializers, key=lambda bound: bound.name), value_info=())
    if lanes:
        graph = in_fixed_order(graph, {node.name for node in all_nodes(method.graph)})
    domains = {node.domain for node in all_nodes(graph)} | method.opsets.keys()
    opsets = {domain: version for domain, version in sorted(saved.opsets.items()) if domain in domains}
    return saved._replace(graph=graph, opsets=opsets)


def _with_one_layout_each(plans: list[Plan]) -> list[Plan]:
    """Weights that are needed in two layouts stay plain, and each interleaved form becomes a tensor too."""
    layouts = defaultdict(set)
    for plan in plans:
        for weight in plan.weights:
            layouts[identity_of(weight.tensor)].add(weight.interleaving)
    copies: dict[object, AnyTensor] = {}

    def settled(weight: PlanWeight) -> PlanWeight:
        key = identity_of(weight.tensor)
        if weight.interleaving is None or len(layouts[key]) == 1:
            return weight
        shape = padded_shape(weight.tensor.shape, weight.interleaving)
        copy = InterleavedFloats(weight.tensor, weight.interleaving, shape)
        return PlanWeight(copies.setdefault((key, weight.interleaving), copy), None, weight.use)

    return [plan._replace(weights=tuple(map(settled, plan.weights))) for plan in plans]


def with_model_tensors(plan: Plan) -> Plan:
    """For a file, which has each matrix under its own dtype and shape already."""
    weights = (
        w._replace(tensor=w.tensor.tensor) if isinstance(w.tensor, RawBytes) else w for w in plan.weights
    )
    return plan._replace(weights=tuple(weights))


def _plan_weights(graph: Graph) -> dict[str, AnyTensor]:
    return {b.name: t for b in graph.initializers if (t := tensor_of(b)) is not None and is_plan_weight(t)}


def _nbytes(tensors: Iterable[AnyTensor]) -> int:
    return sum(info_of(tensor).nbytes for tensor in tensors)
