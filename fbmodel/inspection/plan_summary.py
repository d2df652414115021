"""What a file is prepared for, and whether that fits this process."""

from collections.abc import Mapping
from typing import Any

from fbmodel.errors import MissingDependencyError
from fbmodel.formats.origin import Origin
from fbmodel.ir.plan import PLATFORM_KEYS, Plan, Use
from fbmodel.ir.tensors import AnyTensor, identity_of, info_of


def summarize_plans(origin: Origin, names: Mapping[object, str], *, try_fit: bool) -> list[dict[str, Any]]:
    """`names` has the name of each tensor that has one, by `identity_of`. `try_fit` loads the engine."""
    reports = [_report(plan, names, try_fit) for plan in origin.contents.plans(None)]
    # Any number of plans may use one weight with a very long name.
    spelled = sum(len(weight["name"] or "") for report in reports for weight in report["packed"])
    subject = f"{origin.source.name}: the size of the names of its plans' weights"
    origin.config.limits.check("max_index_bytes", spelled, subject)
    return reports


def _report(plan: Plan, names: Mapping[object, str], try_fit: bool) -> dict[str, Any]:
    packed = {
        identity_of(weight.tensor): weight.tensor for weight in plan.weights if weight.use is Use.PACKED
    }
    fits, reason = _fit(plan) if try_fit else (None, None)
    return {
        "method": plan.method,
        **dict(zip(PLATFORM_KEYS, plan.platform, strict=True)),
        "fits": fits,
        "reason": reason,
        "finished": plan.finished,
        "runs_in_place": plan.runs_in_place,
        "packed": [_weight(names.get(key), tensor) for key, tensor in packed.items()],
    }


def _fit(plan: Plan) -> tuple[bool | None, str | None]:
    # Imported on need, so that a file without plans is inspected without the runtime.
    from fbmodel.runtime.platform import misfit

    try:
        reason = misfit(plan)
    except MissingDependencyError:
        return None, "onnxruntime is not installed"
    return reason is None, reason


def _weight(name: str | None, tensor: AnyTensor) -> dict[str, Any]:
    dtype, shape, nbytes = info_of(tensor)
    return {"name": name, "dtype": str(dtype), "shape": shape, "bytes": nbytes}
