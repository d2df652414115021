"""Tensors by what they hold, which is how an overlay finds those of its base."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fbmodel.formats.fbm.tensor_store import TensorStore
from fbmodel.storage.extents import PLAIN, Interleaving


class TensorContent(NamedTuple):
    """What a file claims of a tensor. `dtype` is its number."""

    dtype: int
    shape: tuple[int, ...]
    interleaving: Interleaving | None
    size: int
    checksum: int


def contents_of(store: TensorStore, tensors: Sequence[int]) -> list[TensorContent]:
    layouts, shapes, contents = store.interleaved_layouts(), dict[tuple[int, int], tuple[int, ...]](), []
    records = store.index.vector("tensors").take(tensors).tolist()
    for tensor, (_, size, checksum, start, rank, dtype) in zip(tensors, records, strict=True):
        if (shape := shapes.get((start, rank))) is None:
            shape = shapes[start, rank] = store.shape(start, rank)
        contents.append(TensorContent(dtype, shape, layouts.get(tensor, PLAIN).interleaving, size, checksum))
    return contents


def ids_by_content(store: TensorStore) -> dict[TensorContent, list[int]]:
    """Each list is to be popped: a tensor serves once, or two that are only equal would come back tied."""
    store.check_placement()
    ids, backwards = defaultdict(list), range(store.count - 1, -1, -1)
    for tensor, content in zip(backwards, contents_of(store, backwards), strict=True):
        ids[content].append(tensor)
    return dict(ids)
