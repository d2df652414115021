"""Find the arguments for which ONNX's Resize does what PyTorch's `interpolate` does.

PyTorch multiplies a length by a float64 factor. Resize has a float32 one, which the engine multiplies in
float32 and shape inference in float64. The two also round a tie between samples differently.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# Where in a result's cell each of the nearest modes looks for its sample.
_SAMPLE_OFFSETS = {"nearest": 0.0, "nearest-exact": 0.5}
# A coordinate this close to the border between two samples may be taken to lie on it.
_TIE_MARGIN = 1e-5


class Target(NamedTuple):
    """What to resize to, by spatial axis. One of the two is None. A size that is no int is dynamic."""

    sizes: Sequence[Any] | None
    factors: Sequence[float] | None


def fitted(lengths: Sequence[object], target: Target, mode: str) -> Target | None:
    """What to give Resize for PyTorch's `target`, or None if it might pick other samples.

    A length that is no int is dynamic. Its factor cannot be fitted, and stays.
    """
    result = _with_pytorch_lengths(lengths, target.factors) if target.factors else target
    if mode in _SAMPLE_OFFSETS:
        for axis, length in enumerate(lengths):
            if not _picks_same_samples(length, axis, target, result, _SAMPLE_OFFSETS[mode]):
                return None
    return result


def _with_pytorch_lengths(lengths: Sequence[object], factors: Sequence[float]) -> Target:
    axes = list(zip(lengths, map(float, factors), strict=True))
    nudged = [_nudged(length, factor) if isinstance(length, int) else factor for length, factor in axes]
    sizes = [length * factor for length, factor in axes if isinstance(length, int)]
    is_changed = not np.array_equal(np.float32(nudged), np.float32(factors))  # type: ignore[arg-type]
    if is_changed and len(sizes) == len(axes) and all(size.is_integer() for size in sizes):
        # Whole sizes mean just what the factors do.
        return Target([int(size) for size in sizes], None)
    return Target(None, nudged)


def _nudged(length: int, factor: float) -> float:
    """The float32 closest to `factor` that gives PyTorch's output length in both precisions."""
    wanted, scale = int(length * factor), np.float32(factor)
    while int(np.float32(length) * scale) > wanted:
        scale = np.nextafter(scale, np.float32(0))
    while int(length * float(scale)) < wanted:
        scale = np.nextafter(scale, np.float32(np.inf))
    return float(scale)


def _picks_same_samples(length: object, axis: int, pytorch: Target, resize: Target, offset: float) -> bool:
    factor = pytorch.factors[axis] if pytorch.factors else None
    if not isinstance(length, int):
        # From the middle of a cell a whole factor meets no tie, and a power of two needs no rounding.
        return factor is not None and ((offset > 0 and factor % 1 == 0) or math.frexp(factor)[0] == 0.5)
    size = pytorch.sizes[axis] if pytorch.sizes else int(length * (factor or 0))
    if not isinstance(size, int):
        return False
    step = np.float32(1 / factor if factor else length / size)
    scale = np.float32(resize.factors[axis] if resize.factors else size / length)
    positions = np.arange(size, dtype=np.float32) + np.float32(offset)
    in_resize = [positions / scale, (positions / scale).astype(np.float64) + _TIE_MARGIN]
    if size == length:
        # The engine copies a tensor whose shape stays, whatever the factor.
        in_resize.append(positions)
    return all(np.array_equal(np.floor(found), np.floor(positions * step)) for found in in_resize)
