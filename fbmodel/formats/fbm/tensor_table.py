"""The tensors of a file that is being written: one id for each distinct one."""

import functools
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ValidationError
from fbmodel.formats.fbm import layout_generated as layout
from fbmodel.ir.interleaving import interleaved_nbytes
from fbmodel.ir.stored import bytes_in_layout
from fbmodel.ir.tensors import AnyTensor, LazyTensor, as_tensor, identity_of, info_of
from fbmodel.options import Limits
from fbmodel.storage.extents import Interleaving


class BorrowedTensor(NamedTuple):
    """What the record of a borrowed tensor says. `base` is a position among the file's bases."""

    base: int
    offset: int
    checksum: int
    name: str = ""


class TensorTable:
    """By id: `layouts` has the tensors whose layout is settled, and `borrowed` those that stay in a base."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.tensors: list[AnyTensor] = []
        self.dims: list[int] = []
        self.blobs: set[int] = set()
        self.layouts: dict[int, Interleaving | None] = {}
        self.borrowed: dict[int, BorrowedTensor] = {}
        self._ids: dict[object, int] = {}
        self._dims_starts: dict[tuple[int, ...], int] = {}
        # Holding all that was offered keeps addresses from being reused, which would fake a tie.
        self._offered: list[AnyTensor] = []

    def add(self, tensor: AnyTensor) -> int:
        known = self._ids.get(id(tensor))
        return self._add_by_memory(as_tensor(tensor)) if known is None else known

    def add_named(self, tensors: Collection[AnyTensor]) -> Sequence[int]:
        """The first tensors of a file. Finding an array's address takes longer than writing a small one."""
        owners = {id(tensor) for tensor in tensors if type(tensor) is np.ndarray and tensor.base is None}
        if len(owners) < len(tensors):
            return list(map(self._add_by_memory, tensors))
        # Distinct arrays that each own their memory cannot be tied.
        self.tensors += tensors
        self._ids = dict(zip(map(id, tensors), range(len(tensors)), strict=True))
        return range(len(tensors))

    def _add_by_memory(self, tensor: AnyTensor) -> int:
        self._offered.append(tensor)
        position = self._ids[id(tensor)] = self._ids.setdefault(identity_of(tensor), len(self.tensors))
        if position == len(self.tensors):
            self.tensors.append(tensor)
        return position

    def add_blob(self, data: Any) -> int:
        """Bytes, which are never shared."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise ValidationError(f"expected bytes, not {type(data).__name__}")
        self.blobs.add(len(self.tensors))
        self.tensors.append(np.frombuffer(bytes(data), np.uint8))
        return len(self.tensors) - 1

    def add_shape(self, shape: Sequence[int]) -> int:
        start = self._dims_starts.get(shape := tuple(shape))
        if start is None:
            self._limits.check("max_rank", len(shape), "the rank of a tensor")
            start = self._dims_starts[shape] = len(self.dims)
            self.dims += shape
        return start

    def interleaved(self) -> dict[int, Interleaving]:
        return {position: lanes for position, lanes in sorted(self.layouts.items()) if lanes}

    def stored_bytes(self) -> int:
        """Of all tensors, wherever they will lie."""
        sizes = [info_of(tensor).nbytes for tensor in self.tensors]
        for position, interleaving in self.interleaved().items():
            sizes[position] = interleaved_nbytes(self.tensors[position].shape, interleaving)
        return sum(sizes)

    def records(self) -> NDArray[Any]:
        """Those of the file's own tensors have their offsets and checksums still to be filled in."""
        self._limits.check("max_tensors", len(self.tensors), "the number of tensors")
        forms = list(map(operator.attrgetter("dtype", "shape", "nbytes"), self.tensors))
        examples = dict(zip(forms, self.tensors, strict=True))
        distinct = [
            (0, nbytes, 0, self.add_shape(shape), len(shape), dtype.value)
            for dtype, shape, nbytes in map(info_of, examples.values())
        ]
        positions = list(map({form: position for position, form in enumerate(examples)}.__getitem__, forms))
        records = np.array(distinct, layout.TENSOR).take(positions)
        for position, interleaving in self.interleaved().items():
            records["size"][position] = interleaved_nbytes(self.tensors[position].shape, interleaving)
        for position, (_, offset, checksum, _) in self.borrowed.items():
            records["offset"][position], records["checksum"][position] = offset, checksum
        return records

    def as_stored(self) -> list[AnyTensor]:
        """The file's own tensors, each interleaved one as its stored bytes."""
        stored = self.tensors.copy()
        for position, interleaving in self.interleaved().items():
            size = interleaved_nbytes(stored[position].shape, interleaving)
            read = functools.partial(bytes_in_layout, stored[position], interleaving)
            stored[position] = LazyTensor(np.uint8, [size], read)
        return [t for n, t in enumerate(stored) if n not in self.borrowed] if self.borrowed else stored
