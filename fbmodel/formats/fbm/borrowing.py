"""Choose the tensors that a new file leaves in its bases."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

import xxhash

from fbmodel.formats.fbm.hashing_thread import HashingThread
from fbmodel.formats.fbm.layout_generated import BaseKind
from fbmodel.formats.fbm.tensor_content import TensorContent, ids_by_content
from fbmodel.formats.fbm.tensor_store import TensorStore
from fbmodel.formats.fbm.tensor_table import BorrowedTensor, TensorTable
from fbmodel.formats.fbm.views import ViewFinder, recorded_checksum
from fbmodel.formats.progress import ProgressMeter
from fbmodel.ir.stored import bytes_in_layout, extent_among
from fbmodel.ir.tensors import AnyTensor, Tensor, info_of, resolve, stored_chunks
from fbmodel.storage import InputFile
from fbmodel.storage.extents import Extent, Interleaving, Layout, xxh3_of
from fbmodel.storage.in_use import checked
from fbmodel.storage.mapping import are_equal

# Smaller assets and metadata values are copied, so that the base's can be edited. A vocabulary is borrowed.
_LEAST_BORROWED_BLOB = 64 << 10


class Borrower(Protocol):
    kind: int
    paths: Sequence[str]
    headers: Sequence[tuple[int, int]]

    def borrow(self, table: TensorTable, model_tensors: int, meter: ProgressMeter) -> None:
        """Fill in `table.borrowed`. Its first `model_tensors` are the model's, and the rest only plans'.

        `meter` is for one that has to read all that it borrows.
        """


class FileBorrower:
    """For a cache entry: the weights that already lie in `files` just as the engine reads them."""

    kind = BaseKind.BYTES
    headers: Sequence[tuple[int, int]] = ()

    def __init__(self, files: Sequence[InputFile]) -> None:
        self._files = files
        self.paths: Sequence[str] = [file.path or file.name for file in files]

    def borrow(self, table: TensorTable, model_tensors: int, meter: ProgressMeter) -> None:
        for position, interleaving in table.layouts.items():
            tensor = table.tensors[position]
            extent = extent_among(self._files, tensor)
            if (
                extent
                and extent.layout == Layout(interleaving=interleaving)
                and not extent.offset % info_of(tensor).dtype._word_bytes
            ):
                checksum = xxhash.xxh3_64_intdigest(checked(extent.read(verify=False)).data)
                base = self._files.index(extent.source)
                table.borrowed[position] = BorrowedTensor(base, extent.offset, checksum)


class ModelBorrower:
    """For an overlay: the model's tensors that `base` has, under any name.

    Nothing of a plan's own is borrowed, since preparing the base again would take it away. Afterwards,
    `in_other_layout` counts the bytes that the base has, but not as a plan needs them.
    """

    kind = BaseKind.MODEL
    headers: Sequence[tuple[int, int]] = ()

    def __init__(self, base: TensorStore, path: str, views: ViewFinder) -> None:
        base.check_shapes()
        self.paths: Sequence[str] = [path]
        self.borrowed_bytes = self.in_other_layout = 0
        self._base, self._views, self._ids = base, views, ids_by_content(base)
        index = base.index
        self._places = [(index.source, offset) for offset in index.vector("tensors")["offset"].tolist()]
        for tensor, (position, offset) in base.borrowed.items():
            self._places[tensor] = base.bases[position], offset
        blobs = {
            *index.vector("assets")["tensor"].tolist(),
            *index.vector("metadata_values")["tensor"].tolist(),
        }
        for content, ids in self._ids.items():
            if content.size < _LEAST_BORROWED_BLOB and not blobs.isdisjoint(ids):
                ids.clear()  # These may be edited away.
        contents = {t: content for content, ids in self._ids.items() if content.size for t in ids}
        self._at = {self._places[tensor]: content for tensor, content in contents.items()}
        self._checks: list[Future[None]] = []
        # By dtype and shape, and then by layout: the base's tensors, with the first one last.
        self._alike: dict[object, dict[Interleaving | None, list[TensorContent]]] = defaultdict(dict)
        for _, content in sorted(contents.items(), reverse=True):
            self._alike[content.dtype, content.shape].setdefault(content.interleaving, []).append(content)

    def borrow(self, table: TensorTable, model_tensors: int, meter: ProgressMeter) -> None:
        with contextlib.closing(HashingThread()) as self._hasher:
            for position in range(model_tensors):
                self._offer(table, position)
        for check in self._checks:
            check.result()

    def _offer(self, table: TensorTable, position: int) -> None:
        dtype, shape, nbytes = info_of(tensor := table.tensors[position])
        alike = self._alike.get((dtype.value, shape))
        if not alike or (position in table.blobs and nbytes < _LEAST_BORROWED_BLOB):
            return
        content = self._by_place(tensor)
        if content is None:
            values, wanted = resolve(tensor), table.layouts.get(position)
            layouts = sorted(alike, key=lambda interleaving: interleaving != wanted)
            content = next(filter(None, (self._by_bytes(values, k, alike[k]) for k in layouts)), None)
        if content is None:
            return
        if table.layouts.setdefault(position, content.interleaving) == content.interleaving:
            self._ids[content].pop()
            table.borrowed[position] = BorrowedTensor(0, 0, content.checksum)
            self.borrowed_bytes += nbytes
        else:
            self.in_other_layout += nbytes

    def _next_place(self, content: TensorContent) -> tuple[InputFile, int] | None:
        """Where a reader will look for the next borrowed tensor with this content."""
        return self._places[ids[-1]] if (ids := self._ids.get(content)) else None

    def _by_place(self, tensor: AnyTensor) -> TensorContent | None:
        """A tensor that is still a view of the base need not be read."""
        extent = self._views.extent_of(tensor)
        if extent is None or (content := self._at.get(extent[:2])) is None:
            return None
        dtype, shape, _ = info_of(tensor)
        is_same = content[:4] == (dtype.value, shape, extent.layout.interleaving, extent.size)
        if not is_same or self._next_place(content) != extent[:2]:
            return None
        # A file of another format may have changed since the base recorded what it borrows from it.
        is_vouched_for = extent.source is self._base.index.source
        return content if is_vouched_for or recorded_checksum(tensor) == content.checksum else None

    def _by_bytes(
        self, tensor: Tensor, interleaving: Interleaving | None, alike: list[TensorContent]
    ) -> TensorContent | None:
        stored = bytes_in_layout(tensor, interleaving) if interleaving else tensor
        # A fine-tune tends to keep its base's order, and comparing then need not wait for a checksum.
        is_local = self._base.index.source.buffer is not None
        if alike and is_local and self._holds(likely := alike.pop(), stored):
            self._check(self._base.extent(self._ids[likely][-1]))
            return likely
        (dtype, shape, _), checksum = info_of(tensor), xxh3_of(stored_chunks(stored))
        content = TensorContent(dtype.value, shape, interleaving, info_of(stored).nbytes, checksum)
        return content if self._holds(content, stored) else None

    def _check(self, extent: Extent) -> None:
        """Else the overlay would record the checksum of other bytes, and get those if the base is mended."""
        if checking := self._hasher.start(extent.size, extent.check):
            self._checks.append(checking)

    def _holds(self, content: TensorContent, stored: Tensor) -> bool:
        """Whether the base has these very bytes there, since a checksum can be forged."""
        if (place := self._next_place(content)) is None or content.size != info_of(stored).nbytes:
            return False
        file, offset = place
        for chunk in stored_chunks(stored):
            if not are_equal(chunk, file.read(offset, chunk.size)):
                return False
            offset += chunk.size
        return True
