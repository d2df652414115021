"""Run a model that gives one row for each text, on texts of like length together."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ValidationError
from fbmodel.runtime.executable import Executable
from fbmodel.text.settings import Settings

if TYPE_CHECKING:
    from tokenizers import Encoding

# More tokens at once outgrow the processor's cache, and gain nothing.
BATCH_TOKENS = 1024
# Reading the weights for another run takes as long as about so many tokens.
_RUN_TOKENS = 14


class ModelInput(NamedTuple):
    ids: list[int]
    type_ids: list[int]


class Encoder:
    """The texts of a batch have the same number of `end_id`, as the head of BART and its kin needs."""

    def __init__(self, executable: Executable, settings: Settings) -> None:
        self._executable = executable
        self.pad_id, self._end_id = settings.get("text.pad_id", int, 0), settings.get("text.end_id", int, -1)
        self._inputs = {value.name for value in executable.inputs}
        self._output = executable.outputs[0].name
        match getattr(executable.outputs[0].type, "shape", None):
            case [_, int(width)]:
                self.width = width
            case _:
                raise ValidationError(
                    f"the model gives {executable.outputs[0]}, and not one row for each text"
                )

    def run(self, encodings: Sequence["ModelInput | Encoding"], unpooled: int = 0) -> NDArray[np.float32]:
        """A row for each, in order. A model may leave its first `unpooled` tokens out of its pooling."""
        ids = [encoding.ids for encoding in encodings]
        rows = np.empty((len(ids), self.width), np.float32)
        for batch in batched_rows(list(map(len, ids)), [row.count(self._end_id) for row in ids]):
            lengths = np.array([len(ids[row]) for row in batch])
            mask = np.arange(lengths[0]) < lengths[:, None]
            feed = {"input_ids": _padded([ids[row] for row in batch], mask, self.pad_id)}
            feed["attention_mask"] = mask.astype(np.int64)
            if "token_type_ids" in self._inputs:
                feed["token_type_ids"] = _padded([encodings[row].type_ids for row in batch], mask, 0)
            if "pooling_mask" in self._inputs:
                feed["pooling_mask"] = feed["attention_mask"] * (np.arange(lengths[0]) >= unpooled)
            rows[batch] = self._executable.run(feed)[self._output]
        return rows


def batched_rows(lengths: Sequence[int], kinds: Sequence[int]) -> Iterator[list[int]]:
    """Positions of one kind, the longest first."""
    order = sorted(range(len(lengths)), key=lambda row: (kinds[row], -lengths[row]))
    for _, alike in itertools.groupby(order, kinds.__getitem__):
        rows = list(alike)
        for start, end in itertools.pairwise(_cheapest_cuts([lengths[row] for row in rows])):
            runs = _runs(end - start, lengths[rows[start]])
            cuts = (start + (end - start) * run // runs for run in range(runs + 1))
            yield from (rows[first:last] for first, last in itertools.pairwise(cuts))


def _cheapest_cuts(lengths: Sequence[int]) -> list[int]:
    """Where to part texts of falling lengths, so that their padding and their runs together cost least."""
    places = [0, *(at for at in range(1, len(lengths)) if lengths[at] < lengths[at - 1]), len(lengths)]
    # For the texts before each place: their least cost, and the last cut among them.
    best = {0: (0, 0)}
    for count, end in enumerate(places[1:], start=1):
        choices = []
        for start in map(places.__getitem__, reversed(range(count))):
            # Another cut would cost less than such padding.
            if lengths[start] - lengths[end - 1] > _RUN_TOKENS:
                break
            cost = (end - start) * lengths[start] + _RUN_TOKENS * _runs(end - start, lengths[start])
            choices.append((best[start][0] + cost, start))
        best[end] = min(choices)
    cuts = [len(lengths)]
    while cuts[-1]:
        cuts.append(best[cuts[-1]][1])
    return cuts[::-1]


def _runs(texts: int, length: int) -> int:
    return math.ceil(texts / max(BATCH_TOKENS // max(length, 1), 1))


def _padded(rows: Sequence[Sequence[int]], mask: NDArray[Any], filler: int) -> NDArray[np.int64]:
    array = np.full(mask.shape, filler, np.int64)
    array[mask] = [item for row in rows for item in row]
    return array
