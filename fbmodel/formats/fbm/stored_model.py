"""A model whose parts are decoded from its file when first used."""

import functools
from collections.abc import Callable
from typing import Any

from fbmodel.errors import ValidationError
from fbmodel.formats.fbm.header import MAX_INLINE_LITERAL, NONE
from fbmodel.formats.fbm.stored_tensors import StoredTensors
from fbmodel.formats.fbm.tensor_store import TensorStore
from fbmodel.ir.lazy_dict import Deferred, LazyDict
from fbmodel.ir.literals import decode_literal
from fbmodel.ir.model import Model, ModelTensors
from fbmodel.ir.tensor_map import TensorMap


class StoredModel(Model):
    def __init__(self, tensors: StoredTensors) -> None:
        self._stored = tensors
        self._has_modules = tensors.store.index.span("modules")[1] > 0

    def __getattr__(self, name: str) -> Any:
        if name not in _DECODERS:
            raise AttributeError(f"'Model' object has no attribute {name!r}")
        # If threads race, all end with the first one's result. A lock could be left held by a fork.
        return vars(self).setdefault(name, _DECODERS[name](self._stored))

    @property
    def tensors(self) -> TensorMap:
        return ModelTensors(self) if self._has_modules else self._stored

    def replace(self, **changes: Any) -> Model:
        if changes or _DECODERS.keys() & vars(self).keys():
            return super().replace(**changes)
        return StoredModel(self._stored)

    def _named_tensors(self) -> TensorMap | None:
        return self._stored if self._decoded_program() is None else None


def deferred_literals(store: TensorStore, field: str) -> list[Deferred]:
    index = store.index
    rows = index.rows(field)
    check_used_once(store, [tensor for _, tensor in rows if tensor != NONE])
    literals = []
    for text, tensor in rows:
        size = len(index.strings.raw(text)) if tensor == NONE else store.info(tensor).nbytes
        if tensor == NONE and size > MAX_INLINE_LITERAL:
            raise index.corrupt("a long value lies inside the index")
        literals.append(Deferred(functools.partial(_literal, store, text, tensor), size))
    return literals


def check_used_once(store: TensorStore, tensors: list[int]) -> None:
    """Each blob is copied when it is read, so sharing one would multiply a file's size in memory."""
    if tensors:
        store.check_placement()
    if len(set(tensors)) != len(tensors):
        raise store.index.corrupt("two assets or values share their bytes")


def _literal(store: TensorStore, text: int, tensor: int) -> Any:
    index = store.index
    try:
        return decode_literal(index.strings.raw(text) if tensor == NONE else store.blob(tensor), index.limits)
    except ValidationError as error:
        raise index.corrupt(f"a metadata or attribute value is {error}") from None


def _metadata(tensors: StoredTensors) -> LazyDict[Any]:
    store = tensors.store
    return _keyed(store, store.index.rows("metadata_keys"), deferred_literals(store, "metadata_values"))


def _assets(tensors: StoredTensors) -> LazyDict[bytes]:
    store = tensors.store
    rows = store.index.rows("assets")
    check_used_once(store, [tensor for _, tensor in rows])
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


def _program(tensors: StoredTensors) -> Any:
    from fbmodel.formats.fbm.program_reader import ProgramReader

    return ProgramReader(tensors).program()


_DECODERS: dict[str, Callable[[StoredTensors], Any]] = {
    "_program": _program,
    "_metadata": _metadata,
    "_assets": _assets,
}
