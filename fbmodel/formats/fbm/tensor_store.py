"""A file's tensors by id: views of its bytes, made on first use."""

import functools
import struct
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from fbmodel.errors import ChecksumError, UnsupportedFormatError, ValidationError
from fbmodel.formats.fbm.index import Index
from fbmodel.ir.dtypes import DType
from fbmodel.ir.tensors import AnyTensor, LazyTensor, Tensor, TensorInfo, from_bytes, stored_info
from fbmodel.storage import Bytes

# A Tensor record with `dims_start`, `rank` and `dtype` read as one number, which keys all that they imply.
_RECORD = struct.Struct("<QQQQ")
_FORM = struct.Struct("<IHH")
_DTYPES = {dtype.value: dtype for dtype in DType}


class TensorStore:
    """One object per id, so that tied names stay tied."""

    __slots__ = ("_entries", "_forms", "_lazy", "_loaded", "_placed", "_start", "count", "index")

    def __init__(self, index: Index, verify: bool) -> None:
        self.index = index
        self._start, self.count = index.span("tensors")
        index.check_limit("max_tensors", self.count, "the number of tensors")
        self._lazy = verify or index.source.buffer is None
        self._placed = False
        self._entries: dict[int, AnyTensor] = {}
        self._loaded: dict[int, Tensor] = {}
        # For each form: its description, and numpy's dtype if a view is all that it needs.
        self._forms: dict[int, tuple[TensorInfo, np.dtype[Any] | None]] = {}

    def entry(self, tensor: int) -> AnyTensor:
        entry = self._entries.get(tensor)
        if entry is not None:
            return entry
        offset, size, checksum, form = self._record(tensor)
        known = self._forms.get(form)
        if known is None or known[0].nbytes != size:
            info = self._describe(tensor, size, form)
            known = self._forms[form] = info, None if self._lazy or info.dtype.is_packed else info.dtype.numpy
        info, numpy = known
        if numpy is not None:
            entry = np.ndarray(info.shape, numpy, self.index.source.buffer, offset)
        elif self._lazy:
            # Not a method, whose reference to this store would keep the file mapped until a collection.
            read = functools.partial(_load_checked, self.index, self._loaded, tensor, info, offset, checksum)
            entry = LazyTensor(info.dtype, info.shape, read, size)
        else:
            entry = from_bytes(info.dtype, info.shape, self.index.source.read(offset, size))
        return self._entries.setdefault(tensor, entry)

    def all_entries(self) -> list[AnyTensor]:
        """`entry` for every id, at a fraction of the cost."""
        self.check_placement()
        offsets, sizes, forms = self._columns()[[0, 1, 3]].tolist()
        entries, known, buffer = self._entries, self._forms, self.index.source.buffer
        for tensor, (offset, size, form) in enumerate(zip(offsets, sizes, forms, strict=True)):
            info, numpy = known.get(form, _UNKNOWN_FORM)
            if numpy is None or info.nbytes != size:
                self.entry(tensor)
            else:
                entries.setdefault(tensor, np.ndarray(info.shape, numpy, buffer, offset))
        return list(map(entries.__getitem__, range(self.count)))

    def info(self, tensor: int) -> TensorInfo:
        _, size, _, form = self._record(tensor)
        known = self._forms.get(form)
        return known[0] if known and known[0].nbytes == size else self._describe(tensor, size, form)

    def blob(self, tensor: int) -> bytes:
        """An asset or a long literal. These are always checked, since they are copied anyway."""
        offset, size, checksum, _ = self._record(tensor)
        return _read_checked(self.index, tensor, offset, size, checksum).tobytes()

    def shape(self, start: int, rank: int) -> tuple[int, ...]:
        self.index.check_limit("max_rank", rank, "the rank of a tensor")
        dims_start, dims_count = self.index.span("dims")
        if start + rank > dims_count:
            raise self.index.corrupt("a tensor's shape lies outside the index")
        return struct.unpack_from(f"<{rank}q", self.index.memory, dims_start + 8 * start)

    def check_placement(self) -> None:
        """Whoever walks all tensors checks this first: overlapping ones would multiply the work."""
        if self._placed:
            return
        records, header = self.index.vector("tensors"), self.index.header
        offsets, sizes = records["offset"], records["size"]
        if self.count and (
            offsets[0] < header.index_size or max(offsets.max(), sizes.max()) > header.file_size
        ):
            raise self.index.corrupt("a tensor lies outside the data section")
        self.index.check_ranges(offsets.view(np.int64), sizes.view(np.int64), header.file_size, "tensor data")
        self._placed = True

    def check_shapes(self) -> None:
        """Check every tensor's dtype, shape and size against each other."""
        _, sizes, _, forms = self._columns()
        _, firsts, groups = np.unique(forms, return_index=True, return_inverse=True)
        for tensor in [*firsts.tolist(), *np.flatnonzero(sizes != sizes[firsts][groups]).tolist()]:
            self.info(tensor)

    def _columns(self) -> NDArray[np.uint64]:
        return self.index.vector("tensors").view("<u8").reshape(-1, 4).T

    def _record(self, tensor: int) -> tuple[int, int, int, int]:
        if not 0 <= tensor < self.count:
            raise self.index.corrupt(f"refers to tensor {tensor:,}, which does not exist")
        record = _RECORD.unpack_from(self.index.memory, self._start + _RECORD.size * tensor)
        header = self.index.header
        if record[0] < header.index_size or record[0] + record[1] > header.file_size:
            raise self.index.corrupt(f"{label(self.index, tensor)} lies outside the data section")
        return record

    def _describe(self, tensor: int, size: int, form: int) -> TensorInfo:
        dims_start, rank, code = _FORM.unpack(form.to_bytes(8, "little"))
        try:
            return stored_info(dtype_for(self.index, code), self.shape(dims_start, rank), size)
        except ValidationError as error:
            raise self.index.corrupt(f"{label(self.index, tensor)}: {error}") from None


