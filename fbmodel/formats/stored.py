"""The table of tensors that the formats without graphs load: where each lies, viewed when asked for."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fbmodel.errors import CorruptFileError, ValidationError
from fbmodel.ir.dtypes import DType
from fbmodel.ir.model import Model
from fbmodel.ir.tensor_map import TensorMap
from fbmodel.ir.tensors import AnyTensor, LazyTensor, PackedTensor, Tensor, TensorInfo, info_of, stored_info
from fbmodel.options import GraphLoadConfig, Limits
from fbmodel.storage import InputFile


class Stored(NamedTuple):
    """A tensor in `length` bytes of a file. `strides` are in bytes, and None for C order."""

    info: TensorInfo
    source: InputFile
    offset: int
    length: int
    strides: tuple[int, ...] | None = None
    big_endian: bool = False

    @property
    def is_view(self) -> bool:
        return self.source.buffer is not None and not self.big_endian

    def read(self) -> Tensor:
        dtype, shape, _ = self.info
        if self.is_view and not dtype.is_packed:
            return np.ndarray(shape, dtype.numpy, self.source.buffer, self.offset, self.strides)
        data = self.source.read(self.offset, self.length)
        if dtype.is_packed:
            return PackedTensor(dtype, shape, data)
        if self.big_endian:
            word_bytes = dtype.block_bits // (16 if dtype.numpy.kind == "c" else 8)
            data = data.view(f"u{word_bytes}").byteswap().view(np.uint8)
            data.flags.writeable = self.source.mode == "cow"
        return np.ndarray(shape, dtype.numpy, data, 0, self.strides)


Record = Stored | AnyTensor


class StoredTensors(TensorMap):
    """Tensors by name. One that cannot be a view of the file is lazy; equal records are tied."""

    __slots__ = ("_lazy", "records")

    def __init__(self, records: Mapping[str, Record]) -> None:
        self.records = records
        self._lazy: dict[Stored, LazyTensor] = {}

    def entry(self, name: str) -> AnyTensor:
        record = self.records[name]
        if not isinstance(record, Stored):
            return record
        if record.is_view:
            return record.read()
        if record not in self._lazy:
            # A writable copy is kept, or what the caller wrote to it would be gone at the next access.
            read = functools.cache(record.read) if record.source.mode == "cow" else record.read
            self._lazy.setdefault(record, LazyTensor(record.info.dtype, record.info.shape, read))
        return self._lazy[record]

    def info(self, name: str) -> TensorInfo:
        record = self.records[name]
        return record.info if isinstance(record, Stored) else info_of(record)

    def __contains__(self, name: Any) -> bool:
        return name in self.records

    def __iter__(self) -> Iterator[str]:
        return iter(self.records)

    def __len__(self) -> int:
        return len(self.records)


def verify_by_loading(
    load: Callable[[InputFile, GraphLoadConfig], Model], source: InputFile, config: GraphLoadConfig
) -> None:
    """A codec's `verify`, where each checksum belongs to a tensor."""
    for _ in load(source, dataclasses.replace(config, verify=True)).tensors.values():
        pass


def declared_info(
    source: InputFile, name: str, dtype: DType, shape: Sequence[int], limits: Limits
) -> TensorInfo:
    """Check what a file says of a tensor."""
    if len(shape) > limits.max_rank:
        limits.check("max_rank", len(shape), f"{source.name}: the rank of tensor {name!r}")
    try:
        return stored_info(dtype, tuple(shape), None)
    except (ValidationError, TypeError) as error:
        raise CorruptFileError(f"{source.name}: tensor {name!r} has a bad shape: {error}") from None


def check_disjoint(source: InputFile, spans: Iterable[tuple[int, int, str]]) -> None:
    """Refuse (offset, length, name) spans that overlap or leave the file."""
    end, previous = 0, ""
    for offset, length, name in sorted(spans):
        if offset < end and length:
            raise CorruptFileError(f"{source.name}: the data of {name!r} overlaps that of {previous!r}")
        if offset + length > end:
            end, previous = offset + length, name
    source.check_range(0, end)
