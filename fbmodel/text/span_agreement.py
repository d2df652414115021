"""Compare two models that point into a text: taggers by their tags, and answerers by their answers."""

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized

import numpy as np

from fbmodel.text.agreement import TEXTS_AT_ONCE, Metrics
from fbmodel.text.compared_model import ModelPair
from fbmodel.text.comparison import Comparison
from fbmodel.text.corpus import Item, batches, windows
from fbmodel.text.questions import LONGEST_WINDOW, best_answer
from fbmodel.text.samples import SENTENCES, TOPICS

# The other samples name hardly anyone, and any tagger agrees on a text without names.
_NAMING = (
    "Marta Kowalczyk left Siemens in 2019 and opened a bakery near Lake Geneva.",
    "The United Nations sent Ibrahim Diallo from New York to Ouagadougou on Friday.",
    "Ajax beat Real Madrid, and the Dutch fans sang all the way to Amsterdam.",
    "Dr. Chen of St Mary's Hospital prescribed 20 mg of omeprazole.",
)
_QUESTION_TOKENS = 12


class _OfAnswers(Comparison):
    def rows(self) -> list[tuple[str, str]]:
        return [(name.replace("label", "answer"), value) for name, value in super().rows()]


def of_taggers(pair: ModelPair, texts: Iterable[Item] | None) -> Comparison:
    tokenizer, metrics, count = pair.reference.tokenizer, Metrics(), 0
    given = windows(SENTENCES + _NAMING if texts is None else texts, tokenizer, pair.window(), by_line=True)
    for batch in batches(given, TEXTS_AT_ONCE):
        first, second = ([rows for *_, rows in side.text_model._tagger.probabilities(batch)] for side in pair)
        _require_same_tokens(pair, first, second)
        for ours, theirs in zip(first, second, strict=True):
            count += len(ours)
            metrics.add("top1", ours.argmax(axis=1) == theirs.argmax(axis=1))
            metrics.add_gap(ours, theirs)
    return metrics.result(count, "token", f" of {'sample' if texts is None else 'given'} texts")


def of_answerers(pair: ModelPair, texts: Iterable[Item] | None) -> Comparison:
    metrics, count = Metrics(), 0
    for question, context in _questions(pair, texts):
        first, second = (list(side.text_model._answerer.probabilities(question, context)) for side in pair)
        ours, theirs = ([rows for _, rows in each] for each in (first, second))
        _require_same_tokens(pair, ours, theirs)
        count += 1
        metrics.add("top1", np.array(best_answer(context, first).text == best_answer(context, second).text))
        metrics.add_gap(np.concatenate(ours), np.concatenate(theirs))
    about = " about sample texts" if texts is None else " about given texts"
    return metrics.result(count, "question", about, _OfAnswers)


def _questions(pair: ModelPair, texts: Iterable[Item] | None) -> Iterator[tuple[str, str]]:
    """The start of a given text is the question about it. Each pair fits one window of both models."""
    most, tokenizer = pair.window(LONGEST_WINDOW), pair.reference.tokenizer

    def start(text: str, tokens: int) -> str:
        return next(windows([text], tokenizer, tokens, by_line=False))

    if texts is None:
        for questions, documents in TOPICS:
            for context in windows([" ".join(documents)], tokenizer, most * 5 // 8, by_line=False):
                yield from ((start(question, most // 3), context) for question in questions)
        return
    for context in windows(texts, tokenizer, most * 5 // 8, by_line=True):
        # A tokenizer may drop all of it, as it does control characters.
        if tokenizer.backend.encode(context, add_special_tokens=False).ids:
            yield start(context, min(_QUESTION_TOKENS, most // 3)), context


def _require_same_tokens(pair: ModelPair, first: Sequence[Sized], second: Sequence[Sized]) -> None:
    """`first` and `second` have each window's rows."""
    for ours, theirs in itertools.zip_longest(map(len, first), map(len, second), fillvalue=0):
        if ours != theirs:
            raise pair.incomparable(f"they read the same text as {ours:,} and {theirs:,} tokens")
