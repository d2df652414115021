"""A file's tensors by id: views of its bytes, made on first use."""

import functools
import math
import struct
from collections.abc import Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from fbmodel.errors import UnsupportedFormatError, ValidationError
from fbmodel.formats.fbm.blockings import read_blocked_layouts
from fbmodel.formats.fbm.header import BASE
from fbmodel.formats.fbm.index import Index
from fbmodel.ir.blocking import blocked_nbytes
from fbmodel.ir.dtypes import DType
from fbmodel.ir.stored import tensor_at, views_at
from fbmodel.ir.tensors import AnyTensor, TensorInfo, stored_info
from fbmodel.storage import InputFile
from fbmodel.storage.extents import PLAIN, Blocking, Checksum, Extent, Layout

# A Tensor record with `dims_start`, `rank` and `dtype` read as one number, which keys all that they imply.
_RECORD = struct.Struct("<QQQQ")
_FORM = struct.Struct("<IHH")
_DTYPES = {dtype.value: dtype for dtype in DType}


class TensorStore:
    """One object per id, so that tied names stay tied."""

    __slots__ = (
        "_blocked", "_entries", "_forms", "_has_features", "_placed", "_start", "_verify",
        "bodies_are_checked", "count", "index",
    )  # fmt: skip

    def __init__(self, index: Index, verify: bool) -> None:
        self.index = index
        self._start, self.count = index.span("tensors")
        index.check_limit("max_tensors", self.count, "the number of tensors")
        # What comes over a network is always checked.
        self._verify = verify or index.source.buffer is None
        self._placed = self.bodies_are_checked = False
        # Without their bit, blocks must be refused rather than read as if in C order.
        self._has_features = index.header.required_features or index.field_position("blockings")
        self._blocked: dict[int, Layout] | None = None
        self._entries: dict[int, AnyTensor] = {}
        self._forms: dict[int, TensorInfo] = {}

    def entry(self, tensor: int) -> AnyTensor:
        entry = self._entries.get(tensor)
        if entry is not None:
            return entry
        return self._entries.setdefault(tensor, self._view(tensor, self.index.source, self._record(tensor)))

    def borrowed_entries(self) -> list[AnyTensor]:
        """The tensors that lie in the bases, whose ids follow the file's own."""
        index, entries = self.index, list[AnyTensor]()
        bases, borrowed = index.span("bases")[1], index.span("borrowed")[1]
        if bool(bases) != bool(index.header.required_features & BASE) or (borrowed and not bases):
            raise index.corrupt("its bases do not match its feature bits or its borrowed tensors")
        if not bases:
            return entries
        if bases > len(index.bases):
            raise index.corrupt(f"has {bases:,} bases, and was opened with {len(index.bases)}")
        index.check_limit("max_tensors", borrowed, "the number of borrowed tensors")
        records = index.vector("borrowed").view("<u8").reshape(-1, 4).tolist()
        for (_, start, count), base in zip(index.rows("bases"), index.bases, strict=False):
            if start != len(entries) or start + count > len(records):
                raise index.corrupt("ranges of borrowed tensors leave a gap or run past their end")
            for record in records[start : start + count]:
                base.check_range(*record[:2])
                entries.append(self._view(self.count + len(entries), base, record))
        if len(entries) < borrowed:
            raise index.corrupt("a borrowed tensor is in no base")
        return entries

    def blocked_layouts(self) -> dict[int, Layout]:
        if self._blocked is None:
            self._blocked = read_blocked_layouts(self.index)
        return self._blocked

    def _view(self, tensor: int, source: InputFile, record: Sequence[int]) -> AnyTensor:
        offset, size, checksum, form = record
        layout = self.blocked_layouts().get(tensor, PLAIN) if self._has_features else PLAIN
        extent = Extent(source, offset, size, self.checksum(tensor, checksum), layout)
        return tensor_at(self._info(tensor, size, form), extent, self._verify)

    def all_entries(self) -> list[AnyTensor]:
        """`entry` for every id, at a fraction of the cost."""
        self.check_placement()
        if self._verify or self._has_features or len(self._entries) == self.count:
            return list(map(self.entry, range(self.count)))
        offsets, sizes, forms = self._columns()[[0, 1, 3]].tolist()
        known = self._forms.get
        infos = [
            info if (info := known(form)) and info[2] == size else self._info(tensor, size, form)
            for tensor, size, form in zip(range(self.count), sizes, forms, strict=True)
        ]
        # Tensors that were handed out already have to stand.
        views = views_at(self.index.source, infos, offsets)
        return list(map(self._entries.setdefault, range(self.count), views))

    def extent(self, tensor: int) -> Extent:
        offset, size, checksum, _ = self._record(tensor)
        return Extent(self.index.source, offset, size, self.checksum(tensor, checksum))

    def checksum(self, tensor: int, value: int) -> Checksum:
        # Not a method, whose reference to this store would keep the file mapped until a collection.
        return Checksum(xxhash.xxh3_64, value, functools.partial(_subject, self.index, tensor))

    def info(self, tensor: int) -> TensorInfo:
        _, size, _, form = self._record(tensor)
        return self._info(tensor, size, form)

    def blob(self, tensor: int) -> bytes:
        """An asset or a long literal. These are always checked, since they are copied anyway."""
        return self.extent(tensor).read(verify=True).tobytes()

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
        odd = np.flatnonzero(sizes != sizes[firsts][groups]).tolist()
        # A blocked tensor's size says nothing of a plain one with its shape.
        for tensor in range(self.count) if self.blocked_layouts() else [*firsts.tolist(), *odd]:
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

    def _info(self, tensor: int, size: int, form: int) -> TensorInfo:
        if self._has_features and (blocking := self.blocked_layouts().get(tensor, PLAIN).blocking):
            return self._blocked_info(tensor, size, form, blocking)
        info = self._forms.get(form)
        if info is None or info.nbytes != size:
            dims_start, rank, code = _FORM.unpack(form.to_bytes(8, "little"))
            try:
                info = stored_info(dtype_for(self.index, code), self.shape(dims_start, rank), size)
            except ValidationError as error:
                raise self.index.corrupt(f"{label(self.index, tensor)}: {error}") from None
            self._forms[form] = info
        return info

    def _blocked_info(self, tensor: int, size: int, form: int, blocking: Blocking) -> TensorInfo:
        dims_start, rank, code = _FORM.unpack(form.to_bytes(8, "little"))
        shape = self.shape(dims_start, rank)
        if (
            code != DType.FLOAT32.value
            or rank < 2
            or min(shape) < 1
            or blocked_nbytes(shape, blocking) != size
        ):
            raise self.index.corrupt(f"{label(self.index, tensor)} does not fit its blocks")
        return TensorInfo(DType.FLOAT32, shape, 4 * math.prod(shape))


def dtype_for(index: Index, code: int) -> DType:
    if code not in _DTYPES:
        raise UnsupportedFormatError(f"{index.name}: uses the unknown dtype {code}; upgrade fbmodel")
    return _DTYPES[code]


def _subject(index: Index, tensor: int) -> str:
    return f"{index.name}: {label(index, tensor)}"


def label(index: Index, tensor: int) -> str:
    """How a message refers to a tensor."""
    for what, names, tensors in (
        ("tensor", index.vector("names")["name"], index.vector("names")["tensor"]),
        ("asset", index.vector("assets")["name"], index.vector("assets")["tensor"]),
        ("metadata", index.vector("metadata_keys"), index.vector("metadata_values")["tensor"]),
        ("the plan of", index.vector("plans")["method"], index.vector("plans")["graph"]),
    ):
        for position in np.flatnonzero(tensors[: len(names)] == tensor)[:1]:
            return f"{what} {index.strings.text(int(names[position]))[:200]!r}"
    return f"constant {tensor:,}"
