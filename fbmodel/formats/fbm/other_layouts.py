"""Preparing a base interleaves its convolutions. An overlay still finds what it borrowed, in any order."""

from collections import defaultdict

import xxhash

from fbmodel.formats.fbm.tensor_content import TensorContent
from fbmodel.formats.fbm.tensor_store import TensorStore
from fbmodel.ir.dtypes import DType
from fbmodel.ir.interleaving import interleaved_nbytes
from fbmodel.ir.stored import bytes_in_layout
from fbmodel.storage import InputFile
from fbmodel.storage.extents import Interleaving
from fbmodel.storage.input import named_buffer

# Those that fbmodel has ever written, and their most padding. Others would let an overlay demand any work.
_LAYOUTS = {None} | {
    Interleaving(n, inputs, axis) for n in (8, 16) for inputs, axis in ((n, 0), (n, 1), (1, 0))
}
_MOST_GROWTH = 32


class OtherLayouts:
    """A base's tensors in other layouts. `ids` has those that are still free, and loses what is taken."""

    def __init__(self, base: TensorStore, ids: dict[TensorContent, list[int]]) -> None:
        self._base, self._ids = base, ids
        self._by_shape = defaultdict[tuple[int, ...], list[TensorContent]](list)
        for content in ids:
            if content.dtype == DType.FLOAT32.value and len(content.shape) >= 2:
                self._by_shape[content.shape].append(content)
        # By shape and layout, and then by the checksum that they would have in it.
        self._hashed: dict[tuple[object, ...], dict[int, list[TensorContent]]] = {}

    def take(self, wanted: TensorContent) -> InputFile | None:
        """A copy in memory with those very bytes, if the base has them in another order."""
        shape, interleaving = wanted.shape, wanted.interleaving
        if wanted.dtype != DType.FLOAT32.value or interleaving not in _LAYOUTS or shape not in self._by_shape:
            return None
        if (shape, interleaving) not in self._hashed:
            found = self._hashed[shape, interleaving] = defaultdict(list)
            for held in self._by_shape[shape]:
                is_modest = (
                    not interleaving or interleaved_nbytes(shape, interleaving) <= _MOST_GROWTH * held.size
                )
                if held.interleaving != interleaving and self._ids[held] and is_modest:
                    data = bytes_in_layout(self._base.entry(self._ids[held][-1]), interleaving)
                    found[xxhash.xxh3_64_intdigest(data.data)].append(held)
        for held in self._hashed[shape, interleaving].get(wanted.checksum, ()):
            if self._ids[held]:
                data = bytes_in_layout(self._base.entry(self._ids[held].pop()), interleaving)
                return named_buffer(self._base.index.name, data)
        return None
