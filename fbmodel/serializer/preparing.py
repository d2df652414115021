"""Write an .fbm file with plans."""

import dataclasses
import logging
import tempfile
from collections.abc import Sequence

from fbmodel.errors import ExecutionError, SerializationError, ValidationError, require
from fbmodel.formats.fbm.writer import Draft
from fbmodel.ir.model import Model
from fbmodel.ir.plan import Plan
from fbmodel.options import GraphDumpConfig, GraphDumpFormat, Limits
from fbmodel.runtime.compiling import compile_in_memory
from fbmodel.runtime.in_place import misfit
from fbmodel.runtime.request import CompileRequest
from fbmodel.storage import OutputFile, Written

# The kernels load a cache line at a time.
_LEAST_ALIGNMENT = 64
_log = logging.getLogger("fbmodel")


def dump_prepared(
    model: Model, target: OutputFile, format: GraphDumpFormat, config: GraphDumpConfig
) -> Written:
    """With a new plan for each of the root's methods."""
    if format is not GraphDumpFormat.FLATBUFFERS:
        raise SerializationError(
            f"{target.name}: only an .fbm file can be prepared, and this would be {format.value}"
        )
    if model.module is None or not model.module.methods:
        raise SerializationError(
            f"{target.name}: the model has no graph to prepare; save it without `prepare`"
        )
    require("onnx", "onnx")
    with tempfile.TemporaryDirectory(prefix="fbmodel-") as scratch:
        plans = []
        for plan in _plans(model, list(model.module.methods), config.limits, scratch):
            if reason := misfit(plan):
                _log.warning("%s is not prepared, because %s", plan.method, reason)
            else:
                plans.append(plan)
        return dump_with_plans(model, plans, target, config)


def _plans(model: Model, methods: list[str], limits: Limits, scratch: str) -> list[Plan]:
    """A method that only others can call, for want of types perhaps, does not stand in their way."""
    from fbmodel.runtime.planning.planner import plan_methods

    requests = [CompileRequest.of(method=method) for method in methods]
    try:
        return [planned.plan for planned in plan_methods(model, requests, limits, scratch)]
    except (ExecutionError, ValidationError):
        faults = {r.method: fault for r in requests if (fault := _fault_of(model, r, limits))}
        if not faults or "forward" in faults or len(faults) == len(methods):
            raise
    for method, fault in faults.items():
        _log.warning("%s is not prepared, because %s", method, fault)
    return _plans(model, [method for method in methods if method not in faults], limits, scratch)


def _fault_of(model: Model, request: CompileRequest, limits: Limits) -> str | None:
    try:
        compile_in_memory(model, request, limits)
    except (ExecutionError, ValidationError) as error:
        return str(error)
    return None


def dump_with_plans(
    model: Model, plans: Sequence[Plan], target: OutputFile, config: GraphDumpConfig
) -> Written:
    config = dataclasses.replace(config, alignment=max(config.alignment, _LEAST_ALIGNMENT))
    return Draft(model, config, plans).write(target)
