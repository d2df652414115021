"""Labels that a model was not trained on: it is asked whether a text entails a sentence about each."""

import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fbmodel.errors import ValidationError
from fbmodel.text.built import by_label, softmax
from fbmodel.text.corpus import batches
from fbmodel.text.encoding import Encoder, ModelInput
from fbmodel.text.settings import Settings
from fbmodel.text.token_scores import WINDOWS_AT_ONCE
from fbmodel.text.tokenizing import Tokenizer
from fbmodel.text.windows import InputTemplate
from fbmodel.wording import listed

_TEMPLATE = "This example is {}."


def entailment_of(classes: Sequence[Any]) -> int | None:
    return next((n for n, name in enumerate(classes) if str(name).lower().startswith("entail")), None)


class ZeroShot:
    def __init__(self, settings: Settings, encoder: Encoder) -> None:
        settings.check_classes(encoder.width)
        classes = settings.labels
        if (entailment := entailment_of(classes)) is None or len(classes) < 2:
            raise ValidationError(
                f"{settings.name}: has the classes {listed(classes)}, so it takes no labels; use "
                "an entailment model, or if it is one, name that class 'entailment' in the metadata 'labels'"
            )
        self._entailment, self._contradiction = entailment, 0 if entailment else -1
        self._most = settings.max_length
        # One that truncates shares the model's own backend, and another would take as long again to load.
        self._encoder, self._tokenizer = encoder, Tokenizer(settings, truncates=True)

    def classify(
        self, texts: Sequence[str], labels: Any, template: str | None, multi_label: bool, truncate: bool
    ) -> list[dict[str, float]]:
        labels, parts = _checked(labels), _parts(_TEMPLATE if template is None else template)
        layouts = [self._layout(label, parts) for label in labels]
        if not truncate:
            self._refuse_long(texts, self._most - max(map(len, layouts)))
        inputs, rows = self._inputs(texts, layouts), [np.empty((0, self._encoder.width), np.float32)]
        for batch in batches(inputs, WINDOWS_AT_ONCE):
            rows.append(self._encoder.run(batch))
        logits = np.concatenate(rows).reshape(len(texts), len(labels), self._encoder.width)
        if multi_label or len(labels) == 1:
            scores = softmax(logits[..., [self._contradiction, self._entailment]], axis=2)[..., 1]
        else:
            scores = softmax(logits[..., self._entailment], axis=1)
        return [by_label(labels, row) for row in scores]

    def _layout(self, label: str, parts: Sequence[str]) -> InputTemplate:
        # Each place for the label takes a token, and a great many would make a huge sentence.
        if len(parts) <= self._most and self._fits(label, self._most - 1):
            hypothesis = label.join(parts)
            if self._fits(hypothesis, self._most - 1):
                layout = InputTemplate(self._tokenizer.backend, after=hypothesis)
                if layout.least_length < self._most:
                    return layout
        raise ValidationError(
            f"the sentence about {label[:40]!r} leaves too few of the model's {self._most:,} tokens for a "
            "text; shorten the label or the template"
        )

    def _refuse_long(self, texts: Sequence[str], room: int) -> None:
        for position, text in enumerate(texts):
            if not self._fits(text, room):
                raise ValidationError(
                    f"text {position} is too long for this model, which reads at most {room:,} tokens beside "
                    "the longest label; shorten or split it, or let it be cut with truncate=True"
                )

    def _inputs(self, texts: Sequence[str], layouts: Sequence[InputTemplate]) -> Iterator[ModelInput]:
        """Only the text is ever cut, and not the sentence about the label."""
        for text in texts:
            ids = self._ids(text)
            for layout in layouts:
                room = self._most - len(layout)
                yield layout.around(ids[-room:] if self._tokenizer.keeps_the_end else ids[:room])

    def _fits(self, text: str, room: int) -> bool:
        """`room` must be under the model's limit."""
        return self._tokenizer.shortened(text) == text and len(self._ids(text)) <= room

    def _ids(self, text: str) -> list[int]:
        """Up to the model's limit."""
        return list(self._tokenizer.batch([text], add_special_tokens=False)[0].ids)


def _checked(labels: Any) -> list[str]:
    if isinstance(labels, str | bytes | Mapping) or not isinstance(labels, Iterable):
        raise ValidationError(f"labels must be a list of strings, not {type(labels).__name__}")
    seen: dict[str, None] = {}
    for position, label in enumerate(labels):
        if not isinstance(label, str) or not label.strip():
            raise ValidationError(f"label {position} is {label!r:.40}; give a string that is not blank")
        if label in seen:
            raise ValidationError(f"the label {label[:40]!r} is given twice; give each once")
        seen[label] = None
    if not seen:
        raise ValidationError("labels is empty; give at least one, or leave it out")
    return list(seen)


def _parts(template: Any) -> list[str]:
    """What stands between the places for the label. `format` would let a stranger's template do much more."""
    parts = [""]
    try:
        for literal, field, width, conversion in string.Formatter().parse(template):
            parts[-1] += literal
            if field not in (None, "", "0") or width or conversion:
                raise ValueError
            if field is not None:
                parts.append("")
        if len(parts) == 1:
            raise ValueError
    except (ValueError, TypeError):
        raise ValidationError(
            f"hypothesis_template must be a string with a plain {{}} for the label, such as {_TEMPLATE!r}"
        ) from None
    return parts
