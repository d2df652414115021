"""Feed tokens to a decoder, which keeps its cache of keys and values from step to step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.runtime.executable import Executable
from fbmodel.runtime.reserved import ReservedSequence

# Attention works through the masked half of a part too, and takes memory by its size. Smaller parts would
# slow the products.
_TOKENS_AT_ONCE = 256


class Decoding:
    """One sequence. `context` has the further inputs of each step, as an encoder gave them."""

    def __init__(self, decoder: Executable, context: dict[str, Any], *, in_place: bool) -> None:
        self._sequence = ReservedSequence(decoder) if in_place else decoder.start()
        self._context, self._length = context, 0

    def feed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """The logits of what follows."""
        for start in range(0, len(tokens), _TOKENS_AT_ONCE):
            ids = np.array([tokens[start : start + _TOKENS_AT_ONCE]], np.int64)
            self._length += ids.size
            feed = {"input_ids": ids, "attention_mask": np.ones((1, self._length), np.int64), **self._context}
            sequence = self._sequence
            outputs = (
                sequence.run(feed, self._length)
                if isinstance(sequence, ReservedSequence)
                else sequence.run(feed)
            )
        logits: NDArray[np.float32] = outputs["logits"][0]
        return logits


def encoded(encoder: Executable, ids: NDArray[np.int64], mask: NDArray[np.int64]) -> dict[str, Any]:
    """The `context` of the decoder that goes with `encoder`."""
    return encoder.run({"input_ids": ids, "attention_mask": mask}) | {"encoder_attention_mask": mask}