_UNKNOWN_FORM = TensorInfo(DType.UINT8, (), 0), None


def dtype_for(index: Index, code: int) -> DType:
    if code not in _DTYPES:
        raise UnsupportedFormatError(f"{index.name}: uses the unknown dtype {code}; upgrade fbmodel")
    return _DTYPES[code]


def _load_checked(
    index: Index, loaded: dict[int, Tensor], tensor: int, info: TensorInfo, offset: int, checksum: int
) -> Tensor:
    if tensor in loaded:
        return loaded[tensor]
    value = from_bytes(info.dtype, info.shape, _read_checked(index, tensor, offset, info.nbytes, checksum))
    if index.source.buffer is None:
        return value  # Keeping what was fetched would end with the whole model in memory.
    if isinstance(value, np.ndarray):
        value = np.ndarray(value.shape, value.dtype, index.source.buffer, offset)  # Its base is the memmap.
    return loaded.setdefault(tensor, value)


def _read_checked(index: Index, tensor: int, offset: int, size: int, checksum: int) -> Bytes:
    data = index.source.read(offset, size)
    if xxhash.xxh3_64_intdigest(data.data) != checksum:
        raise damaged(index, tensor)
    return data


def damaged(index: Index, tensor: int) -> ChecksumError:
    return ChecksumError(
        f"{index.name}: {label(index, tensor)} does not match its checksum; fetch or copy the file again"
    )


def label(index: Index, tensor: int) -> str:
    """How a message refers to a tensor."""
    for what, names, tensors in (
        ("tensor", index.vector("names")["name"], index.vector("names")["tensor"]),
        ("asset", index.vector("assets")["name"], index.vector("assets")["tensor"]),
        ("metadata", index.vector("metadata_keys"), index.vector("metadata_values")["tensor"]),
    ):
        for position in np.flatnonzero(tensors[: len(names)] == tensor)[:1]:
            return f"{what} {index.strings.text(int(names[position]))[:200]!r}"
    return f"constant {tensor:,}"
