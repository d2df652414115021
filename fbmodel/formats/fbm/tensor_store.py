"""A file's tensors by id: views of its bytes, made on first use."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from fbmodel.errors import ChecksumError, UnsupportedFormatError, ValidationError
from fbmodel.formats.fbm.index import Index
from fbmodel.formats.fbm.interleavings import read_interleaved_layouts
from fbmodel.ir.dtypes import DType
from fbmodel.ir.interleaving import interleaved_nbytes
from fbmodel.ir.stored import tensor_at, views_at
from fbmodel.ir.tensors import AnyTensor, TensorInfo, stored_info
from fbmodel.storage import InputFile
from fbmodel.storage.extents import PLAIN, Checksum, Extent, Interleaving, Layout

SALVAGE = "or save what the overlay holds by itself with `fbmodel convert --allow-loss`"

# A Tensor record with `dims_start`, `rank` and `dtype` read as one number, which keys all that they imply.
_RECORD = struct.Struct("<QQQQ")
_FORM = struct.Struct("<IHH")
_DTYPES = {dtype.value: dtype for dtype in DType}


class TensorStore:
    """One object per id, so that tied names stay tied.

    `borrowed` has, for each id that lies in one of `bases`, that base's position and the offset there.
    `base_files` are those of `bases` that are files, and no copies in memory.
    """

    __slots__ = (
        "_entries",
        "_forms",
        "_has_features",
        "_interleaved",
        "_placed",
        "_start",
        "_verify",
        "base_files",
        "bases",
        "bodies_are_checked",
        "borrowed",
        "count",
        "index",
    )

    def __init__(self, index: Index, verify: bool) -> None:
        self.index = index
        self._start, self.count = index.span("tensors")
        if self.count > index.limits.max_tensors:
            index.check_limit("max_tensors", self.count, "the number of tensors")
        self._verify = verify
        self._placed = self.bodies_are_checked = False
        # Without their bit, interleaved tensors must be refused rather than read as if in C order.
        self._has_features = index.header.required_features or index.field_position("blockings")
        self._interleaved: dict[int, Layout] | None = None
        self._entries: dict[int, AnyTensor] = {}
        self._forms: dict[int, TensorInfo] = {}
        self.bases: Sequence[InputFile] = ()
        self.base_files: Sequence[InputFile] = ()
        self.borrowed: dict[int, tuple[int, int]] = {}

    def confirm_if_due(self) -> None:
        """Before the index or a view is used. Raises if the file or a base was written to."""
        self.index.source.watch.confirm_if_due()
        for base in self.base_files:
            base.watch.confirm_if_due()

    def entry(self, tensor: int) -> AnyTensor:
        entry = self._entries.get(tensor)
        if entry is not None:
            return entry
        source, offset, size, checksum, form = self._record(tensor)
        layout = self.interleaved_layouts().get(tensor, PLAIN) if self._has_features else PLAIN
        extent = Extent(source, offset, size, self.checksum(tensor, checksum), layout)
        return self._entries.setdefault(
            tensor, tensor_at(self._info(tensor, size, form), extent, self._verify)
        )

    def interleaved_layouts(self) -> dict[int, Layout]:
        if self._interleaved is None:
            self._interleaved = read_interleaved_layouts(self.index)
        return self._interleaved

    def all_entries(self) -> list[AnyTensor]:
        """`entry` for every id, at a fraction of the cost."""
        self.check_placement()
        is_plain = not (self._verify or self._has_features or self.index.source.buffer is None)
        if not is_plain or len(self._entries) == self.count:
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
        source, offset, size, checksum, _ = self._record(tensor)
        return Extent(source, offset, size, self.checksum(tensor, checksum))

    def checksum(self, tensor: int, value: int) -> Checksum:
        # Not a method, whose reference to this store would keep the file mapped until a collection.
        base = self.bases[self.borrowed[tensor][0]].name if tensor in self.borrowed else None
        return Checksum(xxhash.xxh3_64, value, functools.partial(_subject, self.index, tensor, base))

    def lacking(self, tensor: int, base: str) -> ChecksumError:
        return ChecksumError(
            f"{self.index.name}: borrows {label(self.index, tensor)} from {base}, which does not have it: "
            f"that base has changed, or is another model; put the original back, {SALVAGE}"
        )

    def info(self, tensor: int) -> TensorInfo:
        _, _, size, _, form = self._record(tensor)
        return self._info(tensor, size, form)

    def declared_info(self, tensor: int) -> TensorInfo:
        """`info`, for one whose place is not known yet."""
        _, size, _, form = _RECORD.unpack_from(self.index.memory, self._start + _RECORD.size * tensor)
        return self._info(tensor, size, form)

    def blob(self, tensor: int) -> bytes:
        """An asset or a long literal. These are always checked, since they are copied anyway."""
        with self.index.in_use() as use:
            use.hold((extent := self.extent(tensor)).source.watch)
            return extent.read(verify=True).tobytes()

    def shape(self, start: int, rank: int) -> tuple[int, ...]:
        self.index.check_limit("max_rank", rank, "the rank of a tensor")
        dims_start, dims_count = self.index.span("dims")
        if start + rank > dims_count:
            raise self.index.corrupt("a tensor's shape lies outside the index")
        return struct.unpack_from(f"<{rank}q", self.index.memory, dims_start + 8 * start)

    def own_records(self) -> NDArray[Any]:
        """Those of the tensors that lie in the data section."""
        records = self.index.vector("tensors")
        return np.delete(records, list(self.borrowed)) if self.borrowed else records

    def check_placement(self) -> None:
        """Whoever walks all tensors checks this first: overlapping ones would multiply the work."""
        if self._placed:
            return
        records, header = self.own_records(), self.index.header
        offsets, sizes = records["offset"], records["size"]
        if len(records) and (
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
        # An interleaved tensor's size says nothing of a plain one with its shape.
        for tensor in range(self.count) if self.interleaved_layouts() else [*firsts.tolist(), *odd]:
            self.info(tensor)

    def _columns(self) -> NDArray[np.uint64]:
        return self.index.vector("tensors").view("<u8").reshape(-1, 4).T

    def _record(self, tensor: int) -> tuple[InputFile, int, int, int, int]:
        if not 0 <= tensor < self.count:
            raise self.index.corrupt(f"refers to tensor {tensor:,}, which does not exist")
        index = self.index
        offset, size, checksum, form = _RECORD.unpack_from(index.memory, self._start + _RECORD.size * tensor)
        if tensor in self.borrowed:
            position, offset = self.borrowed[tensor]
            base = index.item(self.bases, position, "base")
            base.check_range(offset, size)
            return base, offset, size, checksum, form
        if offset < index.header.index_size or offset + size > index.header.file_size:
            raise index.corrupt(f"{label(index, tensor)} lies outside the data section")
        return index.source, offset, size, checksum, form

    def _info(self, tensor: int, size: int, form: int) -> TensorInfo:
        if self._has_features and (
            interleaving := self.interleaved_layouts().get(tensor, PLAIN).interleaving
        ):
            return self._interleaved_info(tensor, size, form, interleaving)
        info = self._forms.get(form)
        if info is None or info.nbytes != size:
            dims_start, rank, code = _FORM.unpack(form.to_bytes(8, "little"))
            try:
                info = stored_info(dtype_for(self.index, code), self.shape(dims_start, rank), size)
            except ValidationError as error:
                raise self.index.corrupt(f"{label(self.index, tensor)}: {error}") from None
            self._forms[form] = info
        return info

    def _interleaved_info(self, tensor: int, size: int, form: int, interleaving: Interleaving) -> TensorInfo:
        dims_start, rank, code = _FORM.unpack(form.to_bytes(8, "little"))
        shape = self.shape(dims_start, rank)
        if (
            code != DType.FLOAT32.value
            or rank < 2
            or min(shape) < 1
            or interleaved_nbytes(shape, interleaving) != size
        ):
            raise self.index.corrupt(f"{label(self.index, tensor)} does not fit its lanes")
        return TensorInfo(DType.FLOAT32, shape, 4 * math.prod(shape))


def dtype_for(index: Index, code: int) -> DType:
    if code not in _DTYPES:
        raise UnsupportedFormatError(f"{index.name}: uses the unknown dtype {code}; upgrade fbmodel")
    return _DTYPES[code]


def _subject(index: Index, tensor: int, base: str | None) -> str:
    if base is None:
        return f"{index.name}: {label(index, tensor)}"
    return f"{base}: what {index.name} borrows as {label(index, tensor)}"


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
