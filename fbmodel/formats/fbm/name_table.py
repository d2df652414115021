"""A file's tensors by name."""

import struct
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from fbmodel.formats.fbm.index import Index
from fbmodel.formats.fbm.tensor_store import TensorStore
from fbmodel.ir.tensor_map import TensorMap
from fbmodel.ir.tensors import AnyTensor, LazyTensor, Tensor, TensorInfo

_U32 = struct.Struct("<I").unpack_from
_NAME = struct.Struct("<II")
# More equal hashes than this were put there on purpose, and a dict is then the quicker way.
_MOST_COLLISIONS = 8


def name_hashes(encoded_names: Iterable[bytes]) -> NDArray[np.uint32]:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, encoded_names), np.uint64).astype(np.uint32)


class NameTable(TensorMap):
    """One lookup decodes one name. Listing the names decodes them all, and later lookups use that."""

    __slots__ = ("_count", "_ids", "_index", "_start", "store")

    def __init__(self, index: Index, verify: bool) -> None:
        self._index = index
        self.store = TensorStore(index, verify)
        self._start, self._count = index.span("names")
        if self._count > index.limits.max_tensors:
            index.check_limit("max_tensors", self._count, "the number of tensor names")
        self._ids: dict[str, int] | None = None

    def entry(self, name: str) -> AnyTensor:
        self.store.confirm_if_due()
        return self.store.entry(self._find(name) if self._ids is None else self._ids[name])

    def __getitem__(self, name: str) -> Tensor:
        self.store.confirm_if_due()
        entry = self.store.entry(self._find(name) if self._ids is None else self._ids[name])
        return entry.read() if isinstance(entry, LazyTensor) else entry

    def info(self, name: str) -> TensorInfo:
        self.store.confirm_if_due()
        return self.store.info(self._find(name) if self._ids is None else self._ids[name])

    def entries(self) -> Iterable[tuple[str, AnyTensor]]:
        ids = self.ids()
        return zip(ids, map(self.store.all_entries().__getitem__, ids.values()), strict=True)

    def ids(self) -> dict[str, int]:
        self.store.confirm_if_due()
        if self._ids is None:
            index, names = self._index, self._index.vector("names")
            self.store.check_placement()
            ids = dict(zip(index.strings.texts(names["name"]), names["tensor"].tolist(), strict=True))
            if len(ids) != self._count:
                raise index.corrupt("two tensors have the same name")
            if ids and names["tensor"].max() >= self.store.count:
                raise index.corrupt("a name refers to a tensor that does not exist")
            self._ids = ids
        return self._ids

    def __iter__(self) -> Iterator[str]:
        return iter(self.ids())

    def __len__(self) -> int:
        return self._count

    def _find(self, name: Any) -> int:
        try:
            encoded = name.encode()
        except (AttributeError, UnicodeEncodeError):
            raise KeyError(name) from None
        index = self._index
        hashes_start, hash_count = index.span("name_hashes")
        order_start, order_count = index.span("name_order")
        if not hash_count == order_count == self._count:
            raise index.corrupt("the name index does not match the names")
        hashes = index.memory[hashes_start : hashes_start + 4 * hash_count].cast("I")
        wanted = xxhash.xxh3_64_intdigest(encoded) & 0xFFFFFFFF
        first = bisect_left(hashes, wanted)
        for place in range(first, first + _MOST_COLLISIONS):
            if place == hash_count or hashes[place] != wanted:
                raise KeyError(name)
            position = _U32(index.memory, order_start + 4 * place)[0]
            if position >= self._count:
                raise index.corrupt("the name index does not match the names")
            string, tensor = _NAME.unpack_from(index.memory, self._start + _NAME.size * position)
            if index.strings.raw(string) == encoded:
                return int(tensor)
        return self.ids()[name]
