"""Read `.npz` and `.npy` files. Nothing is ever unpickled."""

import functools
import io
import math
import operator
import warnings
from itertools import accumulate
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.lib import format as npy

from fbmodel.errors import CorruptFileError, UnsupportedFormatError, ValidationError
from fbmodel.formats.codec import Checked, Contents
from fbmodel.formats.npz.probe import SUFFIX
from fbmodel.formats.npz.text import text_at
from fbmodel.formats.stored import Record, StoredTensors, declared_info
from fbmodel.formats.zip_directory import is_zip
from fbmodel.formats.zip_member import Member, check_members, list_members
from fbmodel.ir.dtypes import DType
from fbmodel.ir.model import Model
from fbmodel.ir.tensors import LazyTensor, TensorInfo
from fbmodel.options import GraphLoadConfig, Limits
from fbmodel.storage import InputFile
from fbmodel.storage.extents import Extent, Layout

# What np.savez calls an array that was given no name.
_UNNAMED = "arr_0"
_USUAL_HEADER_BYTES = 256
# With the archive's own header for the member, and what a compressed one needs to give so much.
_USUAL_HEADERS_BYTES = 2048
_MAX_HEADER_BYTES = 10_000
_dtype_of = functools.lru_cache(maxsize=64)(DType.of)


class _Array(NamedTuple):
    """`text` is numpy's dtype for an array of strings, of whose `info` only the shape counts."""

    info: TensorInfo
    extent: Extent
    text: np.dtype[Any] | None

    def record(self) -> Record:
        return self[:2] if self.text is None else text_at(self.extent, self.text, self.info.shape)


def read(source: InputFile, config: GraphLoadConfig) -> Contents:
    limits = config.limits
    if not is_zip(source):
        return Contents(Model(StoredTensors({_UNNAMED: _array(source, _UNNAMED, limits).record()})))
    arrays, members, compressed_text = {}, [], []
    entries = list_members(source, limits)
    with source.expecting(
        (e.header_offset, min(_USUAL_HEADERS_BYTES, source.size - e.header_offset)) for e in entries
    ):
        for entry in entries:
            if not entry.name.endswith(SUFFIX):
                raise UnsupportedFormatError(f"{source.name}: holds {entry.name!r}, which is not an array")
            member, name = Member(source, entry, verify=config.verify), entry.name.removesuffix(SUFFIX)
            info, extent, text = _array(member, name, limits)
            arrays[name] = _Array(info, member.direct(extent), text)
            members.append(member)
            if text is not None and member.is_compressed:
                compressed_text.append(name)
    # The offsets' size is known at once. The text's has to be counted, since most of an array can be padding.
    subject = f"{source.name}: the size of its compressed text"
    offsets = sum(DType.STRING.nbytes(arrays[name].info.shape) for name in compressed_text)
    limits.check("max_index_bytes", offsets, subject)
    records = {name: array.record() for name, array in arrays.items()}
    texts = (records[name] for name in compressed_text)
    limits.check("max_index_bytes", sum(cast(LazyTensor, text).nbytes for text in texts), subject)
    return Contents(Model(StoredTensors(records)), functools.partial(_verify, source, members))


def _verify(source: InputFile, members: list[Member]) -> Checked:
    check_members(source, members)
    return Checked.ALL


def _array(source: InputFile, name: str, limits: Limits) -> _Array:
    head = source.peek(0, _USUAL_HEADER_BYTES)
    length_end = 10 if head[6:7] == b"\x01" else 12
    start = length_end + int.from_bytes(head[8:length_end], "little")
    try:
        if start > _MAX_HEADER_BYTES:
            raise ValueError(f"it is {start:,} bytes long")
        header = head[:start] if start <= len(head) else source.peek(0, start)
        shape, fortran, numpy_dtype = _parse_header(header)
    except ValueError as error:
        raise CorruptFileError(f"{source.name}: a bad .npy header: {error}") from None
    try:
        dtype = _dtype_of(numpy_dtype)
    except ValidationError:
        what = (
            "pickled objects, which could run code" if numpy_dtype.hasobject else f"the dtype {numpy_dtype}"
        )
        raise UnsupportedFormatError(
            f"{source.name}: holds {what}; fbmodel reads arrays of numbers, booleans and text"
        ) from None
    info = declared_info(source, name, DType.UINT8 if dtype is DType.STRING else dtype, shape, limits)
    if numpy_dtype.kind not in "biufcSU" or not (dtype is DType.STRING or dtype.is_native):
        raise CorruptFileError(f"{source.name}: .npy has no dtype {numpy_dtype}")
    length = math.prod(info.shape) * numpy_dtype.itemsize
    source.check_range(start, length)
    strides = None
    if fortran and length:
        strides = tuple(accumulate(info.shape, operator.mul, initial=numpy_dtype.itemsize))[:-1]
    extent = Extent(source, start, length, None, Layout(strides, numpy_dtype.byteorder == ">"))
    return _Array(info, extent, numpy_dtype if dtype is DType.STRING else None)


@functools.lru_cache(maxsize=256)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Remembered, as numpy takes longer over a header than we take over the rest of a small array."""
    stream = io.BytesIO(header)
    major, _ = npy.read_magic(stream)
    if major not in (1, 2, 3):
        raise ValueError(f"unknown version {major}")
    try:
        with warnings.catch_warnings(action="ignore"):
            return (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(stream)
    except Exception as error:  # It evaluates a Python literal, which can fail in nearly any way.
        raise ValueError(str(error)[:200]) from None
