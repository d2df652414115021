"""Create ONNX Runtime sessions. Never imports onnx."""

from typing import Any

from fbmodel.errors import ExecutionError, require
from fbmodel.runtime.request import CompileRequest

_FATAL_ONLY = 4


def engine() -> Any:
    return require("onnxruntime", "onnx")


def session_options(request: CompileRequest, *, rewrite: bool) -> Any:
    """With `rewrite`, the engine may change the graph as it likes."""
    options, levels = engine().SessionOptions(), engine().GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if rewrite else levels.ORT_DISABLE_ALL
    options.intra_op_num_threads = request.threads or 0
    if request.shares_cores:
        # After a run the engine's threads spin in wait for the next, and would starve other models.
        options.add_session_config_entry("session.force_spinning_stop", "1")
    # Whatever it would log as an error, it also raises.
    options.log_severity_level = _FATAL_ONLY
    return options


def create_session(serialized_model: bytes, options: Any, request: CompileRequest) -> Any:
    available = engine().get_available_providers()
    for provider in request.providers:
        # The engine would only warn, and run on the CPU.
        if (name := provider if isinstance(provider, str) else provider[0]) not in available:
            raise ExecutionError(f"the provider {name!r} is not available; this engine has {available}")
    try:
        return engine().InferenceSession(
            serialized_model, options, list(request.providers), enable_fallback=0
        )
    except Exception as error:  # The engine's errors share no base class.
        raise ExecutionError(f"ONNX Runtime cannot compile {request.method}: {error}") from error
