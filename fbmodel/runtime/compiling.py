"""Choose what to compile from: the file's own plan, a cache entry, or else the graph."""

import contextlib
import functools
from typing import Literal

from fbmodel.errors import ExecutionError
from fbmodel.formats.origin import Origin
from fbmodel.interop.engine import CPU, engine
from fbmodel.ir.graph import onnx_opset
from fbmodel.ir.model import Model, tree_was_modified
from fbmodel.ir.plan import Plan
from fbmodel.options import Limits
from fbmodel.runtime.executable import Executable
from fbmodel.runtime.in_place import compile_plan, misfit, read_ahead
from fbmodel.runtime.request import CompileRequest

# The other routes are imported on need: a worker that runs a prepared file should start quickly.

# When a compile makes the cache entry that it lacks.
_Filling = Literal["never", "if misfit", "always"]


def compile_model(model: Model, origin: Origin, request: CompileRequest) -> Executable:
    """Fills the cache only for a file that was prepared, and whose plan cannot run here."""
    return _compiled(model, origin, request, "if misfit", origin.config.verify)[0]


def compile_for_serving(
    model: Model, origin: Origin, request: CompileRequest, *, prepare: bool
) -> tuple[Executable, bool]:
    """An executable whose weights match their checksums, and whether it shares them all."""
    return _compiled(model, origin, request, "always" if prepare else "never", True)


def compile_in_memory(model: Model, request: CompileRequest, limits: Limits) -> Executable:
    from fbmodel.runtime.direct import compile_direct

    return compile_direct(model, request, limits)


def compile_ahead(model: Model, origin: Origin, request: CompileRequest) -> tuple[str | None, bool]:
    """The entry's path, or None if the file needs none, and whether it is new.

    Raises `CacheError` or `OSError` if there is none to be had.
    """
    from fbmodel.runtime.caching import make_entry

    plan = _own_plan(model, origin, request)
    if plan is not None and plan.runs_in_place and not misfit(plan):
        origin.download()
        origin.verify()
        with contextlib.suppress(ExecutionError):
            compile_plan(plan, request)
            return None, False
    return make_entry(model, origin, request)


def _compiled(
    model: Model, origin: Origin, request: CompileRequest, filling: _Filling, verify: bool
) -> tuple[Executable, bool]:
    if (planned := _from_file_or_cache(model, origin, request, filling, verify)) is None:
        _fetch_and_check(origin, verify)
        return compile_in_memory(model, request, origin.config.limits), False
    planned[0]._for_empty_axes = functools.partial(_without_blocks, model, origin, request)
    return planned


def _without_blocks(model: Model, origin: Origin, request: CompileRequest) -> Executable | None:
    """Before opset 14 no view can give a blocked product two empty axes. It is too rare a case to keep."""
    if tree_was_modified(model) or onnx_opset(model.opset_imports) >= 14:
        return None
    return compile_in_memory(model, request, origin.config.limits)


def _from_file_or_cache(
    model: Model, origin: Origin, request: CompileRequest, filling: _Filling, verify: bool
) -> tuple[Executable, bool] | None:
    plan = _own_plan(model, origin, request)
    if plan:
        read_ahead(plan)
    reason = plan and misfit(plan)
    if plan and not reason and plan.runs_in_place:
        try:
            return _from_plan(plan, origin, request, verify), True
        except ExecutionError as error:
            reason = str(error)
    from fbmodel.runtime.caching import from_cache, warn_passed_over

    if reason:
        warn_passed_over(origin, reason)
    fill = filling == "always" or (filling == "if misfit" and bool(reason))
    if executable := from_cache(model, origin, request, fill=fill, verify=verify):
        return executable, True
    if plan and not reason:
        try:
            return _from_plan(plan, origin, request, verify), False
        except ExecutionError as error:
            warn_passed_over(origin, str(error))
    return None


def _own_plan(model: Model, origin: Origin, request: CompileRequest) -> Plan | None:
    """A plan is of one method as it was saved, with all its outputs, on the CPU."""
    if request.outputs is not None or request.provider_names != [CPU] or origin.source.mode == "cow":
        return None
    return None if tree_was_modified(model) else next(iter(origin.contents.plans(request.method)), None)


def _from_plan(plan: Plan, origin: Origin, request: CompileRequest, verify: bool) -> Executable:
    _fetch_and_check(origin, verify)
    return compile_plan(plan, request)


def _fetch_and_check(origin: Origin, verify: bool) -> None:
    engine()  # Before a download, which may be long.
    origin.download()
    # A model that was loaded with `verify` checks each tensor as it is read.
    if verify and not origin.config.verify:
        origin.verify()
