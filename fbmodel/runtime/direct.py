"""Compile without a plan: the engine reads each weight where it lies, and packs some into its own memory."""

import logging

from fbmodel.interop.engine import lend
from fbmodel.ir.model import Model
from fbmodel.ir.stored import aligned_bytes
from fbmodel.options import DEFAULT_LIMITS, Limits
from fbmodel.runtime.executable import Executable
from fbmodel.runtime.lowering import lower
from fbmodel.runtime.request import CompileRequest
from fbmodel.runtime.session import create_session, session_options

_log = logging.getLogger("fbmodel")


def compile_direct(model: Model, request: CompileRequest, limits: Limits = DEFAULT_LIMITS) -> Executable:
    lowered = lower(model, request, limits)
    if is_pinned := lowered.has_pinned_nodes():
        _log.warning(
            "%s runs a module with optimize=False, so the engine rewrites none of it", request.method
        )
    graph, weights = lowered.serialized()
    options = session_options(request, rewrite=not is_pinned)
    lend(options, buffers := list(map(aligned_bytes, weights)))
    return Executable(create_session(graph, options, request), lowered.signature, buffers)
