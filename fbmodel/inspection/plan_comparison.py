"""The differences between the plans of two files."""

import operator
from collections.abc import Iterator

import xxhash

from fbmodel.inspection.changes import Change, changes_between
from fbmodel.inspection.fingerprints import value_fingerprint
from fbmodel.ir.model import tree_was_modified
from fbmodel.ir.plan import Plan
from fbmodel.ir.tensors import AnyTensor, identity_of, info_of
from fbmodel.serializer.result import LoadResult
from fbmodel.wording import counted, inert, size

# A method's name is repeated in each of its changes.
_METHOD_CHARACTERS = 200


def plan_changes(first: object, second: object) -> Iterator[Change]:
    """Only a `LoadResult` has plans, and only while its tree is that of its file."""
    ours, theirs = _Plans(first), _Plans(second)
    for method in ours.plans | theirs.plans:
        if method in ours.plans and method in theirs.plans:
            parts = ours.parts(method), theirs.parts(method)
            for change in changes_between(*parts, key=tuple, show=operator.itemgetter(0)):
                yield change._replace(name=f"{inert(method, _METHOD_CHARACTERS)}: {change.name}")
        else:
            found = ours.plans.get(method), theirs.plans.get(method)
            yield Change(method, *(None if plan is None else str(plan.platform) for plan in found))


class _Plans:
    def __init__(self, side: object) -> None:
        self.plans: dict[str, Plan] = {}
        self._digests: dict[object, bytes] = {}
        if not isinstance(side, LoadResult) or tree_was_modified(side.model):
            return
        self.plans = {plan.method: plan for plan in side.origin.contents.plans(None)}
        # A named tensor's values are compared elsewhere, within the tolerance.
        for name, tensor in sorted(side.tensors.entries(), key=operator.itemgetter(0)) if self.plans else ():
            self._digests.setdefault(identity_of(tensor), xxhash.xxh3_128_digest(f"self.{name}".encode()))

    def parts(self, method: str) -> dict[str, tuple[str, object]]:
        """Each as it is shown, with whatever else tells it from another."""
        plan = self.plans[method]
        weights = [(self._digest(weight.tensor), weight.interleaving, weight.use) for weight in plan.weights]
        parts: dict[str, tuple[str, object]] = {
            "platform": (str(plan.platform), plan.platform),
            "graph": (size(info_of(plan.graph).nbytes), value_fingerprint(plan.graph)),
            "optimized": ("when prepared" if plan.finished else "at each start", None),
            "weights": (counted(len(weights), "tensor"), weights),
            "state": (counted(len(plan.state), "tensor"), plan.state),
        }
        roles = "input", "optional input", "ignored input", "output"
        return parts | {
            f"{role} {place}": (f"{value.name} {value.type or '?'}", None)
            for role, values in zip(
                roles, (plan.inputs, plan.optional, plan.ignored, plan.outputs), strict=True
            )
            for place, value in enumerate(values)
        }

    def _digest(self, tensor: AnyTensor) -> bytes:
        """One without a name is known by its values, which are read once however often it is used."""
        if (key := identity_of(tensor)) not in self._digests:
            self._digests[key] = xxhash.xxh3_128_digest(value_fingerprint(tensor).encode())
        return self._digests[key]
