"""Derive a file's plans again, so that none can compute something other than its graph."""

import tempfile
from collections import defaultdict
from collections.abc import Sequence

from fbmodel.errors import CorruptFileError, ExecutionError, MissingDependencyError, ValidationError, require
from fbmodel.formats.origin import Origin
from fbmodel.ir.model import Model
from fbmodel.ir.plan import Plan, Platform
from fbmodel.runtime.platform import misfit
from fbmodel.runtime.request import CompileRequest
from fbmodel.wording import inert

REMEDY = "`fbmodel convert --prepare` makes new plans from the graphs, and without --prepare it drops them"


def check_plans(model: Model, origin: Origin, plans: Sequence[Plan]) -> dict[str, str]:
    """Raises if one differs. Returns, by method, why a plan could not be derived here."""
    unchecked, by_platform = {}, defaultdict[Platform, list[Plan]](list)
    try:
        for plan in plans:
            if reason := misfit(plan):
                unchecked[plan.method] = reason
            else:
                by_platform[plan.platform].append(plan)
        if by_platform:
            require("onnx", "onnx")
    except MissingDependencyError:
        return dict.fromkeys((plan.method for plan in plans), "the extra [onnx] is not installed")
    for platform, group in by_platform.items():
        _compare(model, origin, platform, group)
    return unchecked


def _compare(model: Model, origin: Origin, platform: Platform, plans: list[Plan]) -> None:
    from fbmodel.runtime.planning.comparing import difference
    from fbmodel.runtime.planning.planner import PlanningError, plan_methods, with_model_tensors

    name, requests = origin.source.name, [CompileRequest.of(method=plan.method) for plan in plans]
    with tempfile.TemporaryDirectory(prefix="fbmodel-") as scratch:
        try:
            derived = plan_methods(model, requests, origin.config.limits, scratch, platform)
        except PlanningError as error:
            # This process would run them, so they cannot pass as merely unchecked.
            raise ExecutionError(f"{name}: its plans cannot be checked, because {error}") from error
        except (ExecutionError, ValidationError) as error:
            raise CorruptFileError(f"{name}: has a plan for a graph that gives none: {error}") from error
        for stored, own in zip(plans, map(with_model_tensors, derived), strict=True):
            if part := difference(stored, own):
                raise CorruptFileError(
                    f"{name}: the plan of {inert(stored.method, 200)} is not that of its graph, as their "
                    f"{part} differ; {REMEDY}"
                )
