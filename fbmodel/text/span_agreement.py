"""Compare two models that point into a text: taggers by their tags, and answerers by their answers."""

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized

import numpy as np

from fbmodel.errors import ValidationError
from fbmodel.text.agreement import TEXTS_AT_ONCE, Tally, window_for
from fbmodel.text.comparison import Comparison
from fbmodel.text.corpus import Item, batches, windows
from fbmodel.text.questions import LONGEST_WINDOW, best_answer
from fbmodel.text.samples import SENTENCES, TOPICS
from fbmodel.text.subject import Subject, unlike
from fbmodel.wording import counted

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


def of_taggers(reference: Subject, other: Subject, texts: Iterable[Item] | None) -> Comparison:
    most, tally, count = window_for(reference, other), Tally(), 0
    given = windows(SENTENCES + _NAMING if texts is None else texts, reference.tokenizer, most, by_line=True)
    for batch in batches(given, TEXTS_AT_ONCE):
        first, second = (
            [rows for *_, rows in subject.text_model._tagger.probabilities(batch)]
            for subject in (reference, other)
        )
        _require_same_tokens(reference, other, first, second)
        for ours, theirs in zip(first, second, strict=True):
            count += len(ours)
            tally.add("top1", ours.argmax(axis=1) == theirs.argmax(axis=1))
            tally.add_gap(ours, theirs)
    _require_some(count)
    return tally.result(count, f"{counted(count, 'token')} of {'sample' if texts is None else 'given'} texts")


def of_answerers(reference: Subject, other: Subject, texts: Iterable[Item] | None) -> Comparison:
    answerers, tally, count = (reference.text_model._answerer, other.text_model._answerer), Tally(), 0
    for question, context in _questions(reference, other, texts):
        first, second = (list(one.probabilities(question, context)) for one in answerers)
        ours, theirs = ([rows for _, rows in each] for each in (first, second))
        _require_same_tokens(reference, other, ours, theirs)
        count += 1
        tally.add("top1", np.array(best_answer(context, first).text == best_answer(context, second).text))
        tally.add_gap(np.concatenate(ours), np.concatenate(theirs))
    _require_some(count)
    inputs = f"{counted(count, 'question')} about {'sample' if texts is None else 'given'} texts"
    return tally.result(count, inputs, _OfAnswers)


def _questions(reference: Subject, other: Subject, texts: Iterable[Item] | None) -> Iterator[tuple[str, str]]:
    """The start of a given text is the question about it. Each pair fits one window of both models."""
    most, tokenizer = window_for(reference, other, LONGEST_WINDOW), reference.tokenizer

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


def _require_some(count: int) -> None:
    if not count:
        raise ValidationError(
            "the tokenizer finds no token in the texts; give others, or none for the default"
        )


def _require_same_tokens(
    reference: Subject, other: Subject, first: Sequence[Sized], second: Sequence[Sized]
) -> None:
    """`first` and `second` have each window's rows."""
    for ours, theirs in itertools.zip_longest(map(len, first), map(len, second), fillvalue=0):
        if ours != theirs:
            raise unlike(reference, other, f"they read the same text as {ours:,} and {theirs:,} tokens")
