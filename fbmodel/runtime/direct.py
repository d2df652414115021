"""Compile without a plan: the engine reads each weight where it lies, and packs some into its own memory."""

from fbmodel.formats.fbm.bulk import collector_paused
from fbmodel.interop.engine import CPU, lend
from fbmodel.ir.model import Model
from fbmodel.ir.stored import aligned_bytes
from fbmodel.options import DEFAULT_LIMITS, Limits
from fbmodel.runtime.executable import Executable
from fbmodel.runtime.lowering import blaming_old_opset, lower
from fbmodel.runtime.request import CompileRequest
from fbmodel.runtime.session import create_session, session_options
from fbmodel.runtime.transposed import with_fused_transposes


def compile_direct(model: Model, request: CompileRequest, limits: Limits = DEFAULT_LIMITS) -> Executable:
    with collector_paused():
        lowered = lower(model, request, limits)
        is_pinned = lowered.has_pinned_nodes()
        if request.provider_names == [CPU] and not is_pinned:
            lowered = with_fused_transposes(lowered)
        graph, weights = lowered.serialized()
    if is_pinned:
        import logging  # Slow to import, so only on need.

        logging.getLogger("fbmodel").warning(
            "%s runs a module with optimize=False, so the engine rewrites none of it", request.method
        )
    options = session_options(request, rewrite=not is_pinned)
    lend(options, buffers := list(map(aligned_bytes, weights)))
    with blaming_old_opset(model):
        return Executable(create_session(graph, options, request), lowered.signature, buffers)
