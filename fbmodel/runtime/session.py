"""Create the session that a request asks for. Never imports onnx."""

import os
from collections.abc import Collection
from typing import TYPE_CHECKING

from fbmodel.errors import ExecutionError
from fbmodel.interop.engine import CPU, confined_options, engine, open_session
from fbmodel.runtime.cores import default_threads
from fbmodel.runtime.kernels.library import add_operators
from fbmodel.runtime.request import CompileRequest
from fbmodel.runtime.working_memory import shrink_common_arena_after, use_common_arena, use_shared_arena

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions

# On the CPU, the fused sum and norm take five times as long as the two apart.
SLOWING_OPTIMIZERS = ("SkipLayerNormFusion",)


def session_options(
    request: CompileRequest, *, rewrite: bool, disabled: Collection[str] = ()
) -> "SessionOptions":
    """With `rewrite`, the engine may change the graph with all its optimizers but the `disabled` ones."""
    threads = request.threads or default_threads()
    options = confined_options(rewrite=rewrite, threads=threads)
    if request.provider_names == [CPU]:
        add_operators(options, threads or os.cpu_count() or 1)
        names = ";".join([*SLOWING_OPTIMIZERS, *disabled])
        options.add_session_config_entry("optimization.disable_specified_optimizers", names)
    # From the second run on, it would lay out a second room for activations, and one more for each new shape.
    options.enable_mem_pattern = request.provider_names != [CPU]
    if request.is_served:
        # After a run the engine's threads spin in wait for the next, and would starve other models.
        options.add_session_config_entry("session.force_spinning_stop", "1")
    if request.is_tuned:
        use_common_arena(options)
    elif request.is_served:
        use_shared_arena(options)
    return options


def create_session(model: bytes, options: "SessionOptions", request: CompileRequest) -> "InferenceSession":
    """For a provider that it lacks or cannot start, the engine would only warn, and run on the CPU."""
    available = engine().get_available_providers()
    for name in request.provider_names:
        if name not in available:
            raise ExecutionError(f"the provider {name!r} is not available; this engine has {available}")
    try:
        session = open_session(model, options, request.providers)
    except Exception as error:  # The engine's errors share no base class.
        raise ExecutionError(f"ONNX Runtime cannot compile {request.method}: {error}") from error
    started = session.get_providers()
    for name in request.provider_names:
        if name not in started:
            raise ExecutionError(
                f"the provider {name!r} could not start, most likely for want of its libraries or its "
                "device; install them, or leave it out of `providers`"
            )
    if request.is_tuned:
        shrink_common_arena_after(session)
    return session
