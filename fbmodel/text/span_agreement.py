"""Compare two models that point into a text: taggers by their tags, and answerers by their answers."""

from collections.abc import Iterable, Iterator

import numpy as np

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
_WINDOW, _TEXTS_AT_ONCE, _QUESTION_TOKENS = 512, 256, 12


class _OfAnswers(Comparison):
    def rows(self) -> list[tuple[str, str]]:
        return [(name.replace("label", "answer"), value) for name, value in super().rows()]


def of_taggers(reference: Subject, other: Subject, texts: Iterable[Item] | None) -> Comparison:
    most = min(_WINDOW, reference.settings.max_length, other.settings.max_length)
    given = windows(SENTENCES + _NAMING if texts is None else texts, reference.tokenizer, most, by_line=True)
    count, same, gap = 0, 0, 0.0
    for batch in batches(given, _TEXTS_AT_ONCE):
        first, second = (
            [row for *_, rows in subject.text_model._tagger.probabilities(batch) for row in rows]
            for subject in (reference, other)
        )
        _require_same_tokens(reference, other, len(first), len(second))
        if first:
            count += len(first)
            same += int((np.argmax(first, axis=1) == np.argmax(second, axis=1)).sum())
            gap = max(gap, float(np.abs(np.subtract(first, second)).max()))
    inputs = f"{counted(count, 'token')} of {'sample' if texts is None else 'given'} texts"
    return Comparison(count, inputs, top1=same / count if count else None, gap=gap)


def of_answerers(reference: Subject, other: Subject, texts: Iterable[Item] | None) -> Comparison:
    count, same, gap = 0, 0, 0.0
    answerers = reference.text_model._answerer, other.text_model._answerer
    for question, context in _questions(reference, other, texts):
        first, second = (list(one.probabilities(question, context)) for one in answerers)
        ours, theirs = (np.concatenate([rows for _, rows in each]) for each in (first, second))
        _require_same_tokens(reference, other, len(ours), len(theirs))
        count += 1
        same += best_answer(context, first).text == best_answer(context, second).text
        gap = max(gap, float(np.abs(ours - theirs).max()))
    inputs = f"{counted(count, 'question')} about {'sample' if texts is None else 'given'} texts"
    return _OfAnswers(count, inputs, top1=same / count if count else None, gap=gap)


def _questions(reference: Subject, other: Subject, texts: Iterable[Item] | None) -> Iterator[tuple[str, str]]:
    """The start of a given text is the question about it. Each pair fits one window of both models."""
    most = min(LONGEST_WINDOW, reference.settings.max_length, other.settings.max_length)
    tokenizer = reference.tokenizer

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


def _require_same_tokens(reference: Subject, other: Subject, first: int, second: int) -> None:
    if first != second:
        raise unlike(reference, other, f"they read the same texts as {first:,} and {second:,} tokens")
