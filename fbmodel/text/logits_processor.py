"""What the settings of generation say of which tokens may come, and how likely each is."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fbmodel.text.arguments import BadArgument


class LogitsProcessor(NamedTuple):
    """Under transformers' names, and then OpenAI's. The penalties of the encoder look at `prompt`.

    `max_length` is the most tokens that the decoder will have, with those that it starts from.
    """

    eos_token_id: Sequence[int] = ()
    sequence_bias: Mapping[tuple[int, ...], float] = {}
    repetition_penalty: float = 1
    encoder_repetition_penalty: float = 1
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    bad_words_ids: Sequence[Sequence[int]] = ()
    min_length: int = 0
    min_new_tokens: int | None = None
    max_length: int = 0
    forced_bos_token_id: int | None = None
    forced_eos_token_id: Sequence[int] = ()
    remove_invalid_values: bool = False
    exponential_decay_length_penalty: tuple[int, float] | None = None
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    prompt: Sequence[int] = ()
    logit_bias: Mapping[int, float] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None

    def apply(self, logits: NDArray[Any], tokens: list[int], made: int) -> None:
        """`tokens` are all that the decoder has seen, of which it `made` the last.

        The order is that of transformers, and matters.
        """
        for run, bias in self.sequence_bias.items():
            if _leads_to_last(tokens, run):
                logits[run[-1]] += bias
        _penalize(logits, self.prompt, 1 / self.encoder_repetition_penalty)
        _penalize(logits, tokens, self.repetition_penalty)
        _ban(logits, self._banned(tokens, made))
        if len(tokens) == 1 and self.forced_bos_token_id is not None:
            _force(logits, [self.forced_bos_token_id])
        if len(tokens) == self.max_length - 1 and self.forced_eos_token_id:
            _force(logits, self.forced_eos_token_id)
        if self.remove_invalid_values:
            np.nan_to_num(logits, copy=False)
        if (decay := self.exponential_decay_length_penalty) and made > decay[0]:
            ends = [end for end in _within(logits, self.eos_token_id) if np.isfinite(logits[end])]
            with np.errstate(over="ignore", invalid="ignore"):
                growth = np.float32(np.float64(decay[1]) ** (made - decay[0]) - 1)
                logits[ends] = np.nan_to_num(logits[ends] + np.abs(logits[ends]) * growth)
        first_was_forced = len(tokens) - made == 1 and self.forced_bos_token_id is not None
        begins = made == (1 if first_was_forced else 0)
        _ban(logits, [*self.suppress_tokens, *(self.begin_suppress_tokens if begins else ())])
        if biases := self.logit_bias:
            if min(biases) < 0 or max(biases) >= len(logits):
                raise BadArgument(f"a biased token must be from 0 to {len(logits) - 1:,}", "logit_bias")
            logits[list(biases)] += list(biases.values())
        if self.presence_penalty or self.frequency_penalty:
            seen, counts = np.unique(np.array(tokens[len(tokens) - made :], np.intp), return_counts=True)
            logits[seen] -= (self.presence_penalty or 0) + (self.frequency_penalty or 0) * counts

    def _banned(self, tokens: list[int], made: int) -> list[int]:
        banned = _repeating(tokens, tokens, self.no_repeat_ngram_size)
        banned += _repeating(self.prompt, tokens, self.encoder_no_repeat_ngram_size)
        for run in self.bad_words_ids:
            if _leads_to_last(tokens, run) and (len(run) > 1 or run[0] not in self.eos_token_id):
                banned.append(run[-1])
        if len(tokens) < self.min_length if self.min_new_tokens is None else made < self.min_new_tokens:
            banned += self.eos_token_id
        return banned


def _within(logits: NDArray[Any], tokens: Sequence[int]) -> list[int]:
    return [token for token in tokens if 0 <= token < len(logits)]


def _ban(logits: NDArray[Any], tokens: Sequence[int]) -> None:
    if tokens:
        logits[_within(logits, tokens)] = -np.inf


def _leads_to_last(tokens: list[int], run: Sequence[int]) -> bool:
    return len(run) == 1 or tokens[1 - len(run) :] == list(run[:-1])


def _penalize(logits: NDArray[Any], tokens: Sequence[int], penalty: float) -> None:
    if penalty != 1:
        seen = logits[places := np.array(tokens, np.intp)]
        logits[places] = np.where(seen < 0, seen * penalty, seen / penalty)


def _force(logits: NDArray[Any], tokens: Sequence[int]) -> None:
    if min(tokens) < 0:
        raise IndexError(min(tokens))
    logits[:] = -np.inf
    logits[list(tokens)] = 0


def _repeating(earlier: Sequence[int], tokens: list[int], size: int) -> list[int]:
    """Those that, after `tokens`, would end a run of `size` which `earlier` has."""
    if not 0 < size <= min(len(earlier), len(tokens) + 1):
        return []
    runs = np.lib.stride_tricks.sliding_window_view(earlier, size)
    return list(runs[(runs[:, :-1] == tokens[len(tokens) + 1 - size :]).all(axis=1), -1].tolist())
