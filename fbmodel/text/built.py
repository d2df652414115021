"""What the models of text, pictures and speech share: a built file's settings, and its compiled methods."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from fbmodel.api import compile, load
from fbmodel.errors import ValidationError
from fbmodel.ir.model import Model
from fbmodel.runtime.executable import Executable
from fbmodel.serializer.result import LoadResult
from fbmodel.storage import Source
from fbmodel.text.settings import Medium, Settings, Task
from fbmodel.text.stepping.memory import KeyValueMemory

Compiled = Callable[[str], Executable]


def softmax(logits: NDArray[np.floating], axis: int) -> NDArray[Any]:
    powers = np.exp(logits - logits.max(axis=axis, keepdims=True))
    return np.asarray(powers / powers.sum(axis=axis, keepdims=True))


def activated(logits: NDArray[np.floating], activation: str) -> NDArray[Any]:
    if activation == "softmax":
        return softmax(logits, -1)
    return np.asarray(np.exp(-np.logaddexp(0, -logits))) if activation == "sigmoid" else logits


def by_label(labels: Sequence[str], scores: NDArray[Any]) -> dict[str, float]:
    """The likeliest first. Of two classes with one name, as ImageNet's cranes have, that one counts."""
    order, labelled = np.argsort(-scores, kind="stable"), dict[str, float]()
    for index, score in zip(order.tolist(), scores[order].tolist(), strict=True):
        labelled.setdefault(labels[index], score)
    return labelled


class FromStore:
    """The base of `ServedModel`, which lies in a higher layer."""

    def _built(self, medium: Medium) -> "BuiltModel":
        """The one that all callers of this version share."""
        raise NotImplementedError


class BuiltModel:
    _MEDIUM: ClassVar[Medium]
    # The public calls that each task has.
    _CALLS: ClassVar[Mapping[Task, tuple[str, ...]]]
    _settings: Settings
    _memory: KeyValueMemory | None = None

    def __init__(self, file: Source | LoadResult | Model | FromStore, threads: int | None = None) -> None:
        if isinstance(file, FromStore):
            if threads is not None or self._memory is not None:
                raise ValueError(
                    "a model from a store has the store's threads and memory; give those to the ModelStore"
                )
            vars(self).update(vars(file._built(self._MEDIUM)))
            return
        source = file if isinstance(file, LoadResult | Model) else load(file)
        model, name = (source, "the model") if isinstance(source, Model) else (source.model, source._name)
        self._settings = Settings(model, name, self._MEDIUM)
        self._set_up(lambda method: compile(source, method=method, threads=threads))

    @classmethod
    def _compiled_by(
        cls, settings: Settings, compiled: Compiled, memory: KeyValueMemory | None = None
    ) -> Self:
        model = cls.__new__(cls)
        model._settings, model._memory = settings, memory
        model._set_up(compiled)
        return model

    def _set_up(self, compiled: Compiled) -> None:
        raise NotImplementedError

    @property
    def task(self) -> str:
        """The task that the file was built for, by its name on the hub."""
        return self._settings.task.value

    def _require(self, call: str) -> None:
        if call not in (calls := self._CALLS[self._settings.task]):
            raise ValidationError(
                f"{self._settings.name}: was built for {self.task}, so it cannot {call}; "
                f"use {' or '.join(calls)}"
            )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._settings.name!r}: {self.task}>"
