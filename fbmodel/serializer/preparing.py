"""Make the plans of a prepared file."""

import contextlib
from collections.abc import Iterator

from fbmodel.errors import ExecutionError, SerializationError, ValidationError, require, warn
from fbmodel.ir.model import Model
from fbmodel.ir.plan import Plan
from fbmodel.options import GraphDumpFormat, Limits
from fbmodel.runtime.compiling import compile_in_memory
from fbmodel.runtime.platform import misfit
from fbmodel.runtime.request import CompileRequest
from fbmodel.storage import OutputFile
from fbmodel.storage.scratch import scratch_folder


@contextlib.contextmanager
def new_plans(
    model: Model, target: OutputFile, format: GraphDumpFormat, limits: Limits
) -> Iterator[list[Plan]]:
    """One for each of the root's methods. Their tensors can be read inside the `with` statement."""
    if format is not GraphDumpFormat.FLATBUFFERS:
        raise SerializationError(
            f"{target.name}: only an .fbm file can be prepared, and this would be {format.value}"
        )
    if model.module is None or not model.module.methods:
        raise SerializationError(
            f"{target.name}: the model has no graph to prepare; save it without `prepare`"
        )
    require("onnx", "onnx")
    with scratch_folder() as scratch:
        plans = []
        for plan in _plans(model, list(model.module.methods), limits, scratch):
            if reason := misfit(plan):
                warn("%s is not prepared, because %s", plan.method, reason)
            else:
                plans.append(plan)
        yield plans


def _plans(model: Model, methods: list[str], limits: Limits, scratch: str) -> list[Plan]:
    """A method that only others can call, for want of types perhaps, does not stand in their way."""
    from fbmodel.runtime.planning.planner import plan_methods, with_model_tensors  # It imports onnx.

    requests = [CompileRequest.of(method=method) for method in methods]
    try:
        return list(map(with_model_tensors, plan_methods(model, requests, limits, scratch)))
    except (ExecutionError, ValidationError):
        faults = {r.method: fault for r in requests if (fault := _fault_of(model, r, limits))}
        if not faults or "forward" in faults or len(faults) == len(methods):
            raise
    for method, fault in faults.items():
        warn("%s is not prepared, because %s", method, fault)
    return _plans(model, [method for method in methods if method not in faults], limits, scratch)


def _fault_of(model: Model, request: CompileRequest, limits: Limits) -> str | None:
    try:
        compile_in_memory(model, request, limits)
    except (ExecutionError, ValidationError) as error:
        return str(error)
    return None
