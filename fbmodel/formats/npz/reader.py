"""Read `.npz` and `.npy` files. Nothing is ever unpickled."""

import functools
import io
import math
import operator
import sys
import warnings
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.lib import format as npy

from fbmodel.errors import CorruptFileError, UnsupportedFormatError, ValidationError
from fbmodel.formats.stored import Record, Stored, StoredTensors, declared_info, verify_by_loading
from fbmodel.formats.zips import Member, is_zip, list_members
from fbmodel.ir.dtypes import DType
from fbmodel.ir.model import Model
from fbmodel.ir.tensors import AnyTensor, as_tensor
from fbmodel.options import GraphLoadConfig, Limits
from fbmodel.storage import InputFile

SUFFIX = ".npy"

# What np.savez calls an array that was given no name.
_UNNAMED = "arr_0"
_USUAL_HEADER_BYTES = 256
_MAX_HEADER_BYTES = 10_000
_dtype_of = functools.lru_cache(maxsize=64)(DType.of)


def load(source: InputFile, config: GraphLoadConfig) -> Model:
    if not is_zip(source):

        def peek(length: int) -> bytes:
            return source.read(0, min(length, source.size)).tobytes()

        return Model(StoredTensors({_UNNAMED: _record(source, peek, _UNNAMED, config.limits)}))
    records = {}
    for entry in list_members(source, config.limits):
        if not entry.filename.endswith(SUFFIX):
            raise UnsupportedFormatError(f"{source.name}: holds {entry.filename!r}, which is not an array")
        member, name = Member(source, entry, verify=config.verify), entry.filename.removesuffix(SUFFIX)
        record = _record(member, member.peek, name, config.limits)
        records[name] = member.direct(record) if isinstance(record, Stored) else record
    return Model(StoredTensors(records))


def verify(source: InputFile, config: GraphLoadConfig) -> None:
    verify_by_loading(load, source, config)


def _record(source: InputFile, peek: Callable[[int], bytes], name: str, limits: Limits) -> Record:
    head = peek(_USUAL_HEADER_BYTES)
    length_end = 10 if head[6:7] == b"\x01" else 12
    start = length_end + int.from_bytes(head[8:length_end], "little")
    try:
        if start > _MAX_HEADER_BYTES:
            raise ValueError(f"it is {start:,} bytes long")
        shape, fortran, numpy_dtype = _parse_header(head[:start] if start <= len(head) else peek(start))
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
    stored = Stored(info, source, start, length, strides, numpy_dtype.byteorder == ">")
    return _read_text(stored, numpy_dtype) if dtype is DType.STRING else stored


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


def _read_text(stored: Stored, dtype: np.dtype[Any]) -> AnyTensor:
    """Text is read at once, since its size in our form is known only then."""
    source, shape = stored.source, stored.info.shape
    data = source.read(stored.offset, stored.length)
    try:
        if not dtype.itemsize and all(shape):
            raise ValueError("its strings have no width")
        if dtype.kind == "U" and data.view(dtype.byteorder + "u4").max(initial=0) > sys.maxunicode:
            raise ValueError("it is not Unicode")
        return as_tensor(np.ndarray(shape, dtype, data, 0, stored.strides))
    except (ValueError, ValidationError) as error:
        raise CorruptFileError(f"{source.name}: a bad array of text: {error}") from None
