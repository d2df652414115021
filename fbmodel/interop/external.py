"""Which tensors an ONNX model may keep outside its message."""

from fbmodel.ir.dtypes import DType
from fbmodel.ir.tensors import AnyTensor, info_of

_SMALL_BYTES = 1024


def is_large(tensor: AnyTensor) -> bool:
    """Shape inference and the engine read the others from inside the message."""
    dtype, shape, nbytes = info_of(tensor)
    return nbytes >= _SMALL_BYTES and not (len(shape) <= 1 and dtype in (DType.INT32, DType.INT64))
