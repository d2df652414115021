"""Feed tokens to a decoder, which keeps its cache of keys and values from step to step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.interop.engine import SOURCES
from fbmodel.runtime.executable import Executable
from fbmodel.runtime.preallocated import PreallocatedSequence

# Attention works through the masked half of a part too, and takes memory by its size. Smaller parts would
# slow the products.
TOKENS_AT_ONCE = 256
# An input of those decoders whose rotary positions depend on how long the whole text is.
TEXT_LENGTH = "text_length"


class Decoding:
    """One sequence, or a batch of one length. `context` has the further inputs of each step, as an encoder
    gave them. `longest` is the most tokens that a sequence will get, if that is known.
    """

    def __init__(
        self, decoder: Executable, context: dict[str, Any], *, in_place: bool, longest: int | None = None
    ) -> None:
        self._sequence = PreallocatedSequence(decoder, longest) if in_place else decoder.start()
        self._context, self._length, self._rows = context, 0, 1
        self._takes_length = TEXT_LENGTH not in context and any(v.name == TEXT_LENGTH for v in decoder.inputs)
        self._expected = 0
        taken = decoder._session.get_inputs() if context and decoder.inputs else ()
        self._for_all_rows = {value.name for value in taken if value.shape[:1] in ([1], [SOURCES])}

    def expect(self, length: int) -> None:
        """The tokens up to `length` will count as if they had come at once."""
        self._expected = max(self._expected, length)

    def feed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """The logits of what follows."""
        self.expect(self._length + len(tokens))
        for start in range(0, len(tokens), TOKENS_AT_ONCE):
            logits: NDArray[np.float32] = self.step(
                np.array([tokens[start : start + TOKENS_AT_ONCE]], np.int64)
            )[0]
        return logits

    def step(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        """The logits of each row. After its first step, a batch of several goes on by one token."""
        self._length, self._rows = self._length + ids.shape[1], len(ids)
        mask = np.ones((len(ids), self._length), np.int64)
        feed, sequence = {"input_ids": ids, "attention_mask": mask, **self._context}, self._sequence
        if self._takes_length:
            feed[TEXT_LENGTH] = np.array([max(self._length, self._expected)], np.int64)
        outputs = (
            sequence.run(feed, self._length)
            if isinstance(sequence, PreallocatedSequence)
            else sequence.run(feed)
        )
        logits: NDArray[np.float32] = outputs["logits"]
        return logits

    def select(self, rows: NDArray[np.intp]) -> None:
        """Row n goes on from where row `rows[n]` is. All rows must have the same context."""
        if len(rows) != self._rows:
            self._context = {
                name: array if name in self._for_all_rows else array[rows]
                for name, array in self._context.items()
            }
            self._rows = len(rows)
        if isinstance(sequence := self._sequence, PreallocatedSequence):
            sequence.select(rows, self._length)
        elif state := sequence._state:
            sequence._state = {name: part[rows] if part.ndim > 1 else part for name, part in state.items()}


def encoded(encoder: Executable, ids: NDArray[np.int64], mask: NDArray[np.int64]) -> dict[str, Any]:
    """The `context` of the decoder that goes with `encoder`."""
    return encoder.run({"input_ids": ids, "attention_mask": mask}) | {"encoder_attention_mask": mask}
