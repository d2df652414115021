"""Whether a file's plan is the one that its graph gives, byte for byte."""

from fbmodel.ir.plan import Plan, PlanWeight
from fbmodel.ir.stored import bytes_in_layout
from fbmodel.ir.tensors import copy_stored_bytes, identity_of, info_of
from fbmodel.storage.mapping import are_equal

_ENDS = ("inputs", "optional", "ignored", "outputs", "state")


def difference(stored: Plan, derived: Plan) -> str | None:
    """The part in which they differ, if they do."""
    if any(getattr(stored, part) != getattr(derived, part) for part in _ENDS):
        return "inputs, outputs or state"
    if stored.finished != derived.finished or copy_stored_bytes(stored.graph) != copy_stored_bytes(
        derived.graph
    ):
        return "nodes"
    are_as_many = len(stored.weights) == len(derived.weights)
    return None if are_as_many and all(map(_are_same, stored.weights, derived.weights)) else "weights"


def _are_same(stored: PlanWeight, derived: PlanWeight) -> bool:
    if (info_of(stored.tensor), *stored[1:]) != (info_of(derived.tensor), *derived[1:]):
        return False
    if identity_of(stored.tensor) == identity_of(derived.tensor):
        return True
    return are_equal(*(bytes_in_layout(weight.tensor, weight.blocking) for weight in (stored, derived)))
