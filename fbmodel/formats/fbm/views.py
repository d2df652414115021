"""Tell the tensors that still lie in a base, which a save then need not compare with it."""

from collections.abc import Sequence

import numpy as np
import xxhash

from fbmodel.formats.fbm.header import has_magic
from fbmodel.ir.stored import StoredTensor, extent_among
from fbmodel.ir.tensors import AnyTensor, PackedTensor
from fbmodel.storage import InputFile
from fbmodel.storage.extents import Extent
from fbmodel.storage.in_use import checked, span_in, use_under_way
from fbmodel.storage.input import FileIdentity
from fbmodel.storage.paths import is_same_place
from fbmodel.storage.watch import buffer_behind


class ViewFinder:
    """`files` are the base's. A view may be of any mapping of one, or of one of `loaded`, the model's own."""

    def __init__(self, files: Sequence[InputFile], loaded: Sequence[InputFile]) -> None:
        self._files = files
        self._by_identity = {file.identity: file for file in files if file.identity}
        self._twins: dict[InputFile, InputFile | None] = {}
        self._loaded = [own for own in loaded if self._twin(own)]

    def extent_of(self, tensor: AnyTensor) -> Extent | None:
        """Its place in one of `files`."""
        extent = tensor.extent if isinstance(tensor, StoredTensor) else self._mapped(tensor)
        if extent is None and (extent := extent_among(self._loaded, tensor)) is None:
            return None
        twin = self._twin(extent.source)
        return extent._replace(source=twin) if twin and extent.size else None

    def _mapped(self, tensor: AnyTensor) -> Extent | None:
        data = tensor.data if isinstance(tensor, PackedTensor) else tensor
        if not isinstance(data, np.ndarray) or not (data.flags.c_contiguous and data.dtype.isnative):
            return None
        if (found := buffer_behind(data)) is None or (watch := found[1]).status is None or watch.is_writable:
            return None
        if (file := self._by_identity.get(FileIdentity.of(watch.status))) is None:
            return None
        if use := use_under_way():
            use.hold(watch)
        return Extent(file, watch.start + span_in(found[0], data)[0], data.nbytes)

    def _twin(self, own: InputFile) -> InputFile | None:
        if own not in self._twins:
            same = (file for file in self._files if own is file or _is_same_state(own, file))
            self._twins[own] = None if own.mode == "cow" else next(same, None)
        return self._twins[own]


def recorded_checksum(tensor: AnyTensor) -> int | None:
    """For one that lies in a file: the checksum that it was loaded with, if there is one."""
    if isinstance(tensor, StoredTensor):
        checksum = tensor.extent.checksum
        return checksum.value if checksum and checksum.hasher is xxhash.xxh3_64 else None
    data = tensor.data if isinstance(tensor, PackedTensor) else tensor
    assert isinstance(data, np.ndarray)
    if (found := buffer_behind(data)) and (checksums := found[1].checksums):
        table, (start, end) = checksums.table(found[0]), span_in(found[0], data)
        for position in table.covering(start, end):
            if (table.starts[position], table.ends[position]) == (start, end):
                return table.values[position]
        checked(data)
    return None


def _is_same_state(first: InputFile, second: InputFile) -> bool:
    if first.identity != second.identity or not is_same_place(first.place, second.place):
        return False
    version = getattr(first, "version", None)
    is_dated = first.identity is not None or bool(version and version == getattr(second, "version", None))
    # An .fbm file's first bytes hold the checksum of its index.
    return (is_dated or has_magic(first)) and first.head == second.head
