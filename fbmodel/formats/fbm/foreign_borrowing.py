"""Choose the tensors that a new overlay leaves in a base of another format."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import xxhash

from fbmodel.formats.fbm.foreign import checksum_of
from fbmodel.formats.fbm.layout_generated import BaseKind
from fbmodel.formats.fbm.tensor_table import BorrowedTensor, TensorTable
from fbmodel.formats.fbm.views import ViewFinder, recorded_checksum
from fbmodel.formats.progress import ProgressMeter
from fbmodel.formats.stored import Located
from fbmodel.ir.tensors import AnyTensor, Tensor, TensorInfo, info_of, resolve, stored_chunks
from fbmodel.storage import InputFile
from fbmodel.storage.extents import PLAIN, Extent, xxh3_of
from fbmodel.storage.mapping import are_equal

# So much of a tensor's beginning nearly always tells it from the others of its shape.
_SAMPLE_BYTES = 256


class ForeignBorrower:
    """The model's tensors that `base` has, under any name. `held` are its tensors.

    The base has no checksums, so each tensor that is borrowed is read once to give it one.
    """

    kind = BaseKind.FOREIGN

    def __init__(self, base: InputFile, held: Mapping[str, Located], path: str, views: ViewFinder) -> None:
        self.paths: Sequence[str] = [path]
        self.headers: Sequence[tuple[int, int]] = []
        self.borrowed_bytes = self.in_other_layout = 0
        self._base, self._held, self._views = base, held, views
        self._at = {extent[:2]: name for name, (_, extent) in held.items()}
        self._taken: set[str] = set()
        self._alike = defaultdict[TensorInfo, list[str]](list)
        for name, (info, _) in held.items():
            self._alike[info].append(name)
        # Filled on first use. The names in each list are to be popped.
        self._by_sample: dict[TensorInfo, dict[bytes, list[str]]] = {}
        self._by_checksum: dict[tuple[TensorInfo, bytes], dict[int, list[str]]] = {}

    def borrow(self, table: TensorTable, model_tensors: int, meter: ProgressMeter) -> None:
        offered = {
            position: tensor
            for position, tensor in enumerate(table.tensors[:model_tensors])
            if position not in table.blobs and info_of(tensor) in self._alike
        }
        # Views first, so that a tensor which is merely equal takes none of theirs.
        for find in (self._by_place, self._by_bytes):
            for position, tensor in offered.items():
                if position not in table.borrowed and (found := find(tensor)):
                    self._borrow(table, position, *found, meter)
        if table.borrowed and not self._base.siblings:
            size = min(extent.offset for _, extent in self._held.values())
            self.headers = [(size, checksum_of(Extent(self._base, 0, size)))]

    def _borrow(
        self, table: TensorTable, position: int, name: str, checksum: int, meter: ProgressMeter
    ) -> None:
        extent = self._held[name][1]
        self._taken.add(name)
        if table.layouts.get(position):
            self.in_other_layout += extent.size
            return
        table.borrowed[position] = BorrowedTensor(
            0, 0 if self._base.siblings else extent.offset, checksum, name
        )
        self.borrowed_bytes += extent.size
        meter.advance(extent.size)

    def _by_place(self, tensor: AnyTensor) -> tuple[str, int] | None:
        if (extent := self._views.extent_of(tensor)) is None or extent.layout != PLAIN:
            return None
        name = self._at.get(extent[:2])
        if name is None or name in self._taken or self._held[name][0] != info_of(tensor):
            return None
        # One that came through an overlay keeps its checksum, or a changed base would get a fresh one.
        known = recorded_checksum(tensor)
        return name, checksum_of(self._held[name][1]) if known is None else known

    def _by_bytes(self, tensor: AnyTensor) -> tuple[str, int] | None:
        values = resolve(tensor)
        for name in self._candidates(values):
            if (checksum := _checksum_if_same(self._held[name][1], values)) is not None:
                return name, checksum
        return None

    def _candidates(self, values: Tensor) -> Iterator[str]:
        """At most two, however many tensors begin alike."""
        info, sample = info_of(values), next(stored_chunks(values))[:_SAMPLE_BYTES].tobytes()
        if info not in self._by_sample:
            self._by_sample[info] = defaultdict(list)
            for name in reversed(self._alike[info]):
                source, offset, size, *_ = self._held[name][1]
                self._by_sample[info][source.read(offset, min(size, _SAMPLE_BYTES)).tobytes()].append(name)
        yield from self._first_free(names := self._by_sample[info].get(sample, []))
        if len(names) < 2:
            return
        if (info, sample) not in self._by_checksum:
            self._by_checksum[info, sample] = defaultdict(list)
            for name in names:
                self._by_checksum[info, sample][checksum_of(self._held[name][1])].append(name)
        yield from self._first_free(self._by_checksum[info, sample].get(xxh3_of(stored_chunks(values)), []))

    def _first_free(self, names: list[str]) -> list[str]:
        while names and names[-1] in self._taken:
            names.pop()
        return names[-1:]


def _checksum_if_same(extent: Extent, values: Tensor) -> int | None:
    digest, offset = xxhash.xxh3_64(), extent.offset
    for chunk in stored_chunks(values):
        if not are_equal(chunk, extent.source.read(offset, chunk.size)):
            return None
        digest.update(chunk.data)
        offset += chunk.size
    return digest.intdigest()
