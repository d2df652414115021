"""Metadata, assets and attribute values, each decoded when it is asked for."""

import functools
from typing import Any

from fbmodel.errors import ValidationError
from fbmodel.formats.fbm.header import MAX_INLINE_LITERAL, NONE
from fbmodel.formats.fbm.tensor_store import TensorStore
from fbmodel.ir.lazy_dict import Deferred, LazyDict
from fbmodel.ir.literals import decode_literal


def deferred_literals(store: TensorStore, field: str) -> list[Deferred]:
    index = store.index
    rows = index.rows(field)
    _check_used_once(store, [tensor for _, tensor in rows if tensor != NONE])
    literals = []
    for text, tensor in rows:
        size = len(index.strings.raw(text)) if tensor == NONE else store.info(tensor).nbytes
        if tensor == NONE and size > MAX_INLINE_LITERAL:
            raise index.corrupt("a long value lies inside the index")
        literals.append(Deferred(functools.partial(_literal, store, text, tensor), size))
    return literals


def _check_used_once(store: TensorStore, tensors: list[int]) -> None:
    """Each blob is copied when it is read, so sharing one would multiply a file's size in memory."""
    if tensors:
        store.check_placement()
    if len(set(tensors)) != len(tensors):
        raise store.index.corrupt("two assets or values share their bytes")


def _literal(store: TensorStore, text: int, tensor: int) -> Any:
    index = store.index
    with index.in_use():
        stored = index.strings.raw(text) if tensor == NONE else store.blob(tensor)
    try:
        return decode_literal(stored, index.limits)
    except ValidationError as error:
        raise index.corrupt(f"a metadata or attribute value is {error}") from None


def read_metadata(store: TensorStore) -> LazyDict[Any]:
    return _keyed(store, store.index.rows("metadata_keys"), deferred_literals(store, "metadata_values"))


def read_assets(store: TensorStore) -> LazyDict[bytes]:
    rows = store.index.rows("assets")
    _check_used_once(store, [tensor for _, tensor in rows])
    blobs = [Deferred(functools.partial(store.blob, tensor), store.info(tensor).nbytes) for _, tensor in rows]
    return _keyed(store, [name for name, _ in rows], blobs)


def _keyed(store: TensorStore, keys: list[int], values: list[Deferred]) -> LazyDict[Any]:
    index, items = store.index, {}
    if keys:
        index.strings.check_offsets()
    for key, value in zip(keys, values, strict=False):
        if (name := index.strings.text(key)) in items:
            raise index.corrupt(f"the metadata key or asset name {name[:200]!r} appears twice")
        items[name] = value
    if len(keys) != len(values):
        raise index.corrupt("the metadata's keys and values differ in number")
    return LazyDict(items)
