"""Quantized blocks for a library that has none."""

import functools
from collections.abc import Mapping

from fbmodel.errors import warn
from fbmodel.ir.dtypes import DType
from fbmodel.ir.tensors import AnyTensor, LazyTensor, identity_of, info_of, to_array
from fbmodel.wording import size


def without_blocks(weights: Mapping[str, AnyTensor]) -> dict[str, AnyTensor]:
    """Each becomes float32 when it is read, since no narrower type holds its numbers exactly."""
    blocks = {identity_of(t): t for t in weights.values() if info_of(t).dtype.block_size > 1}
    wide = {
        key: LazyTensor(DType.FLOAT32, t.shape, functools.partial(to_array, t)) for key, t in blocks.items()
    }
    if wide:
        sizes = (size(sum(t.nbytes for t in each.values())) for each in (blocks, wide))
        warn("%s of quantized blocks become %s of float32", *sizes)
    return {name: wide.get(identity_of(tensor), tensor) for name, tensor in weights.items()}
