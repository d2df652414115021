"""What a built file says of its task, in its metadata and assets. docs/built-files.md lists the keys."""

import enum
import functools
import io
import json
from typing import Any, TypeVar

from fbmodel.errors import ValidationError
from fbmodel.ir.model import Model

T = TypeVar("T")

TOKENIZER, CHAT_TEMPLATE, GENERATION = "tokenizer.json", "chat_template.jinja", "generation_config.json"
# The asset of a model that sentence-transformers reads by its own settings.
MODULES = "modules.json"


class Medium(enum.StrEnum):
    """What a task takes, and the class that answers from it."""

    TEXT = "fbmodel.text.TextModel"
    IMAGE = "fbmodel.vision.ImageModel"
    SPEECH = "fbmodel.speech.SpeechModel"


_MODELS = {Medium.TEXT: "a text model", Medium.IMAGE: "an image model", Medium.SPEECH: "a speech model"}


class Task(enum.StrEnum):
    """Named as on the hub."""

    EMBEDDING = "feature-extraction"
    CLASSIFICATION = "text-classification"
    RANKING = "text-ranking"
    GENERATION = "text-generation"
    ENTITIES = "token-classification"
    QUESTIONS = "question-answering"
    IMAGE_CLASSIFICATION = "image-classification"
    IMAGE_FEATURES = "image-feature-extraction"
    SPEECH = "automatic-speech-recognition"

    @property
    def medium(self) -> Medium:
        if self is Task.SPEECH:
            return Medium.SPEECH
        return Medium.IMAGE if self.startswith("image") else Medium.TEXT

    @property
    def is_of_text(self) -> bool:
        return self.medium is Medium.TEXT


def built_task(model: Model) -> Task | None:
    """What `fbmodel build` made it for. None for any other model."""
    task = next((known for known in Task if known == model.metadata.get("task")), None)
    mark = "text.max_length" if task and task.is_of_text else "source"
    return task if mark in model.metadata else None


class Settings:
    """A user can edit any of them, so each is checked as it is read."""

    def __init__(self, model: Model, name: str, medium: Medium = Medium.TEXT) -> None:
        self.model, self.name = model, name
        if (task := built_task(model)) is None:
            raise ValidationError(
                f"{name}: is not {_MODELS[medium]}; make one from its checkpoint with `fbmodel build`"
            )
        if task.medium is not medium:
            raise ValidationError(
                f"{name}: was built for {task}, so it is not {_MODELS[medium]}; use {task.medium}"
            )
        self.task = task
        self.max_length = self.get("text.max_length", int, 0)
        if self.max_length < 1 and medium is not Medium.IMAGE:
            raise ValidationError(f"{name}: the metadata 'text.max_length' must be at least 1")

    def get(self, key: str, kind: type[T], default: T) -> T:
        value = self.model.metadata.get(key, default)
        if not isinstance(value, kind):
            raise ValidationError(
                f"{self.name}: the metadata {key!r} must be of type {kind.__name__}, not "
                f"{type(value).__name__}; set it with --set-json"
            )
        return value

    @functools.cached_property
    def labels(self) -> list[str]:
        return [str(label) for label in self.get("labels", list, [])]

    def check_classes(self, count: int) -> None:
        if count != len(self.labels):
            raise ValidationError(f"{self.name}: has {count} classes, and {len(self.labels)} labels")

    def text(self, asset: str) -> str | None:
        if asset not in self.model.assets:
            return None
        try:
            # Newlines as Python reads a text file, which is how transformers reads a template.
            return io.TextIOWrapper(io.BytesIO(self.model.assets[asset]), "utf-8-sig").read()
        except UnicodeDecodeError:
            raise ValidationError(f"{self.name}: the asset {asset!r} is not UTF-8; save it as that") from None

    def json(self, asset: str) -> dict[str, Any]:
        """Empty if there is none, and without the keys that are null."""
        try:
            return {key: v for key, v in json.loads(self.text(asset) or "{}").items() if v is not None}
        except (ValueError, AttributeError, RecursionError) as error:
            raise ValidationError(f"{self.name}: the asset {asset!r} is no JSON object ({error})") from None
