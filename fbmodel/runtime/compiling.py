"""Compile a method: take a saved plan if one fits, or else lower the graph, and start the engine on that."""

import contextlib

from fbmodel.errors import ExecutionError
from fbmodel.formats.origin import Origin
from fbmodel.interop.engine import CPU, engine
from fbmodel.ir.model import Model, tree_was_modified
from fbmodel.ir.plan import Plan
from fbmodel.options import Limits
from fbmodel.runtime.executable import Executable
from fbmodel.runtime.platform import misfit
from fbmodel.runtime.request import CompileRequest
from fbmodel.runtime.starting import start
from fbmodel.storage.in_use import FilesInUse, using_files

# The cache and the lowering are imported on first use, so that a prepared file starts quickly.


def compile_model(
    model: Model, origin: Origin, request: CompileRequest, *, verify: bool = False, share: bool = False
) -> Executable:
    """With `verify`, all of the file is checked first, even if this machine has checked it before.

    With `share`, an unprepared file's convolutions are planned in the cache, so that no process copies them.
    """
    engine()  # Before a download, which may be long.
    origin.download()
    with origin.in_use(trusting=not origin.config.verify):
        # A model that was loaded with `verify` checks each tensor as it is read.
        if verify and not origin.config.verify:
            origin.verify()
        return _compiled(model, origin, request, verify, share)


def _compiled(model: Model, origin: Origin, request: CompileRequest, verify: bool, share: bool) -> Executable:
    request = _for(model, request)
    own = own_plan(model, origin, request)
    reason = own and misfit(own)
    if own and not reason:
        try:
            return start(own, request)
        except ExecutionError as error:
            reason = str(error)
    from fbmodel.runtime.caching import from_cache, warn_passed_over

    if executable := from_cache(model, origin, request, verify=verify, fill=share and not own):
        return executable
    executable = compile_in_memory(model, request, origin.config.limits)
    if reason:
        warn_passed_over(origin, reason)
    return executable


def compile_in_memory(model: Model, request: CompileRequest, limits: Limits) -> Executable:
    from fbmodel.runtime.lowering import blaming_old_opset, lowered_plan

    with FilesInUse():
        plan = lowered_plan(model, request, limits)
        with blaming_old_opset(model):
            return start(plan, _for(model, request))


def _for(model: Model, request: CompileRequest) -> CompileRequest:
    return request._replace(is_tuned="adapter" in model.metadata)


@using_files
def compile_ahead(model: Model, origin: Origin, request: CompileRequest) -> tuple[str | None, bool]:
    """The path of its plan in the cache, or None if the file has one that fits, and whether that is new.

    Raises `CacheError` or `OSError` if there is none to be had.
    """
    from fbmodel.runtime.caching import make_entry

    engine()
    origin.download()
    if (plan := own_plan(model, origin, request)) and not misfit(plan):
        origin.verify()
        with contextlib.suppress(ExecutionError):
            start(plan, request)
            return None, False
    return make_entry(model, origin, request)


def own_plan(model: Model, origin: Origin, request: CompileRequest) -> Plan | None:
    """A plan is of one method as it was saved, with all its outputs, on the CPU."""
    if request.outputs is not None or request.provider_names != [CPU] or origin.source.mode == "cow":
        return None
    return None if tree_was_modified(model) else next(iter(origin.contents.plans(request.method)), None)
