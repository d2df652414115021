"""Round a matrix to the codes and scales that the engine's own quantized product takes."""

from collections.abc import Iterator

import numpy as np

from fbmodel.ir.tensors import StreamedTensor
from fbmodel.passes.pieces import Floats, Rows
from fbmodel.storage import Bytes

# This many numbers of a row share a scale.
GROUP = 32


def codes_and_scales(matrix: Rows, bits: int) -> tuple[StreamedTensor, StreamedTensor]:
    """uint8 [rows, groups, bytes of a group] around the middle of their range, and float32 [rows, groups]."""
    middle, shape = 1 << bits - 1, (matrix.shape[0], -(-matrix.columns // GROUP))

    def scaled() -> Iterator[tuple[Floats, Floats]]:
        for slab in matrix.slabs():
            groups = np.pad(slab, ((0, 0), (0, -matrix.columns % GROUP))).reshape(-1, GROUP)
            # There is one more code below the middle than above it, and the farthest number gets that one.
            farthest = groups[np.arange(len(groups)), np.abs(groups).argmax(axis=1)]
            yield groups, farthest / np.float32(-middle)

    def codes() -> Iterator[Bytes]:
        for groups, scales in scaled():
            steps = np.rint(groups / np.where(scales == 0, 1, scales)[:, None])
            whole = (steps.clip(-middle, middle - 1) + middle).astype(np.uint8)
            yield whole if bits == 8 else whole[:, ::2] | whole[:, 1::2] << 4

    return (
        StreamedTensor(np.uint8, (*shape, GROUP * bits // 8), codes),
        StreamedTensor(np.float32, shape, lambda: (scales for _, scales in scaled())),
    )
