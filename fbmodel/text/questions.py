"""Extractive questions: the part of a context that answers, as the pipeline of transformers 4 chooses it."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fbmodel.errors import ValidationError
from fbmodel.runtime.executable import Executable
from fbmodel.text.built import softmax
from fbmodel.text.corpus import batches
from fbmodel.text.settings import Settings
from fbmodel.text.spans import Answer
from fbmodel.text.token_scores import WINDOWS_AT_ONCE, TokenScorer
from fbmodel.text.tokenizing import Tokenizer
from fbmodel.text.windows import InputTemplate, Tokens, is_longer, tokens_of, windows_of

# Tokens of the context, and how likely the answer is to start and to end at each.
Window = tuple[Tokens, NDArray[np.floating]]

OUTPUTS = "start_logits", "end_logits"
# The pipeline's, in tokens. Most of these models were trained on such windows.
LONGEST_WINDOW, MOST_OVERLAP, LONGEST_ANSWER = 384, 128, 15
# Of each window.
CANDIDATES = 12


class Answerer:
    def __init__(self, settings: Settings, tokenizer: Tokenizer, executable: Executable) -> None:
        self._backend, self._scorer = tokenizer.backend, TokenScorer(executable, settings.name, OUTPUTS)
        self._window, self._from_end = min(settings.max_length, LONGEST_WINDOW), tokenizer.keeps_the_end
        # For a tokenizer that pads on the left. Unlike the pipeline's, the answer is still in the context.
        self._context_first = settings.get("text.context_first", bool, False)
        self._no_answer_id = settings.get("text.no_answer_id", int, -1)

    def answer(self, question: str, context: str, align_to_words: bool = True) -> Answer:
        return best_answer(context, self.probabilities(question, context), align_to_words)

    def probabilities(self, question: str, context: str) -> Iterator[Window]:
        if not question.strip():
            raise ValidationError("the question is empty")
        if is_longer(self._backend, question, self._window):
            raise self._too_long()
        template = InputTemplate(self._backend, **{"after" if self._context_first else "before": question})
        if not len(whole := tokens_of(self._backend, context)):
            raise ValidationError("the context is empty, so no part of it can be the answer")
        if (room := self._window - len(template)) < min(len(whole), max(self._window // 4, 1)):
            raise self._too_long()
        # After a long question the pipeline's windows would hardly move on.
        overlap = min(MOST_OVERLAP, self._window // 2, room * 7 // 8)
        windows = windows_of(whole, room, overlap, from_end=self._from_end)
        for batch in batches(windows, WINDOWS_AT_ONCE):
            inputs = [template.around(tokens["id"].tolist()) for tokens in batch]
            for tokens, given, logits in zip(batch, inputs, self._scorer.run(inputs), strict=True):
                # A window without the answer puts its weight on this token, and so yields to the others.
                may_be_chosen = np.equal(given.ids, self._no_answer_id)
                may_be_chosen[template.inside(tokens)] = True
                allowed = np.where(may_be_chosen[:, None], logits.astype(np.float64), -np.inf)
                yield tokens, softmax(allowed, axis=0)[template.inside(tokens)]

    def _too_long(self) -> ValidationError:
        return ValidationError(
            f"the question leaves too few of a window's {self._window} tokens for the context; shorten it to "
            "under three quarters of that"
        )


def best_answer(context: str, windows: Iterable[Window], align_to_words: bool = True) -> Answer:
    """Candidates with the same text add up, whatever their case, and the first gives the place."""
    found: dict[str, Answer] = {}
    for tokens, probabilities in windows:
        words = np.cumsum(tokens["opens_word"]) if align_to_words else np.arange(len(tokens))
        for first, last, score in _likeliest(probabilities, CANDIDATES if align_to_words else 1):
            start = int(tokens["start"][words.searchsorted(words[first])])
            end = int(tokens["end"][words.searchsorted(words[last], side="right") - 1])
            key = (text := context[start:end]).lower()
            known = found.get(key, Answer(text, start, end, 0))
            found[key] = known._replace(score=known.score + score)
    return max(found.values(), key=lambda answer: answer.score)


def _likeliest(probabilities: NDArray[np.floating], count: int) -> Iterator[tuple[int, int, float]]:
    """The first token, the last token and the probability of so many spans, the likeliest first."""
    starts, ends = probabilities.T
    following = sliding_window_view(np.pad(ends, (0, LONGEST_ANSWER - 1)), LONGEST_ANSWER)
    products = starts[:, None] * following
    for place in np.argsort(-products, axis=None, kind="stable")[:count].tolist():
        first, more = divmod(place, LONGEST_ANSWER)
        if first + more < len(ends):
            yield first, first + more, float(products[first, more])
