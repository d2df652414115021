"""The one module that imports ONNX Runtime. Every session starts here, confined to what it is given."""

import ctypes
import functools
import os
import sys
import weakref
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from fbmodel.errors import require
from fbmodel.storage import Bytes
from fbmodel.storage.system import after_fork

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions

# A provider's name, or that and its options.
Provider = str | tuple[str, dict[str, Any]]

CPU = "CPUExecutionProvider"
ENGINE_DOMAIN = "com.microsoft"
# An input that only a decoder's lowered graph has: for each row, the zeros in its mask that its state lacks.
PADDING = "fbmodel.padding"
# There, the first size of an input whose one row may serve a whole batch.
SOURCES = "fbmodel.sources"

_TELEMETRY_OFF = "ORT_DISABLE_TELEMETRY"
_FATAL_ONLY = 4
_sessions: "weakref.WeakSet[InferenceSession]" = weakref.WeakSet()


@functools.cache
def engine() -> ModuleType:
    keep_telemetry_off()
    return require("onnxruntime", "onnx")


def keep_telemetry_off() -> None:
    """Unless the user's environment says otherwise. The engine reads it once, when it is loaded."""
    if _TELEMETRY_OFF not in os.environ:
        os.environ[_TELEMETRY_OFF] = "1"
        if loaded := sys.modules.get("onnxruntime"):
            loaded.disable_telemetry_events()


def confined_options(*, rewrite: bool, threads: int | None) -> "SessionOptions":
    """The engine can open files only below a folder that has nothing below it.

    Giving it buffers is no such fence: that covers the main graph's initializers and nothing nested.
    """
    options, levels = engine().SessionOptions(), engine().GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if rewrite else levels.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads or 0
    # Whatever it would log as an error, it also raises.
    options.log_severity_level = _FATAL_ONLY
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    # It would take a model whose producer is named ORTM for one in its own format.
    options.add_session_config_entry("session.load_model_format", "ONNX")
    return options


def add_external_weights(options: "SessionOptions", buffers: Sequence[Bytes]) -> None:
    """Let the engine read external data in place, by position. The buffers must outlive the session.

    Its prepacking stays on, since its own 4-bit products are many times slower without that.
    """
    if buffers:
        locations, sizes = list(map(str, range(len(buffers)))), [buffer.size for buffer in buffers]
        options.add_external_initializers_from_files_in_memory(locations, buffers, sizes)
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")


def open_session(
    model: bytes, options: "SessionOptions", providers: Sequence[Provider]
) -> "InferenceSession":
    """Raises the engine's own errors, which share no base class."""
    session = engine().InferenceSession(
        model, options, list(providers), enable_fallback=0, read_config_from_model=0
    )
    _sessions.add(session)
    return session


def _abandon_sessions() -> None:
    """Ending a session waits for its threads, which a forked child lacks. So the child never ends them."""
    for session in list(_sessions):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session._sess))
    _sessions.clear()


after_fork(_abandon_sessions)
