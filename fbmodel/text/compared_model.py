"""The two models of a comparison."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fbmodel.api import load
from fbmodel.errors import ValidationError
from fbmodel.ir.model import Model
from fbmodel.options import Limits
from fbmodel.runtime.compiling import compile_in_memory, compile_model
from fbmodel.runtime.executable import Executable
from fbmodel.runtime.request import CompileRequest
from fbmodel.serializer.result import LoadResult
from fbmodel.storage import Source
from fbmodel.text.decoding import DecodingState
from fbmodel.text.model import TextModel
from fbmodel.text.settings import Medium, Settings, built_task
from fbmodel.text.tokenizing import Tokenizer

Comparable = Source | LoadResult | Model | TextModel


class ComparedModel:
    """`name` is for a model that has no file."""

    def __init__(self, given: Comparable, name: str, limits: Limits) -> None:
        self.limits = limits
        self._given = (
            given if isinstance(given, LoadResult | Model | TextModel) else load(given, limits=limits)
        )
        if isinstance(self._given, TextModel):
            self.model, self.name = self._given._settings.model, self._given._settings.name
        elif isinstance(self._given, LoadResult):
            self.model, self.name = self._given.model, self._given._name
        else:
            self.model, self.name = self._given, name
        self.task = built_task(self.model)

    @functools.cached_property
    def settings(self) -> Settings:
        return Settings(self.model, self.name, self.task.medium if self.task else Medium.TEXT)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """It cuts no text."""
        return Tokenizer(self.settings, truncates=False)

    @functools.cached_property
    def text_model(self) -> TextModel:
        given = self._given
        return given if isinstance(given, TextModel) else TextModel._compiled_by(self.settings, self.compiled)

    def compiled(self, method: str = "forward", changed: Model | None = None) -> Executable:
        # As in a server, two models take turns, so the threads of one must not spin while the other runs.
        request = CompileRequest.of(method=method)._replace(is_served=True)
        if not isinstance(self._given, LoadResult):
            return compile_in_memory(changed or self.model, request, self.limits)
        model, origin = self._given.model, self._given.origin
        if changed is None:
            return compile_model(model, origin, request)
        origin.download()
        with origin.in_use(trusting=not origin.config.verify):
            return compile_in_memory(changed, request, origin.config.limits)

    def decoding(self, decoder: Executable, context: dict[str, Any], longest: int) -> DecodingState:
        in_place = self.settings.get("text.cache_in_place", bool, False)
        return DecodingState(decoder, context, in_place=in_place, longest=longest)

    def finite(self, answer: NDArray[Any]) -> NDArray[np.float64]:
        if not np.isfinite(wide := answer.astype(np.float64)).all():
            raise ValidationError(f"{self.name}: gives numbers that are not finite")
        return wide


class ModelPair(NamedTuple):
    reference: ComparedModel
    other: ComparedModel

    def window(self, most: int = 512) -> int:
        """In tokens, so that neither model cuts a text."""
        return min(most, *(side.settings.max_length for side in self))

    def incomparable(self, difference: str) -> ValidationError:
        names = f"{self.reference.name} and {self.other.name}"
        return ValidationError(f"cannot compare the answers of {names}: {difference}")
