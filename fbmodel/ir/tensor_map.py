"""Tensors by name, read on access."""

from abc import abstractmethod
from collections.abc import ItemsView, Iterable, Iterator, Mapping, ValuesView
from typing import TYPE_CHECKING, Any

from fbmodel.errors import ValidationError
from fbmodel.ir.tensors import AnyTensor, LazyTensor, Tensor, TensorInfo, as_tensor, info_of, resolve

if TYPE_CHECKING:
    from fbmodel.ir.slicing import TensorSlice


class TensorMap(Mapping[str, Tensor]):
    """A read-only mapping of names to arrays, or to a `PackedTensor` where numpy has no view."""

    __slots__ = ()

    @abstractmethod
    def entry(self, name: str) -> AnyTensor:
        """The tensor as it is held, which is a `LazyTensor` if getting it would read data."""

    def entries(self) -> Iterable[tuple[str, AnyTensor]]:
        return ((name, self.entry(name)) for name in self)

    def info(self, name: str) -> TensorInfo:
        """Dtype, shape and stored size. Touches no data."""
        return info_of(self.entry(name))

    def slice(self, name: str) -> "TensorSlice":
        """Index the result to get part of a tensor: a view where possible, and of a remote one only that."""
        from fbmodel.ir.slicing import TensorSlice  # Opening a file need not wait for it.

        return TensorSlice(self.entry(name))

    def __getitem__(self, name: str) -> Tensor:
        return resolve(self.entry(name))

    def __contains__(self, name: Any) -> bool:
        try:
            self.entry(name)
        except KeyError:
            return False
        return True

    def items(self) -> ItemsView[str, Tensor]:
        """The names with their tensors, each of which is read as it is reached."""
        return _Items(self)

    def values(self) -> ValuesView[Tensor]:
        """The tensors, each of which is read as it is reached."""
        return _Values(self)

    def __repr__(self) -> str:
        return f"<{len(self):,} tensors>"


# These go through `entries`, which a file answers in bulk, rather than look up each name.


class _Items(ItemsView[str, Tensor]):
    _mapping: TensorMap

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for name, entry in self._mapping.entries():
            yield name, entry.read() if isinstance(entry, LazyTensor) else entry


class _Values(ValuesView[Tensor]):
    _mapping: TensorMap

    def __iter__(self) -> Iterator[Tensor]:
        return (e.read() if isinstance(e, LazyTensor) else e for _, e in self._mapping.entries())


class TensorDict(TensorMap):
    """Tensors that a caller or a codec supplies."""

    __slots__ = ("_entries",)

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self._entries: dict[str, AnyTensor] = {}
        for name, value in tensors.entries() if isinstance(tensors, TensorMap) else tensors.items():
            if not isinstance(name, str):
                raise ValidationError(f"tensor names must be strings, and {name!r} is not")
            try:
                self._entries[name] = as_tensor(value)
            except ValidationError as error:
                raise ValidationError(f"tensor {name!r}: {error}") from None

    def entry(self, name: str) -> AnyTensor:
        return self._entries[name]

    def entries(self) -> Iterable[tuple[str, AnyTensor]]:
        return self._entries.items()

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
