"""Whether a file's plan is the one that its graph gives."""

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from fbmodel.ir.dtypes import DType
from fbmodel.ir.plan import Plan, PlanWeight
from fbmodel.ir.stored import bytes_in_layout
from fbmodel.ir.tensors import copy_stored_bytes, identity_of, info_of
from fbmodel.storage import Bytes
from fbmodel.storage.mapping import are_equal

# Another processor may round a folded constant otherwise.
_RELATIVE_TOLERANCE = 1e-5
_ENDS = ("inputs", "optional", "ignored", "outputs", "state")


def difference(stored: Plan, derived: Plan) -> str | None:
    """The part in which they differ, if they do."""
    if any(getattr(stored, part) != getattr(derived, part) for part in _ENDS):
        return "inputs, outputs or state"
    graphs = copy_stored_bytes(stored.graph), copy_stored_bytes(derived.graph)
    if stored.finished != derived.finished or not _same_graphs(*graphs):
        return "nodes"
    if len(stored.weights) != len(derived.weights) or not all(
        map(_same_weights, stored.weights, derived.weights)
    ):
        return "weights"
    return None


def _same_graphs(stored: bytes, derived: bytes) -> bool:
    if stored == derived or len(stored) != len(derived):
        return stored == derived
    try:
        theirs, ours = map(onnx.ModelProto.FromString, (stored, derived))
    except DecodeError:
        return False
    for their, our in zip(theirs.graph.initializer, ours.graph.initializer, strict=False):
        numbers = (np.frombuffer(tensor.raw_data, np.uint8) for tensor in (their, our))
        if our.data_type == onnx.TensorProto.FLOAT and our.raw_data and _are_close(*numbers):
            their.raw_data = our.raw_data
    return bool(theirs.SerializeToString() == ours.SerializeToString())


def _same_weights(stored: PlanWeight, derived: PlanWeight) -> bool:
    if (info_of(stored.tensor), *stored[1:]) != (info_of(derived.tensor), *derived[1:]):
        return False
    if identity_of(stored.tensor) == identity_of(derived.tensor):
        return True
    theirs, ours = (bytes_in_layout(weight.tensor, weight.blocking) for weight in (stored, derived))
    return are_equal(theirs, ours) or (
        info_of(derived.tensor).dtype is DType.FLOAT32 and _are_close(theirs, ours)
    )


def _are_close(theirs: Bytes, ours: Bytes) -> bool:
    return theirs.size == ours.size and np.allclose(
        theirs.view("<f4"), ours.view("<f4"), _RELATIVE_TOLERANCE, atol=0, equal_nan=True
    )
