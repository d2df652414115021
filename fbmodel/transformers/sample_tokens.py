"""Token ids to trace and to check a model with."""

import inspect
from typing import Any

import torch
from torch import Tensor

_PROSE = (
    "The harbour town woke slowly. Fishing boats came in before dawn, and by seven the market was loud with "
    "gulls and buyers. A teacher on her way to school stopped to ask the price of mackerel, decided that it "
    "was too high, and bought bread instead. Later it began to rain, as it does on 200 days a year. "
)


class SampleTokens:
    """Real sentences, so that the drift of a quantized model is that which its users will see."""

    def __init__(self, network: Any, tokenizer: Any, pad_id: int, max_length: int) -> None:
        self.pad_id, self.max_length = pad_id, max_length
        takes = inspect.signature(network.forward).parameters
        self.has_types = "token_type_ids" in tokenizer.model_input_names and "token_type_ids" in takes
        self.second_type = int(getattr(network.config, "type_vocab_size", 1) > 1)
        self._words = tokenizer(_PROSE, add_special_tokens=False)["input_ids"]
        framed = tokenizer(_PROSE)["input_ids"]
        start = next(n for n in range(len(framed)) if framed[n : n + len(self._words)] == self._words)
        self._before, self._after = framed[:start], framed[start + len(self._words) :]

    def texts(self, batch: int, length: int, *, padding_first: bool = False) -> tuple[Tensor, Tensor]:
        """Ids and a mask. Each row is a little shorter than the one before."""
        ids, mask = torch.full((batch, length), self.pad_id), torch.zeros(batch, length, dtype=torch.int64)
        for row in range(batch):
            size = max(length - 2 * row, 1)
            words = [self._words[(17 * row + n) % len(self._words)] for n in range(size)]
            text = ([*self._before, *words][: max(size - len(self._after), 0)] + self._after)[-size:]
            place = slice(length - size, None) if padding_first else slice(size)
            ids[row, place], mask[row, place] = torch.tensor(text), 1
        return ids, mask
