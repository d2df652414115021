"""Choose the tensors that a new file leaves in its bases."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np
import xxhash

from fbmodel.formats.fbm.holdings import Content, offsets_by_content
from fbmodel.formats.fbm.layout_generated import BaseKind
from fbmodel.formats.fbm.tensor_store import TensorStore
from fbmodel.formats.fbm.tensor_table import Loan, TensorTable
from fbmodel.ir.stored import bytes_in_layout, extent_among
from fbmodel.ir.tensors import AnyTensor, info_of, resolve, stored_chunks
from fbmodel.storage import Bytes, InputFile
from fbmodel.storage.extents import Blocking, Layout

# Smaller assets and metadata values are copied, so that they can be edited in the base. A vocabulary is lent.
_LEAST_LENT_BLOB_BYTES = 64 << 10
_COMPARED_WORDS = 1 << 16


class Lender(Protocol):
    kind: int
    paths: Sequence[str]

    def lend(self, table: TensorTable, model_tensors: int) -> None:
        """Fill in the table's loans. Its first `model_tensors` are the model's, and the rest only plans'."""


class FileLender:
    """For a cache entry: the weights that already lie in `files` just as the engine reads them."""

    kind = BaseKind.BYTES

    def __init__(self, files: Sequence[InputFile]) -> None:
        self._files = files
        self.paths: Sequence[str] = [file.place for file in files]

    def lend(self, table: TensorTable, model_tensors: int) -> None:
        for position, blocking in table.layouts.items():
            tensor = table.tensors[position]
            extent = extent_among(self._files, tensor)
            if (
                extent
                and extent.layout == Layout(blocking=blocking)
                and not extent.offset % info_of(tensor).dtype._word_bytes
            ):
                checksum = xxhash.xxh3_64_intdigest(extent.read(verify=False).data)
                table.loans[position] = Loan(self._files.index(extent.source), extent.offset, checksum)


class ModelLender:
    """For an overlay: the model's tensors that `base` has, under any name.

    Nothing of a plan's own is lent, since preparing the base again would take it away. Afterwards,
    `in_other_layout` counts the bytes that the base has, but not as a plan needs them.
    """

    kind = BaseKind.MODEL

    def __init__(self, base: TensorStore, path: str) -> None:
        base.check_shapes()
        self.paths: Sequence[str] = [path]
        self.lent = self.in_other_layout = 0
        self._file, self._offsets = base.index.source, offsets_by_content(base)
        self._at = {offset: c for c, offsets in self._offsets.items() if c.size for offset in offsets}
        self._layouts = defaultdict[tuple[int, tuple[int, ...]], dict[Blocking | None, None]](dict)
        for content in self._offsets:
            self._layouts[content.dtype, content.shape][content.blocking] = None

    def lend(self, table: TensorTable, model_tensors: int) -> None:
        for position, tensor in enumerate(table.tensors[:model_tensors]):
            dtype, shape, nbytes = info_of(tensor)
            if nbytes < (_LEAST_LENT_BLOB_BYTES if position in table.blobs else 1):
                continue
            layouts = list(self._layouts.get((dtype.value, shape), ()))
            if position in table.layouts:
                layouts.sort(key=lambda blocking: blocking != table.layouts[position])
            content = layouts and (self._by_place(tensor) or self._by_bytes(tensor, layouts))
            if not content:
                continue
            if table.layouts.setdefault(position, content.blocking) == content.blocking:
                self._offsets[content].pop()
                table.loans[position] = Loan(0, 0, content.checksum)
                self.lent += nbytes
            else:
                self.in_other_layout += nbytes

    def _by_place(self, tensor: AnyTensor) -> Content | None:
        """A tensor that is still a view of the base need not be read."""
        extent = extent_among([self._file], tensor) if self._file.mode != "cow" else None
        if extent is None or (content := self._at.get(extent.offset)) is None:
            return None
        dtype, shape, _ = info_of(tensor)
        is_same = content[:4] == (dtype.value, shape, extent.layout.blocking, extent.size)
        return content if is_same and self._offsets[content][-1:] == [extent.offset] else None

    def _by_bytes(self, tensor: AnyTensor, layouts: Iterable[Blocking | None]) -> Content | None:
        """A checksum, which anyone can forge, only finds the candidate that a reader will take."""
        (dtype, shape, _), values = info_of(tensor), resolve(tensor)
        for blocking in layouts:
            stored = bytes_in_layout(values, blocking) if blocking else values
            digest = xxhash.xxh3_64()
            for chunk in stored_chunks(stored):
                digest.update(chunk.data)
            content = Content(dtype.value, shape, blocking, info_of(stored).nbytes, digest.intdigest())
            if (offsets := self._offsets.get(content)) and self._holds(offsets[-1], stored_chunks(stored)):
                return content
        return None

    def _holds(self, offset: int, chunks: Iterable[Bytes]) -> bool:
        for chunk in chunks:
            if not _are_equal(chunk, self._file.read(offset, chunk.size)):
                return False
            offset += chunk.size
        return True


def _are_equal(first: Bytes, second: Bytes) -> bool:
    """By words, and in pieces whose results stay in the processor's cache."""
    whole = first.size - first.size % 8
    ours, theirs = first[:whole].view(np.uint64), second[:whole].view(np.uint64)
    pieces = (slice(start, start + _COMPARED_WORDS) for start in range(0, ours.size, _COMPARED_WORDS))
    return first[whole:].tobytes() == second[whole:].tobytes() and all(
        (ours[piece] == theirs[piece]).all() for piece in pieces
    )
