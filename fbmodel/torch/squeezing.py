"""`squeeze` with axes, which in PyTorch leaves those whose size is not 1. ONNX's Squeeze fails on them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fbmodel.torch.onnx_ops import INT64, op, scalar, vector


def translations() -> dict[Any, Callable[..., Any]]:
    return {torch.ops.aten.squeeze.dim: _squeeze_axis, torch.ops.aten.squeeze.dims: _squeeze_axes}


def _squeeze_axis(tensor: Any, dim: int) -> Any:
    return _squeeze_axes(tensor, [dim])


def _squeeze_axes(tensor: Any, dim: Sequence[int]) -> Any:
    rank = len(tensor.shape)
    chosen = {axis % rank: tensor.shape[axis] for axis in dim if rank}
    if all(isinstance(size, int) for size in chosen.values()):
        ones = [axis for axis, size in chosen.items() if size == 1]
        return op.Squeeze(tensor, ones) if ones else op.Identity(tensor)
    # Squeeze takes an empty list of axes to mean all, so it gets one more that is sure to go.
    longer, axes = op.Unsqueeze(tensor, [rank]), vector([*sorted(chosen), rank], INT64)
    is_one = op.Equal(op.Gather(op.Shape(longer), axes), scalar(1, INT64))
    return op.Squeeze(longer, op.Compress(axes, is_one, axis=0))
