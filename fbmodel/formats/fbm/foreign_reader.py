"""Find what an overlay borrows from a base of another format, and hold it to the overlay's checksums."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import xxhash

from fbmodel.errors import UnsupportedFormatError
from fbmodel.formats.fbm.foreign import checksum_of, foreign_tensors, is_foreign
from fbmodel.formats.fbm.tensor_store import TensorStore
from fbmodel.storage import Bytes, InputFile
from fbmodel.storage.checksum_state import ChecksumTable
from fbmodel.storage.extents import Extent
from fbmodel.storage.sharing import share_with_checksums

Place = tuple[InputFile, int]


def attach_foreign(store: TensorStore, tensors: Sequence[int], base: InputFile) -> None:
    index = store.index
    if not is_foreign(base):
        raise UnsupportedFormatError(f"{index.name}: its base {base.name} is neither safetensors nor GGUF")
    if not store.interleaved_layouts().keys().isdisjoint(tensors):
        raise index.corrupt("a tensor that is borrowed from another format is interleaved")
    names = _names(store)
    places = _by_offset(store, tensors, base) or _by_name(store, tensors, names, base)
    store.bases = store.base_files = files = (base, *base.siblings)
    positions = {file: position for position, file in enumerate(files)}
    records = index.vector("tensors").take(tensors)[["size", "checksum"]].tolist()
    by_file = defaultdict[InputFile, list[tuple[int, int, int, str]]](list)
    for tensor, name, (file, offset), (size, checksum) in zip(tensors, names, places, records, strict=True):
        file.check_range(offset, size)
        store.borrowed[tensor] = positions[file], offset
        by_file[file].append((offset, offset + size, checksum, name))
    for file, rows in by_file.items():
        starts, ends, checksums, own_names = map(list, zip(*sorted(rows), strict=True))
        columns = np.array([starts, ends, checksums], np.uint64)
        if (columns[0, 1:] < columns[1, :-1]).any():
            raise index.corrupt("two of its tensors borrow the same bytes")
        name_at = functools.partial(_label, dict(zip(starts, own_names, strict=True)))
        table = ChecksumTable(starts, ends, checksums, xxhash.xxh3_64_intdigest, name_at)
        share_with_checksums(file, table, xxhash.xxh3_128_digest(columns.tobytes()))


def check_names(store: TensorStore) -> None:
    """A load that went by offsets has not looked at them."""
    if (headers := store.index.span("base_headers")[1]) > 1:
        raise store.index.corrupt("records several headers for one base")
    if headers and not (base := store.bases[0]).siblings:
        places = _by_name(store, list(store.borrowed), _names(store), base)
        if places != [(base, offset) for _, offset in store.borrowed.values()]:
            raise store.index.corrupt("the offsets of what it borrows do not match the names")


def _names(store: TensorStore) -> list[str]:
    index = store.index
    if index.span("borrowed_names")[1] != index.span("borrowed")[1]:
        raise index.corrupt("its borrowed tensors and their names differ in number")
    return index.strings.texts(index.vector("borrowed_names"))


def _by_offset(store: TensorStore, tensors: Sequence[int], base: InputFile) -> list[Place] | None:
    """If its header is still the one that the writer saw. Parsing a vocabulary takes far longer than this."""
    index = store.index
    if not index.span("base_headers")[1]:
        return None
    size, checksum = index.vector("base_headers")[0].tolist()
    if size > min(base.size, index.limits.max_index_bytes) or checksum_of(Extent(base, 0, size)) != checksum:
        return None
    offsets = index.vector("tensors")["offset"].take(tensors).tolist()
    if min(offsets) < size:
        raise index.corrupt("a borrowed tensor lies in the header of its base")
    return [(base, offset) for offset in offsets]


def _by_name(store: TensorStore, tensors: Sequence[int], names: list[str], base: InputFile) -> list[Place]:
    held, places = foreign_tensors(base, store.index.limits), []
    for tensor, name in zip(tensors, names, strict=True):
        if name not in held or held[name][0] != store.declared_info(tensor):
            raise store.lacking(tensor, base.name)
        places.append((held[name][1].source, held[name][1].offset))
    return places


def _label(names: dict[int, str], file: str, data: Bytes, start: int) -> str:
    """Many overlays may share these checksums, so it names none of them."""
    return f"tensor {names[start][:200]!r}, which an overlay borrows,"
