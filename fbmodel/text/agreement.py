"""Compare two models that answer in one run: by their vectors, labels or scores."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ExecutionError, ValidationError
from fbmodel.inspection.trial_outputs import flattened
from fbmodel.passes.sample_inputs import generate_inputs
from fbmodel.text.compared_model import ModelPair
from fbmodel.text.comparison import Comparison
from fbmodel.text.corpus import Item, batches, windows
from fbmodel.text.samples import SENTENCES, TOPICS
from fbmodel.text.settings import Task
from fbmodel.wording import counted

Rows = NDArray[np.float64]

TEXTS_AT_ONCE = 256
_RANKED_TOGETHER, _QUERY_CHARACTERS = 4, 48
_TRIALS, _MOST_TRIAL_ELEMENTS = 8, 1 << 26


class Metrics:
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

    def result(self, count: int, unit: str, of: str = "", kind: type[Comparison] = Comparison) -> Comparison:
        if not count:
            raise ValidationError("the tokenizer finds no token in the texts; give others, or leave them out")
        figures: dict[str, Any] = {name: total / size for name, (total, size) in self._sums.items() if size}
        figures.update(self._extremes)
        return kind(count, counted(count, unit) + of, **figures)


def of_texts(pair: ModelPair, texts: Iterable[Item] | None) -> Comparison:
    most, metrics, count = pair.window(), Metrics(), 0
    given = windows(SENTENCES if texts is None else texts, pair.reference.tokenizer, most, by_line=True)
    for batch in batches(given, TEXTS_AT_ONCE):
        count += len(batch)
        if pair.reference.task is Task.EMBEDDING:
            first, second = (side.finite(side.text_model.embed(batch)) for side in pair)
            if first.shape != second.shape:
                sizes = f"their vectors have {first.shape[1]:,} and {second.shape[1]:,} numbers"
                raise pair.incomparable(sizes)
            metrics.add_cosines(first, second)
            continue
        first, second = (side.finite(side.text_model._classified(batch)) for side in pair)
        metrics.add_gap(first, second)
        activation = pair.reference.settings.get("text.activation", str, "")
        if activation == "softmax":
            metrics.add("top1", first.argmax(axis=1) == second.argmax(axis=1))
        elif activation == "sigmoid":
            metrics.add("top1", ((first > 0.5) == (second > 0.5)).all(axis=1))
    return metrics.result(count, "sample sentence" if texts is None else "given text")


def of_rankers(pair: ModelPair, texts: Iterable[Item] | None) -> Comparison:
    most, metrics, count = pair.window(), Metrics(), 0
    # The rest is for the query.
    given = None if texts is None else windows(texts, pair.reference.tokenizer, most * 3 // 4, by_line=True)
    for queries, documents in TOPICS if given is None else _as_topics(given):
        for query in queries:
            first, second = (s.finite(s.text_model.rerank(query, documents)) for s in pair)
            count += len(documents)
            metrics.add_gap(first, second)
            if len(documents) > 1:
                one, another = np.triu_indices(len(documents), 1)
                metrics.add("top1", np.array(first.argmax() == second.argmax()))
                metrics.add("order", np.equal(*(np.sign(s[one] - s[another]) for s in (first, second))))
    return metrics.result(count, "pair", f" of {'sample' if given is None else 'given'} texts")


def _as_topics(texts: Iterator[str]) -> Iterator[tuple[Sequence[str], Sequence[str]]]:
    """The start of each text is a query, for which it and its neighbours are ranked."""
    for documents in batches(texts, _RANKED_TOGETHER):
        yield [text[:_QUERY_CHARACTERS] for text in documents], documents


def of_graphs(pair: ModelPair) -> Comparison:
    """For image models, and graphs of which only the inputs' types are known."""
    runs, metrics = [side.compiled() for side in pair], Metrics()
    for side in ("inputs", "outputs"):
        first_names, second_names = (sorted(value.name for value in getattr(run, side)) for run in runs)
        if first_names != second_names:
            raise pair.incomparable(f"their {side} are {first_names[:8]} and {second_names[:8]}")
    shapes = (getattr(value.type, "shape", None) or () for value in runs[0].inputs)
    if sum(math.prod(d for d in shape if isinstance(d, int)) for shape in shapes) > _MOST_TRIAL_ELEMENTS:
        raise ExecutionError(f"{pair.reference.name}: its inputs are too large to make up")
    has_numbers = False
    for seed in range(_TRIALS):
        try:
            inputs = generate_inputs(runs[0].inputs, {}, {}, seed)
        except ExecutionError as error:  # Its advice is for `fbmodel run`.
            raise ExecutionError(f"{pair.reference.name}: {str(error).partition('; give it')[0]}") from None
        ours, theirs = (flattened(run.run(inputs)) for run in runs)
        for name, first, second in _numbers(ours, theirs):
            if first.shape != second.shape:
                if pair.reference.task is None:
                    continue  # A detector's output is as long as the list of what it found.
                raise pair.incomparable(f"their {name!r} are {first.shape} and {second.shape}")
            # Random inputs may lie outside of what a graph is for.
            if not (sound := np.isfinite(first)).any():
                continue
            has_numbers, first, second = True, first[sound][None], pair.other.finite(second[sound][None])
            metrics.add_gap(first, second)
            if first.size > 1:
                metrics.add_cosines(first, second)
            if pair.reference.task is Task.IMAGE_CLASSIFICATION and name == "logits":
                metrics.add("top1", first.argmax(axis=1) == second.argmax(axis=1))
    if not has_numbers:
        raise ValidationError(f"{pair.reference.name}: gives no finite numbers to compare on random inputs")
    return metrics.result(_TRIALS, f"seeded random {'image' if pair.reference.task else 'input'}")


def _numbers(ours: dict[str, Any], theirs: dict[str, Any]) -> Iterator[tuple[str, Rows, Rows]]:
    for name in filter(theirs.__contains__, ours):
        if not any(side[name].dtype.kind in "OSUTc" for side in (ours, theirs)):
            yield name, ours[name].astype(np.float64), theirs[name].astype(np.float64)
