"""Feed tokens to a decoder, with a KV cache that no other generation shares."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.interop.engine import SOURCES
from fbmodel.runtime.executable import Executable
from fbmodel.text.stepping.decoder import PREFILL_CHUNK, Decoder, Logits
from fbmodel.text.stepping.kv_cache import KVCache

_LEAST_CAPACITY = 256


class DecodingState:
    """One sequence, or a batch of one length. `context` has the further inputs of each step, as an encoder
    gave them. `longest` is the most tokens that a sequence will get, if that is known.
    """

    def __init__(
        self, executable: Executable, context: dict[str, Any], *, in_place: bool, longest: int | None = None
    ) -> None:
        self._decoder, self._context = Decoder(executable, in_place=in_place), context
        # Any other graph gives its whole state anew with each step.
        self._sequence = None if in_place and self._decoder.layout else executable.start()
        self._cache: KVCache | None = None
        self._length, self._rows, self._expected, self._longest = 0, 1, 0, longest
        taken = executable._session.get_inputs() if context and executable.inputs else ()
        self._for_all_rows = {value.name for value in taken if value.shape[:1] in ([1], [SOURCES])}

    def expect(self, length: int) -> None:
        """The tokens up to `length` will count as if they had come at once."""
        self._expected = max(self._expected, length)

    def feed(self, tokens: Sequence[int]) -> Logits:
        """The logits of what follows."""
        self.expect(self._length + len(tokens))
        for start in range(0, len(tokens), PREFILL_CHUNK):
            logits: Logits = self.step(np.array([tokens[start : start + PREFILL_CHUNK]], np.int64))[0]
        return logits

    def step(self, ids: NDArray[np.int64]) -> Logits:
        """The logits of each row. After its first step, a batch of several goes on by one token."""
        length, self._rows = self._length + ids.shape[1], len(ids)
        inputs = self._decoder.inputs(ids, self._length, max(length, self._expected)) | self._context
        if self._sequence:
            logits: Logits = self._sequence.run(inputs)["logits"]
        else:
            if not self._cache or length > self._cache.capacity:
                capacity = max(length, self._longest or max(2 * length, _LEAST_CAPACITY))
                self._cache = self._copied(np.arange(len(ids)), capacity)
            logits = self._decoder.run(self._cache, inputs, self._length)
        self._length = length
        return logits

    def select(self, rows: NDArray[np.intp]) -> None:
        """Row n goes on from where row `rows[n]` is. All rows must have the same context."""
        if len(rows) != self._rows:
            self._context = {
                name: array if name in self._for_all_rows else array[rows]
                for name, array in self._context.items()
            }
            self._rows, self._cache = len(rows), self._cache and self._copied(rows, self._cache.capacity)
        elif self._cache:
            moved = np.flatnonzero(rows != np.arange(len(rows)))
            for array in self._cache.arrays.values():
                array[moved, :, : self._length] = array[rows[moved], :, : self._length]
        if (sequence := self._sequence) and (state := sequence._state):
            sequence._state = {name: part[rows] if part.ndim > 1 else part for name, part in state.items()}

    def _copied(self, rows: NDArray[np.intp], capacity: int) -> KVCache:
        cache = KVCache(self._decoder.layout, len(rows), capacity)
        for name, old in self._cache.arrays.items() if self._cache else ():
            cache.arrays[name][:, :, : self._length] = old[rows, :, : self._length]
        return cache


def encoded(encoder: Executable, ids: NDArray[np.int64], mask: NDArray[np.int64]) -> dict[str, Any]:
    """The `context` of the decoder that goes with `encoder`."""
    return encoder.run({"input_ids": ids, "attention_mask": mask}) | {"encoder_attention_mask": mask}
