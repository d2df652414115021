"""Start the engine on a plan, and give it the weights where they lie. Never imports onnx."""

from fbmodel.errors import ExecutionError
from fbmodel.interop.engine import add_external_weights
from fbmodel.ir.plan import Plan, PlanWeight, Use
from fbmodel.ir.stored import InterleavedTensor, RawBytes
from fbmodel.ir.tensors import copy_stored_bytes
from fbmodel.runtime.aligning import weight_buffers
from fbmodel.runtime.executable import Executable
from fbmodel.runtime.prefaulting import prefault_in_background
from fbmodel.runtime.request import CompileRequest
from fbmodel.runtime.session import create_session, session_options
from fbmodel.runtime.signature import Signature
from fbmodel.storage.checking import Check


def start(plan: Plan, request: CompileRequest) -> Executable:
    buffers = weight_buffers(plan)

    def read_ahead(use: Use) -> None:
        pairs = zip(buffers, plan.weights, strict=True)
        prefault_in_background([data for data, weight in pairs if weight.use is use])

    # The first run needs all of these. The disk and the page tables can work on them while the engine starts.
    read_ahead(Use.STREAMED)
    if (check := Check(buffers)).is_under_way:
        # Its threads wait for Python's lock while the engine starts, and this one does not.
        read_ahead(Use.LOOKED_UP)
    options = session_options(request, rewrite=not plan.finished)
    add_external_weights(options, buffers)
    ignored = frozenset(value.name for value in plan.ignored)
    signature = Signature(plan.inputs, plan.outputs, plan.optional, ignored, plan.state)
    try:
        session = create_session(copy_stored_bytes(plan.graph), options, request)
    except ExecutionError:
        check.finish()  # Damage may be the cause.
        raise
    in_place = plan.runs_in_place and not any(map(_is_rearranged, plan.weights))
    return Executable(session, signature, buffers, check, runs_in_place=in_place)


def _is_rearranged(weight: PlanWeight) -> bool:
    """Whether it is stored in another layout than the one that the plan reads, and so was copied."""
    tensor = weight.tensor.tensor if isinstance(weight.tensor, RawBytes) else weight.tensor
    return isinstance(tensor, InterleavedTensor) and tensor.extent.layout.interleaving != weight.interleaving
