"""Arrays of fixed-width text, whose size in our form has to be counted. They are converted on access."""

import functools
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import CorruptFileError
from fbmodel.ir.dtypes import DType
from fbmodel.ir.tensors import LazyTensor, PackedTensor
from fbmodel.storage.extents import Extent

_STEP_UNITS = 1 << 18
# A code point takes one byte of UTF-8, and one more from each of these on.
_UTF8_STEPS = (0x80, 0x800, 0x10000)


def text_at(extent: Extent, dtype: np.dtype[Any], shape: tuple[int, ...]) -> LazyTensor:
    """Goes over the data once, a piece at a time."""
    if not dtype.itemsize and all(shape):
        raise CorruptFileError(f"{extent.source.name}: a bad array of text: its strings have no width")
    nbytes = DType.STRING.nbytes(shape) + _text_bytes(extent, dtype)
    read = functools.partial(_converted, extent, dtype, shape, nbytes)
    return LazyTensor(DType.STRING, shape, functools.cache(read), nbytes)


def _text_bytes(extent: Extent, dtype: np.dtype[Any]) -> int:
    """A string ends at its last unit that is not zero, and may be longer than a piece."""
    width = dtype.itemsize // _unit(dtype).itemsize
    total = position = 0
    open_row, open_length = -1, 0
    for units in _pieces(extent, _unit(dtype)):
        if dtype.kind == "U":
            if units.max() > sys.maxunicode or ((units >= 0xD800) & (units <= 0xDFFF)).any():
                raise CorruptFileError(f"{extent.source.name}: a bad array of text: it is not Unicode")
            total += sum(int(np.count_nonzero(units >= step)) for step in _UTF8_STEPS)
        rows, columns = np.divmod(np.flatnonzero(units) + position, width)
        if len(rows):
            lengths = columns[np.append(rows[1:] != rows[:-1], True)] + 1
            total += int(lengths.sum()) - (open_length if rows[0] == open_row else 0)
            open_row, open_length = int(rows[-1]), int(lengths[-1])
        position += len(units)
    return total


def _unit(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(dtype.byteorder + "u4" if dtype.kind == "U" else "u1")


def _pieces(extent: Extent, unit: np.dtype[Any]) -> Iterator[NDArray[Any]]:
    pending, step = np.empty(0, np.uint8), _STEP_UNITS * unit.itemsize
    for chunk in extent.checked_chunks():
        for start in range(0, chunk.size, step):
            data = np.concatenate([pending, chunk[start : start + step]])
            whole = data.size - data.size % unit.itemsize
            pending = data[whole:]
            if whole:
                yield data[:whole].view(unit)


def _converted(extent: Extent, dtype: np.dtype[Any], shape: tuple[int, ...], nbytes: int) -> PackedTensor:
    strings = np.ndarray(shape, dtype, extent.read(verify=True), 0, extent.layout.strides)
    count = math.prod(shape)
    data = np.zeros(nbytes, np.uint8)
    ends, text = data[8 : 8 * (count + 1)].view("<u8"), data[8 * (count + 1) :]
    position = 0
    # A piece at a time, since a Python object for every string would take ten times the memory.
    for start in range(0, count, _STEP_UNITS):
        items = strings.flat[start : start + _STEP_UNITS].tolist()
        encoded = [item.encode() for item in items] if dtype.kind == "U" else items
        ends[start : start + len(items)] = position + np.cumsum([len(item) for item in encoded])
        joined = np.frombuffer(b"".join(encoded), np.uint8)
        text[position : position + joined.size] = joined
        position += joined.size
    data.flags.writeable = False
    return PackedTensor(DType.STRING, shape, data)
