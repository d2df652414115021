"""Compile without a cache: the engine reads each weight where it lies, and packs some into its own memory."""

from typing import TYPE_CHECKING

from fbmodel.interop.engine import lend
from fbmodel.ir.model import Model
from fbmodel.options import DEFAULT_LIMITS, Limits
from fbmodel.runtime.executable import Executable
from fbmodel.runtime.lowering import Lowered, lower
from fbmodel.runtime.request import CompileRequest
from fbmodel.runtime.session import create_session, session_options

if TYPE_CHECKING:
    from onnxruntime import SessionOptions


def compile_direct(model: Model, request: CompileRequest, limits: Limits = DEFAULT_LIMITS) -> Executable:
    lowered = lower(model, request, limits)
    session = create_session(lowered.proto.SerializeToString(), direct_options(lowered, request), request)
    return Executable(session, lowered.signature, lowered.buffers)


def direct_options(lowered: Lowered, request: CompileRequest) -> "SessionOptions":
    """Session options that lend the engine the weights. `lowered.buffers` must outlive the session."""
    options = session_options(request, rewrite=lowered.rewrite)
    lend(options, lowered.buffers)
    return options
