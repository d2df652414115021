"""Run a model that gives one row for each text, on texts of like length together."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ValidationError
from fbmodel.runtime.executable import Executable
from fbmodel.text.settings import Settings

# More tokens at once outgrow the processor's cache, and gain nothing.
BATCH_TOKENS = 1024
# Padding may add this share to a batch, and a few tokens more, which cost less than another run.
_PADDING_SHARE, _FREE_PADDING = 0.03, 16


class Tokens(Protocol):
    @property
    def ids(self) -> list[int]: ...

    @property
    def type_ids(self) -> list[int]: ...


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

    def run(self, encodings: Sequence[Tokens], unpooled: int = 0) -> NDArray[np.float32]:
        """A row for each, in order. A model may leave its first `unpooled` tokens out of its pooling."""
        ids = [encoding.ids for encoding in encodings]
        rows = np.empty((len(ids), self.width), np.float32)
        for batch in _batches(list(map(len, ids)), [row.count(self._end_id) for row in ids]):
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


def _batches(lengths: Sequence[int], kinds: Sequence[int]) -> Iterator[list[int]]:
    """Positions of one kind, the longest first."""
    batch, tokens = list[int](), 0
    for row in sorted(range(len(lengths)), key=lambda row: (kinds[row], -lengths[row])):
        padded = (len(batch) + 1) * lengths[batch[0]] if batch else 0
        most = min(BATCH_TOKENS, (tokens + lengths[row]) * (1 + _PADDING_SHARE) + _FREE_PADDING)
        if batch and (padded > most or kinds[row] != kinds[batch[0]]):
            yield batch
            batch, tokens = [], 0
        batch.append(row)
        tokens += lengths[row]
    if batch:
        yield batch


def _padded(rows: Sequence[Sequence[int]], mask: NDArray[Any], filler: int) -> NDArray[np.int64]:
    array = np.full(mask.shape, filler, np.int64)
    array[mask] = [item for row in rows for item in row]
    return array
