"""Check what loading never looks at: every checksum, the name index, padding and trailing bytes."""

import math
from collections.abc import Iterator

import numpy as np
import xxhash

from fbmodel.formats.fbm.body_reader import BodyReader
from fbmodel.formats.fbm.index import Index
from fbmodel.formats.fbm.name_table import NameTable, name_hashes
from fbmodel.formats.fbm.tensor_store import damaged, label
from fbmodel.ir.dtypes import DType
from fbmodel.ir.packing import string_offsets
from fbmodel.options import MIN_ALIGNMENT

_FETCH_BYTES = 64 << 20


def verify_file(tensors: NameTable) -> None:
    store, index = tensors.store, tensors.store.index
    if extra := index.source.size - index.header.file_size:
        raise index.corrupt(f"{extra:,} bytes follow the end of the model")
    store.check_placement()
    index.check_bodies()
    if index.field_position("bodies"):
        BodyReader(store)
    _check_name_index(tensors)
    _check_data(index)
    records = index.vector("tensors")
    store.check_shapes()
    for tensor in np.flatnonzero(records["dtype"] == DType.STRING.value).tolist():
        data = index.source.read(int(records["offset"][tensor]), int(records["size"][tensor]))
        if string_offsets(data, math.prod(store.info(tensor).shape)) is None:
            raise index.corrupt(f"the offsets in {label(index, tensor)} do not match its text")


def _check_name_index(tensors: NameTable) -> None:
    index = tensors.store.index
    expected = name_hashes(map(str.encode, tensors))
    hashes, order = index.vector("name_hashes"), index.vector("name_order")
    if not (
        np.array_equal(np.sort(order), np.arange(len(expected)))
        and np.array_equal(expected[order], hashes)
        and (hashes[1:] >= hashes[:-1]).all()
    ):
        raise index.corrupt("the name index does not match the names")


def _check_data(index: Index) -> None:
    records, alignment = index.vector("tensors"), index.scalar("alignment")
    if alignment < MIN_ALIGNMENT or alignment & (alignment - 1) or (records["offset"] % alignment).any():
        raise index.corrupt(f"the tensors are not aligned to a power of two of at least {MIN_ALIGNMENT}")
    data = _Window(index)
    position = index.header.index_size
    placed = zip(*(records[field].tolist() for field in ("offset", "size", "checksum")), strict=True)
    for tensor, (offset, size, checksum) in enumerate(placed):
        if offset > position:
            data.check_padding(position, offset)
        position = offset + size
        if data.checksum(offset, position) != checksum:
            raise damaged(index, tensor)
    data.check_padding(position, index.header.file_size)


class _Window:
    """Reads a file front to back, in large pieces if it is remote."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._start = self._end = 0
        self._memory = memoryview(b"")
        if index.source.buffer is not None:
            self._memory, self._end = index.source.buffer.data, index.source.size

    def checksum(self, start: int, end: int) -> int:
        if end <= self._end:
            return xxhash.xxh3_64_intdigest(self._memory[start - self._start : end - self._start])
        digest = xxhash.xxh3_64()
        for piece in self._pieces(start, end):
            digest.update(piece)
        return digest.intdigest()

    def check_padding(self, start: int, end: int) -> None:
        for piece in self._pieces(start, end):
            if piece.tobytes().strip(b"\0"):
                raise self._index.corrupt(f"the padding before byte {end:,} is not all zero")

    def _pieces(self, start: int, end: int) -> Iterator[memoryview]:
        source = self._index.source
        while start < end:
            if start >= self._end:
                self._start, self._end = start, min(start + _FETCH_BYTES, source.size)
                self._memory = source.read(start, self._end - start).data
            stop = min(end, self._end, start + _FETCH_BYTES)
            yield self._memory[start - self._start : stop - self._start]
            start = stop
