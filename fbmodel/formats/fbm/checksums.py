"""A file's checksums, read from its bytes alone, since a view can outlive the model that it came from."""

import numpy as np
import xxhash

from fbmodel.formats.fbm.header import BASE, HEADER_END
from fbmodel.formats.fbm.index import Index
from fbmodel.formats.fbm.tensor_store import TensorStore, label
from fbmodel.options import NO_LIMITS
from fbmodel.storage import Bytes, InputFile
from fbmodel.storage.checksum_state import ChecksumTable
from fbmodel.storage.input import named_buffer


def watch_checksums(source: InputFile) -> None:
    source.watch.checksum_source = _list_checksums, source.head[:HEADER_END]


def _list_checksums(name: str, data: Bytes) -> ChecksumTable:
    store = _store(name, data)
    store.check_placement()
    records = store.own_records()
    records = records[records["size"] > 0]
    starts, sizes = records["offset"], records["size"]
    columns = starts.tolist(), (starts + sizes).tolist(), records["checksum"].tolist()
    return ChecksumTable(*columns, xxhash.xxh3_64_intdigest, _label_at)


def _label_at(name: str, data: Bytes, start: int) -> str:
    store = _store(name, data)
    records = store.index.vector("tensors")
    found = np.flatnonzero((records["offset"] == start) & (records["size"] > 0)).tolist()
    return label(store.index, next(tensor for tensor in found if tensor not in store.borrowed))


def _store(name: str, data: Bytes) -> TensorStore:
    store = TensorStore(Index(named_buffer(name, data), NO_LIMITS), verify=False)
    if store.index.header.required_features & BASE:
        store.borrowed = dict.fromkeys(store.index.vector("borrowed")["tensor"].tolist(), (0, 0))
    return store
