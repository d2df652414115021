"""Derive a file's plans again and compare them. `plan_check.py` runs this as a process of its own."""

import json
import pickle
import sys
from collections import defaultdict
from collections.abc import Collection

from fbmodel.errors import CorruptFileError, ExecutionError, FbmodelError, SerializationError, ValidationError
from fbmodel.formats.origin import Origin
from fbmodel.ir.model import Model
from fbmodel.ir.plan import Plan, Platform
from fbmodel.runtime.planning.comparing import difference
from fbmodel.runtime.planning.planner import plan_methods, with_model_tensors
from fbmodel.runtime.platform import platform_misfit
from fbmodel.runtime.request import CompileRequest
from fbmodel.serializer.opening import open_model
from fbmodel.storage.system import limit_memory
from fbmodel.wording import inert

_REMEDY = "`fbmodel convert --prepare` makes new plans from the graphs, and without --prepare it drops them"


def compare_plans(model: Model, origin: Origin, methods: Collection[str], scratch: str) -> None:
    """Raises unless the plans of these methods are those that their graphs give."""
    by_platform = defaultdict[Platform, list[Plan]](list)
    for plan in origin.contents.plans(None):
        if plan.method in methods:
            by_platform[plan.platform].append(plan)
    for platform, plans in by_platform.items():
        requests = [CompileRequest.of(method=plan.method) for plan in plans]
        try:
            if reason := platform_misfit(platform):
                raise ExecutionError(reason)
            derived = plan_methods(model, requests, origin.config.limits, scratch, platform)
        except ExecutionError as error:
            # The caller would run them, so they cannot pass as merely unchecked.
            raise ExecutionError(f"its plans cannot be checked, because {error}") from error
        except ValidationError as error:
            raise CorruptFileError(f"has a plan for a graph that gives none: {error}") from error
        for stored, own in zip(plans, map(with_model_tensors, derived), strict=True):
            if part := difference(stored, own):
                raise CorruptFileError(
                    f"the plan of {inert(stored.method, 200)} is not that of its graph, as their {part} "
                    f"differ; {_REMEDY}"
                )


def main() -> None:
    limit_memory(int(sys.argv[1]))
    path, config, content_hash, methods, scratch = pickle.load(sys.stdin.buffer)
    try:
        model, origin = open_model(path, None, config)
        if origin.content_hash() != content_hash:
            raise SerializationError("was replaced while it was being verified; try again")
        compare_plans(model, origin, methods, scratch)
    except FbmodelError as error:
        print(json.dumps({"kind": type(error).__name__, "message": str(error)}))
    else:
        print("null")


if __name__ == "__main__":
    main()
