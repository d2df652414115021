"""The bytes that the engine is given for a plan's weights. Only what it reads as numbers needs alignment."""

import contextlib

import numpy as np

from fbmodel.errors import ValidationError
from fbmodel.interop.onnx_fields import GRAPH, MODEL, TENSOR
from fbmodel.interop.protobuf import SIZED, VARINT, fields
from fbmodel.ir.dtypes import DType
from fbmodel.ir.plan import Plan
from fbmodel.ir.stored import RawBytes, StoredTensor, aligned_bytes
from fbmodel.ir.tensors import AnyTensor, copy_stored_bytes, identity_of
from fbmodel.storage import Bytes

_KEY, _VALUE = 1, 2
_DTYPE = TENSOR.numbers["data_type"], VARINT


def weight_buffers(plan: Plan) -> list[Bytes]:
    """A saved plan has each weight under its own dtype, and a base of another format may misalign it."""
    buffers: list[Bytes] = []
    raw: set[bytes] | None = None
    copies: dict[object, Bytes] = {}
    for position, (tensor, interleaving, _) in enumerate(plan.weights):
        if interleaving or not _is_misaligned(tensor):
            buffers.append(aligned_bytes(tensor, interleaving))
            continue
        raw = _read_as_bytes(copy_stored_bytes(plan.graph)) if raw is None else raw
        if b"%d" % position in raw:
            buffers.append(aligned_bytes(RawBytes(tensor)))
            continue
        # Once, however often a stranger's plan lists it.
        if (identity := identity_of(tensor)) not in copies:
            copies[identity] = aligned_bytes(tensor)
        buffers.append(copies[identity])
    return buffers


def _is_misaligned(tensor: AnyTensor) -> bool:
    if isinstance(tensor, StoredTensor):
        return bool(tensor.extent.offset % tensor.dtype._word_bytes)
    return isinstance(tensor, np.ndarray) and not tensor.flags.aligned


def _read_as_bytes(model: bytes) -> set[bytes]:
    """The locations of the initializers that are UINT8, as our operators' weights are."""

    def inside(start: int, end: int, number: int) -> list[tuple[int, int]]:
        return [field[3:] for field in fields(model, start, end) if field[:2] == (number, SIZED)]

    raw, others = set[bytes](), set[bytes]()
    with contextlib.suppress(ValidationError):  # The engine will say what is wrong with it.
        for graph in inside(0, len(model), MODEL.numbers["graph"]):
            for tensor in inside(*graph, GRAPH.numbers["initializer"]):
                dtypes = [field[2] for field in fields(model, *tensor) if field[:2] == _DTYPE]
                for entry in inside(*tensor, TENSOR.numbers["external_data"]):
                    keys, values = ([model[a:b] for a, b in inside(*entry, n)] for n in (_KEY, _VALUE))
                    if b"location" in keys:
                        (raw if dtypes == [DType.UINT8.value] else others).update(values)
    return raw - others
