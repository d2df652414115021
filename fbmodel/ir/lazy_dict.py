"""The mapping behind a model's metadata and assets."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from fbmodel.errors import ValidationError
from fbmodel.ir.literals import encode_literal

T = TypeVar("T")


class Deferred(NamedTuple):
    """A value of a `LazyDict` that `load` produces from `nbytes` stored bytes."""

    load: Callable[[], Any]
    nbytes: int


class LazyDict(MutableMapping[str, T], Generic[T]):
    """A dict that reads each value when it is first asked for. A model's metadata and its assets are such."""

    def __init__(self, items: Mapping[str, Any] | None = None) -> None:
        self._items: dict[str, Any] = {}
        self._loaded: dict[str, T] = {}
        self._assigned = False
        if isinstance(items, LazyDict):
            self._items = items._items | items._edited_in_place()
        elif items:
            self.update(items)
            self._assigned = False

    @property
    def modified(self) -> bool:
        return self._assigned or bool(self._edited_in_place())

    def nbytes(self, key: str) -> int:
        """The size of an asset, or of a value in its stored form. Reads nothing from a file."""
        item = self._items[key]
        if isinstance(item, Deferred):
            return item.nbytes
        return len(item if isinstance(item, bytes) else encode_literal(item))

    def _edited_in_place(self) -> dict[str, T]:
        return {
            key: value
            for key, value in list(self._loaded.items())
            if isinstance(value, list | dict | tuple | np.ndarray)
            and encode_literal(value) != encode_literal(self._items[key].load())
        }

    def __getitem__(self, key: str) -> T:
        item = self._items[key]
        if not isinstance(item, Deferred):
            return item  # type: ignore[no-any-return]
        if key not in self._loaded:
            self._loaded.setdefault(key, item.load())
        return self._loaded[key]

    def __setitem__(self, key: str, value: T) -> None:
        if not isinstance(key, str):
            raise ValidationError(f"metadata and asset names must be strings, and {key!r} is not")
        self._items[key] = value
        self._loaded.pop(key, None)
        self._assigned = True

    def __delitem__(self, key: str) -> None:
        del self._items[key]
        self._loaded.pop(key, None)
        self._assigned = True

    def __contains__(self, key: object) -> bool:
        return key in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        shown = (
            f"{key!r}: {self[key]!r}" if self.nbytes(key) <= 80 else f"{key!r}: <{self.nbytes(key):,} bytes>"
            for key in self
        )
        return "{" + ", ".join(shown) + "}"
