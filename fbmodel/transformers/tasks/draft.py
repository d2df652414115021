"""The metadata and assets of a model that is being built, as a family of tasks sees them."""

import math
from typing import Any, NamedTuple, Protocol

from fbmodel.errors import ValidationError
from fbmodel.ir.model import Model
from fbmodel.text.settings import Task
from fbmodel.transformers import text_metadata
from fbmodel.transformers.checking import difference
from fbmodel.transformers.checkpoint import Checkpoint
from fbmodel.transformers.placeholders import Placeholders
from fbmodel.transformers.recipes import Recipe
from fbmodel.transformers.sample_tokens import SampleTokens


class ModelDraft(NamedTuple):
    """`network` may have `placeholders` for weights. `metadata` and `assets` become those of the file."""

    checkpoint: Checkpoint
    task: Task
    network: Any
    metadata: dict[str, Any]
    assets: dict[str, bytes]
    placeholders: Placeholders | None = None

    def describe_text(self) -> tuple[Any, SampleTokens]:
        """Adds the tokenizer and its settings, and gives transformers' own, with tokens for the trials."""
        tokenizer = text_metadata.load_tokenizer(self.checkpoint, self.task)
        about = self.checkpoint, self.task, self.network, tokenizer
        self.metadata.update(text_metadata.text_settings(*about))
        self.assets.update(text_metadata.text_assets(*about))
        pad_id = text_metadata.pad_id(self.network, tokenizer)
        return tokenizer, SampleTokens(self.network, tokenizer, pad_id, self.metadata["text.max_length"])

    def differs(self, reference: str, given: object, ours: object, theirs: object) -> ValidationError:
        return ValidationError(
            f"{self.checkpoint.name}: cannot be built, since for {given!r:.100} the file would give "
            f"{ours!r:.150}, where {reference} gives {theirs!r:.150}"
        )

    def compare(
        self, reference: str, given: object, ours: Any, theirs: Any, rtol: float, atol: float = 0
    ) -> None:
        if found := difference(ours, theirs, rtol, atol):
            raise self.differs(reference, given, *found)

    def compare_labels(self, reference: str, given: object, ours: Any, theirs: Any, rtol: float) -> None:
        """By label and not by place, so that a tie may fall either way."""
        allowed = rtol * max(1, *map(abs, theirs.values()))
        for label in {**ours, **theirs}:
            if not abs(ours.get(label, math.nan) - theirs.get(label, math.nan)) <= allowed:
                raise self.differs(reference, given, {label: ours.get(label)}, {label: theirs.get(label)})


class Family(Protocol):
    """A module of this package."""

    def recipe(self, draft: ModelDraft) -> Recipe:
        """Refuses settings that cannot be followed, and adds the others to the draft."""

    def check(self, draft: ModelDraft, model: Model) -> None:
        """Gives raw inputs to the finished model and to its reference, and raises if they differ."""
