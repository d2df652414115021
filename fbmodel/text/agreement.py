"""Compare two models that answer in one run: by their vectors, labels or scores."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ExecutionError, ValidationError
from fbmodel.inspection.trial_outputs import flattened
from fbmodel.passes.sample_inputs import generate_inputs
from fbmodel.text.comparison import Comparison
from fbmodel.text.corpus import Item, batches, windows
from fbmodel.text.samples import SENTENCES, TOPICS
from fbmodel.text.settings import Task
from fbmodel.text.subject import Subject, unlike
from fbmodel.wording import counted

Rows = NDArray[np.float64]

_WINDOW, TEXTS_AT_ONCE = 512, 256
_RANKED_TOGETHER, _QUERY_CHARACTERS = 4, 48
_TRIALS, _MOST_TRIAL_ELEMENTS = 8, 1 << 26


class Tally:
    def __init__(self) -> None:
        self._sums: dict[str, tuple[float, int]] = {}
        self._extremes: dict[str, float] = {}

    def add(self, figure: str, values: NDArray[Any]) -> None:
        total, count = self._sums.get(figure, (0.0, 0))
        self._sums[figure] = total + float(values.sum()), count + values.size

    def add_gap(self, first: NDArray[np.floating], second: NDArray[np.floating]) -> None:
        self._extremes["gap"] = float(np.abs(first - second).max(initial=self._extremes.get("gap", 0)))

    def add_cosines(self, first: Rows, second: Rows) -> None:
        norms = np.sqrt((first * first).sum(axis=1) * (second * second).sum(axis=1))
        cosines = ((first * second).sum(axis=1) / norms.clip(1e-300)).clip(-1, 1)
        cosines[(first == second).all(axis=1)] = 1
        self.add("cosine", cosines)
        self._extremes["least_cosine"] = float(cosines.min(initial=self._extremes.get("least_cosine", 1)))

    def result(self, count: int, inputs: str, kind: type[Comparison] = Comparison) -> Comparison:
        figures: dict[str, Any] = {name: total / size for name, (total, size) in self._sums.items() if size}
        figures.update(self._extremes)
        return kind(count, inputs, **figures)


def window_for(reference: Subject, other: Subject, most: int = _WINDOW) -> int:
    """In tokens, so that neither model cuts a text."""
    return min(most, reference.settings.max_length, other.settings.max_length)


def of_texts(reference: Subject, other: Subject, texts: Iterable[Item] | None) -> Comparison:
    both, most, tally, count = (reference, other), window_for(reference, other), Tally(), 0
    if reference.task is Task.RANKING:
        return _of_rankers(reference, other, texts, most)
    given = windows(SENTENCES if texts is None else texts, reference.tokenizer, most, by_line=True)
    for batch in batches(given, TEXTS_AT_ONCE):
        count += len(batch)
        if reference.task is Task.EMBEDDING:
            first, second = (subject.finite(subject.text_model.embed(batch)) for subject in both)
            if first.shape != second.shape:
                sizes = f"their vectors have {first.shape[1]:,} and {second.shape[1]:,} numbers"
                raise unlike(reference, other, sizes)
            tally.add_cosines(first, second)
            continue
        first, second = (subject.finite(subject.text_model._classified(batch)) for subject in both)
        tally.add_gap(first, second)
        activation = reference.settings.get("text.activation", str, "")
        if activation == "softmax":
            tally.add("top1", first.argmax(axis=1) == second.argmax(axis=1))
        elif activation == "sigmoid":
            tally.add("top1", ((first > 0.5) == (second > 0.5)).all(axis=1))
    return tally.result(count, counted(count, "sample sentence" if texts is None else "given text"))


def _of_rankers(reference: Subject, other: Subject, texts: Iterable[Item] | None, most: int) -> Comparison:
    tally, count = Tally(), 0
    # The rest is for the query.
    given = None if texts is None else windows(texts, reference.tokenizer, most * 3 // 4, by_line=True)
    for queries, documents in TOPICS if given is None else _as_topics(given):
        for query in queries:
            first, second = (s.finite(s.text_model.rerank(query, documents)) for s in (reference, other))
            count += len(documents)
            tally.add_gap(first, second)
            if len(documents) > 1:
                one, another = np.triu_indices(len(documents), 1)
                tally.add("top1", np.array(first.argmax() == second.argmax()))
                tally.add("order", np.equal(*(np.sign(s[one] - s[another]) for s in (first, second))))
    return tally.result(count, f"{counted(count, 'pair')} of {'sample' if given is None else 'given'} texts")


def _as_topics(texts: Iterator[str]) -> Iterator[tuple[Sequence[str], Sequence[str]]]:
    """The start of each text is a query, for which it and its neighbours are ranked."""
    for documents in batches(texts, _RANKED_TOGETHER):
        yield [text[:_QUERY_CHARACTERS] for text in documents], documents


def of_graphs(reference: Subject, other: Subject) -> Comparison:
    """For image models, and graphs of which only the inputs' types are known."""
    runs, tally = (reference.compiled(), other.compiled()), Tally()
    for side in ("inputs", "outputs"):
        first_names, second_names = (sorted(value.name for value in getattr(run, side)) for run in runs)
        if first_names != second_names:
            raise unlike(reference, other, f"their {side} are {first_names[:8]} and {second_names[:8]}")
    shapes = (getattr(value.type, "shape", None) or () for value in runs[0].inputs)
    if sum(math.prod(d for d in shape if isinstance(d, int)) for shape in shapes) > _MOST_TRIAL_ELEMENTS:
        raise ExecutionError(f"{reference.name}: its inputs are too large to make up")
    has_numbers = False
    for seed in range(_TRIALS):
        try:
            inputs = generate_inputs(runs[0].inputs, {}, {}, seed)
        except ExecutionError as error:  # Its advice is for `fbmodel run`.
            raise ExecutionError(f"{reference.name}: {str(error).partition('; give it')[0]}") from None
        ours, theirs = (flattened(run.run(inputs)) for run in runs)
        for name, first, second in _numbers(ours, theirs):
            if first.shape != second.shape:
                if reference.task is None:
                    continue  # A detector's output is as long as the list of what it found.
                raise unlike(reference, other, f"their {name!r} are {first.shape} and {second.shape}")
            # Random inputs may lie outside of what a graph is for.
            if not (sound := np.isfinite(first)).any():
                continue
            has_numbers, first, second = True, first[sound][None], other.finite(second[sound][None])
            tally.add_gap(first, second)
            if first.size > 1:
                tally.add_cosines(first, second)
            if reference.task is Task.IMAGE_CLASSIFICATION and name == "logits":
                tally.add("top1", first.argmax(axis=1) == second.argmax(axis=1))
    if not has_numbers:
        raise ValidationError(f"{reference.name}: gives no finite numbers to compare on random inputs")
    return tally.result(_TRIALS, f"{_TRIALS} seeded random {'images' if reference.task else 'inputs'}")


def _numbers(ours: dict[str, Any], theirs: dict[str, Any]) -> Iterator[tuple[str, Rows, Rows]]:
    for name in filter(theirs.__contains__, ours):
        if not any(side[name].dtype.kind in "OSUTc" for side in (ours, theirs)):
            yield name, ours[name].astype(np.float64), theirs[name].astype(np.float64)
