"""Whether a file's plan is the one that its graph gives."""

import onnx
from google.protobuf.message import DecodeError

from fbmodel.ir.plan import Plan, PlanWeight
from fbmodel.ir.stored import bytes_in_layout
from fbmodel.ir.tensors import copy_stored_bytes, identity_of, info_of
from fbmodel.storage.mapping import are_equal

_ENDS = ("inputs", "optional", "ignored", "outputs", "state")


def difference(stored: Plan, derived: Plan) -> str | None:
    """The part in which they differ, if they do."""
    if any(getattr(stored, part) != getattr(derived, part) for part in _ENDS):
        return "inputs, outputs or state"
    if stored.finished != derived.finished or _normalized(stored) != _normalized(derived):
        return "nodes"
    are_as_many = len(stored.weights) == len(derived.weights)
    return None if are_as_many and all(map(_are_same, stored.weights, derived.weights)) else "weights"


def _normalized(plan: Plan) -> bytes | None:
    """The engine writes attributes in the order of a hash table, which differs between its builds."""
    try:
        model = onnx.ModelProto.FromString(copy_stored_bytes(plan.graph))
    except DecodeError:
        return None
    nodes = [node for holder in (model.graph, *model.functions) for node in holder.node]
    while nodes:
        (attributes := nodes.pop().attribute).sort(key=lambda attribute: attribute.name)
        nodes += [node for a in attributes for graph in (a.g, *a.graphs) for node in graph.node]
    serialized: bytes = model.SerializeToString(deterministic=True)
    return serialized


def _are_same(stored: PlanWeight, derived: PlanWeight) -> bool:
    if (info_of(stored.tensor), *stored[1:]) != (info_of(derived.tensor), *derived[1:]):
        return False
    if identity_of(stored.tensor) == identity_of(derived.tensor):
        return True
    return are_equal(*(bytes_in_layout(weight.tensor, weight.interleaving) for weight in (stored, derived)))
