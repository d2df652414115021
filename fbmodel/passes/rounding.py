"""The codes and scales that the engine's own quantized product takes, from floats or from GGUF's blocks."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fbmodel.ir import k_blocks, scaled_blocks
from fbmodel.ir.scaled_blocks import GROUP, Codes
from fbmodel.ir.tensors import AnyTensor, StreamedTensor, info_of, stored_bytes
from fbmodel.passes.chunks import Floats, Rows
from fbmodel.storage import Bytes

# The types whose blocks can become such codes.
BLOCK_BITS = scaled_blocks.BITS | k_blocks.BITS
_NUMBERS_AT_ONCE = 1 << 19


class Quantized(NamedTuple):
    """`codes` is uint8 [rows, groups, bytes], with zero mid-range, and `scales` is [rows, groups].

    `offsets`, if there are any, are shaped as the scales, and each is added to the numbers of its group.
    """

    codes: AnyTensor
    scales: AnyTensor
    columns: int
    bits: int
    offsets: AnyTensor | None = None


def rounded(matrix: Rows, bits: int) -> Quantized:
    """To the nearest codes, as the engine's own quantizer does it, so overlays can borrow from its files."""
    middle = 1 << bits - 1

    def scaled() -> Iterator[tuple[Floats, Floats]]:
        for slab in matrix.slabs():
            groups = np.pad(slab, ((0, 0), (0, -matrix.columns % GROUP))).reshape(-1, GROUP)
            # There is one more code below the middle than above it, and the farthest number gets that one.
            turned = np.ascontiguousarray(groups.T)  # numpy is quick only along a long last axis.
            highest, lowest = turned.max(axis=0), turned.min(axis=0)
            yield groups, np.where(highest > -lowest, highest, lowest) / np.float32(-middle)

    def codes() -> Iterator[Codes]:
        for groups, scales in scaled():
            with np.errstate(all="ignore"):
                inverses = np.nan_to_num(1 / scales, posinf=0, neginf=0)
            raised = (groups * inverses[:, None] + middle).clip(0, 2 * middle - 1)
            lower = np.floor(raised)
            yield (lower + (raised - lower >= 0.5) - middle).astype(np.int8)

    return _quantized(matrix.shape, bits, codes, lambda: (scales for _, scales in scaled()))


def of_blocks(tensor: AnyTensor) -> Quantized:
    """With the same values. The engine has no codes of five bits, so those take eight."""
    dtype, (rows, columns), _ = info_of(tensor)

    def parts() -> Iterator[Bytes]:
        blocks = stored_bytes(tensor).reshape(-1, dtype.block_bits // 8)
        step = _NUMBERS_AT_ONCE // dtype.block_size
        return (blocks[start : start + step] for start in range(0, len(blocks), step))

    bits, middle = 4 if BLOCK_BITS[dtype] == 4 else 8, 1 << BLOCK_BITS[dtype] - 1
    if dtype in scaled_blocks.BITS:
        return _quantized(
            (rows, columns),
            bits,
            lambda: (scaled_blocks.codes_of(part, dtype) for part in parts()),
            lambda: map(scaled_blocks.scales_of, parts()),
        )

    def offsets() -> Iterator[Floats]:
        return (middle * scales - minimums for scales, minimums in map(k_blocks.factors_of, parts()))

    return _quantized(
        (rows, columns),
        bits,
        lambda: (k_blocks.codes_of(part, dtype).view(np.int8) - np.int8(middle) for part in parts()),
        lambda: (k_blocks.factors_of(part)[0] for part in parts()),
    )._replace(offsets=StreamedTensor(np.float32, (rows, columns // GROUP), offsets))


def _quantized(
    shape: tuple[int, int],
    bits: int,
    codes: Callable[[], Iterator[Codes]],
    scales: Callable[[], Iterator[Floats]],
) -> Quantized:
    def stored(signed: Codes) -> Bytes:
        raised = signed.view(np.uint8) + np.uint8(1 << bits - 1)
        return raised if bits == 8 else raised[:, ::2] | raised[:, 1::2] << np.uint8(4)

    groups = shape[0], -(-shape[1] // GROUP)
    return Quantized(
        StreamedTensor(np.uint8, (*groups, GROUP * bits // 8), lambda: map(stored, codes())),
        StreamedTensor(np.float32, groups, scales),
        shape[1],
        bits,
    )
