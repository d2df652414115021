"""Named entities: from a tag for each token to spans of the text, as transformers' pipeline joins them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ValidationError
from fbmodel.runtime.executable import Executable
from fbmodel.text.built import softmax
from fbmodel.text.corpus import batches
from fbmodel.text.settings import Settings
from fbmodel.text.spans import Entity
from fbmodel.text.token_scores import WINDOWS_AT_ONCE, TokenScorer
from fbmodel.text.tokenizing import Tokenizer
from fbmodel.text.windows import InputTemplate, Tokens, tokens_of, windows_of

MOST_OVERLAP = 128
_OUTSIDE = "O"


class Tagger:
    def __init__(self, settings: Settings, tokenizer: Tokenizer, executable: Executable) -> None:
        self._settings, self._backend = settings, tokenizer.backend
        self._scorer = TokenScorer(executable, settings.name, ["logits"])
        self._template, self._from_end = InputTemplate(self._backend), tokenizer.keeps_the_end
        self._room = settings.max_length - len(self._template)
        if self._room < 1:
            raise ValidationError(
                f"{settings.name}: the metadata 'text.max_length' leaves no room for a text"
            )
        # Without such a mark, words could only be guessed from spaces, which Chinese lacks and commas defeat.
        self._joins_words = bool(getattr(self._backend.model, "continuing_subword_prefix", None))
        self._unknown = getattr(self._backend.model, "unk_token", None)

    def entities(self, texts: Sequence[str]) -> list[list[Entity]]:
        found: list[list[Entity]] = [[] for _ in texts]
        window_counts = [0] * len(texts)
        for position, tokens, probabilities in self.probabilities(texts):
            found[position] += self._in_window(texts[position], tokens, probabilities)
            window_counts[position] += 1
        return [_apart(spans) if n > 1 else spans for spans, n in zip(found, window_counts, strict=True)]

    def probabilities(self, texts: Iterable[str]) -> Iterator[tuple[int, Tokens, NDArray[np.floating]]]:
        """For each window: the position of its text, its tokens, and the probabilities of their tags."""
        overlap = min(MOST_OVERLAP, self._room // 2)
        windows = (
            (position, tokens)
            for position, text in enumerate(texts)
            for tokens in windows_of(
                tokens_of(self._backend, text), self._room, overlap, from_end=self._from_end
            )
        )
        for batch in batches(windows, WINDOWS_AT_ONCE):
            scores = self._scorer.run([self._template.around(tokens["id"].tolist()) for _, tokens in batch])
            for (position, tokens), logits in zip(batch, scores, strict=True):
                self._settings.check_classes(logits.shape[1])
                yield position, tokens, softmax(logits[self._template.inside(tokens)], axis=1)

    def _in_window(self, text: str, tokens: Tokens, probabilities: NDArray[np.floating]) -> Iterator[Entity]:
        """A word has the tag of its first token, which is the one that such models are trained on."""
        firsts = self._word_starts(tokens)
        tags = [self._settings.labels[best] for best in probabilities[firsts].argmax(axis=1).tolist()]
        scores, bounds = probabilities[firsts].max(axis=1), [*firsts, len(tokens)]
        openings = [word for word, tag in enumerate(tags) if not word or not _continues(tags[word - 1], tag)]
        for first, stop in itertools.pairwise([*openings, len(tags)]):
            if (label := tags[first].split("-", 1)[-1]) != _OUTSIDE:
                start, end = int(tokens["start"][bounds[first]]), int(tokens["end"][bounds[stop] - 1])
                yield Entity(label, start, end, float(scores[first:stop].mean()), text[start:end])

    def _word_starts(self, tokens: Tokens) -> list[int]:
        """A token that is spelled longer than its characters has the mark of a word's later piece."""
        if not self._joins_words:
            return list(range(len(tokens)))
        spellings = map(self._backend.id_to_token, tokens["id"].tolist())
        sizes = (tokens["end"] - tokens["start"]).tolist()
        return [
            place
            for place, (spelling, size) in enumerate(zip(spellings, sizes, strict=True))
            if not place or len(spelling) == size or spelling == self._unknown
        ]


def _continues(before: str, tag: str) -> bool:
    kind = before[2:] if before.startswith(("B-", "I-")) else before
    return not tag.startswith("B-") and tag.removeprefix("I-") == kind


def _apart(entities: Iterable[Entity]) -> list[Entity]:
    """Of those that overlap, the longest stays, since a window's edge may have cut the others."""
    kept: list[Entity] = []
    for entity in sorted(entities, key=lambda entity: entity.start):
        if kept and entity.start < kept[-1].end:
            kept[-1] = max(kept[-1], entity, key=lambda entity: (entity.end - entity.start, entity.score))
        else:
            kept.append(entity)
    return kept
