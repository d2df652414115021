"""Find where in a checkpoint's zip archive the data of each tensor lies."""

import functools
from itertools import pairwise
from typing import Any

from fbmodel.errors import CorruptFileError, ValidationError, require
from fbmodel.formats.stored import Located, declared_info
from fbmodel.formats.zip_directory import STORED, Entry
from fbmodel.formats.zip_member import Member
from fbmodel.interop.torch_tensors import from_torch
from fbmodel.ir.dtypes import DType
from fbmodel.ir.tensors import info_of
from fbmodel.options import Limits
from fbmodel.storage import InputFile
from fbmodel.storage.extents import Extent, Layout

_HAS_DESCRIPTOR = 0x8
_ZIP64_FROM = 0xFFFFFFFF


class Storages:
    """On the meta device torch reads no data, and notes each storage's offset instead.

    It computes that offset for an archive laid out by its own writer. So an offset is believed only where
    the directory has a member of that size ending in the right place, which an archive zipped anew fails.
    """

    def __init__(self, archive: InputFile, members: list[Entry], *, verify: bool) -> None:
        self._archive, self._verify = archive, verify
        ordered = sorted(members, key=lambda member: member.header_offset)
        self._by_name = {member.name.partition("/")[2]: member for member in ordered}
        self._by_start = {
            after.header_offset - _descriptor_bytes(member) - member.size: member
            for member, after in pairwise(ordered)
        }
        self._opened: dict[int, Member] = {}

    def can_be_mapped(self) -> bool:
        members = self._by_name
        if "data.pkl" not in members:
            return False
        if self._verify:
            self._member(members["data.pkl"]).read(0, 0)
        if "byteorder" in members and self._member(members["byteorder"]).peek(0, 8) != b"little":
            return False
        data = [name for name in members if name.startswith("data/")]
        in_order = ".format_version" not in members or data == [f"data/{key}" for key in range(len(data))]
        return in_order and all(members[name].method == STORED for name in data)

    def locate(self, name: str, tensor: Any, limits: Limits) -> Located | None:
        """None unless the tensor is a plain view of a member."""
        torch = require("torch", "torch")
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            return None
        dtype = _viewable_dtype(tensor.dtype)
        if dtype is None or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
            return None
        info = declared_info(self._archive, name, dtype, tensor.shape, limits)
        storage = tensor.untyped_storage()
        start = getattr(storage, "_checkpoint_offset", None)
        entry = self._by_start.get(start) if isinstance(start, int) else None
        if start is None or entry is None or entry.size != storage.nbytes():
            return None
        if start not in self._opened:
            self._opened[start] = self._member(entry, start)
        member = self._opened[start]
        if not info.nbytes:
            return info, member.direct(Extent(member, 0, 0))
        width = dtype.block_bits // 8
        offset = tensor.storage_offset() * width
        steps = zip(info.shape, tensor.stride(), strict=True)
        strides = tuple(step * width if size > 1 else 0 for size, step in steps)
        length = width + sum((size - 1) * step for size, step in zip(info.shape, strides, strict=True))
        if offset + length > entry.size:
            raise CorruptFileError(f"{self._archive.name}: tensor {name!r} reaches past its storage")
        layout = Layout(None if tensor.is_contiguous() else strides)
        return info, member.direct(Extent(member, offset, length, None, layout))

    def _member(self, entry: Entry, start: int | None = None) -> Member:
        return Member(self._archive, entry, verify=self._verify and entry.crc != 0, start=start)


def _descriptor_bytes(member: Entry) -> int:
    """The size of the record between a member's data and the next header."""
    if not member.flags & _HAS_DESCRIPTOR:
        return 0
    return 24 if max(member.size, member.header_offset) >= _ZIP64_FROM else 16


@functools.cache
def _viewable_dtype(torch_dtype: Any) -> DType | None:
    try:
        dtype = info_of(from_torch(require("torch", "torch").empty(1, dtype=torch_dtype, device="cpu"))).dtype
    except (ValidationError, RuntimeError):
        return None
    return None if dtype.is_packed else dtype
