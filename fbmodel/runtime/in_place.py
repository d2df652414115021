"""Compile from a plan: the engine runs the file's own bytes. Never imports onnx."""

import numpy as np

from fbmodel.interop.engine import lend
from fbmodel.ir.plan import Plan
from fbmodel.ir.stored import BlockedTensor, aligned_bytes
from fbmodel.ir.tensors import copy_stored_bytes
from fbmodel.runtime.executable import Executable
from fbmodel.runtime.platform import this_platform
from fbmodel.runtime.request import CompileRequest
from fbmodel.runtime.session import create_session, session_options
from fbmodel.runtime.signature import Signature
from fbmodel.storage.mapping import populate_in_background

# Two operators can open a file, and with the last the engine marks a bare address.
_REACHING_OUTSIDE = ((b"EPContext",), (b"StringNormalizer", b"locale"), (b"_ORT_MEM_ADDR_",))


def read_ahead(plan: Plan) -> None:
    """The first run needs every blocked weight. The disk can work on them while the engine starts."""
    extents = [weight.tensor.extent for weight in plan.weights if isinstance(weight.tensor, BlockedTensor)]
    populate_in_background([e.read(verify=False) for e in extents if isinstance(e.source.buffer, np.memmap)])


def misfit(plan: Plan) -> str | None:
    """Why a file's plan cannot run in this process, if it cannot."""
    if plan.platform != (here := this_platform()):
        return f"it is for {plan.platform}, and this is {here}"
    graph = copy_stored_bytes(plan.graph)
    # Protobuf has no way to split or escape a name, so one that is not in the bytes is not in the graph.
    for words in _REACHING_OUTSIDE:
        if all(word in graph for word in words):
            return f"it names {words[0].decode()}, through which the engine could reach outside the file"
    return None


def compile_plan(plan: Plan, request: CompileRequest) -> Executable:
    buffers = [aligned_bytes(weight.tensor, weight.blocking) for weight in plan.weights]
    options = session_options(request, rewrite=not plan.finished)
    lend(options, buffers)
    return Executable(
        create_session(copy_stored_bytes(plan.graph), options, request), signature_of(plan), buffers
    )


def signature_of(plan: Plan) -> Signature:
    ignored = frozenset(value.name for value in plan.ignored)
    return Signature(plan.inputs, plan.outputs, plan.optional, ignored, plan.state)
