"""Write an .fbm file with plans."""

import dataclasses
import tempfile
from collections.abc import Sequence

from fbmodel.errors import SerializationError, require
from fbmodel.formats.fbm.writer import Draft
from fbmodel.ir.model import Model
from fbmodel.ir.plan import Plan
from fbmodel.options import GraphDumpConfig, GraphDumpFormat
from fbmodel.runtime.request import CompileRequest
from fbmodel.storage import OutputFile, Written

# The kernels load a cache line at a time.
_LEAST_ALIGNMENT = 64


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
    from fbmodel.runtime.planning.planner import plan_methods

    requests = [CompileRequest.of(method=method) for method in model.module.methods]
    with tempfile.TemporaryDirectory(prefix="fbmodel-") as scratch:
        plans = [planned.plan for planned in plan_methods(model, requests, config.limits, scratch)]
        return dump_with_plans(model, plans, target, config)


def dump_with_plans(
    model: Model, plans: Sequence[Plan], target: OutputFile, config: GraphDumpConfig
) -> Written:
    config = dataclasses.replace(config, alignment=max(config.alignment, _LEAST_ALIGNMENT))
    return Draft(model, config, plans).write(target)
