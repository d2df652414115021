"""Rotary positions that have one set of frequencies for short texts, and another for long ones.

transformers chooses by the last position of a call. A prompt is fed in parts, so the graph is told instead
how long the whole text is.
"""

import contextlib
from typing import Any
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from fbmodel.ir.model import Model
from fbmodel.text.stepping.decoder import TEXT_LENGTH
from fbmodel.transformers.decoders import DecoderRecipe, fed_in_parts
from fbmodel.transformers.loading import rotary_modules
from fbmodel.transformers.recipes import MethodToTrace, compiled_for_check


class LongRopeRecipe(DecoderRecipe):
    def methods(self, fused: bool) -> dict[str, MethodToTrace]:
        step, example = super().methods(fused)["forward"]
        choices = [(module, *_frequencies(module.config)) for module in rotary_modules(self._network)]

        def by_length(**inputs: Any) -> Any:
            length = inputs.pop(TEXT_LENGTH)
            with contextlib.ExitStack() as stack:
                for module, most, short, long in choices:
                    chosen = torch.where(length > most, long, short)
                    stack.enter_context(mock.patch.dict(module._buffers, inv_freq=chosen))
                    stack.enter_context(mock.patch.object(module, "rope_type", "default"))
                return step(**inputs)

        more = {
            "kwargs": example["kwargs"] | {TEXT_LENGTH: torch.tensor([1])},
            "dynamic_shapes": example["dynamic_shapes"] | {TEXT_LENGTH: {}},
        }
        return {"forward": MethodToTrace(by_length, {**example, **more})}

    def answers(self, model: Model, fused: bool) -> list[NDArray[Any]]:
        decoder = compiled_for_check(model)
        return [
            fed_in_parts(decoder, trial, {TEXT_LENGTH: np.array(trial.cuts[-1:])}, fused)
            for trial in self.trials
        ]


def _frequencies(config: Any) -> tuple[int, Tensor, Tensor]:
    """The most tokens of a short text, and the frequencies of short and long ones."""
    most = config.rope_parameters["original_max_position_embeddings"]
    short, long = (ROPE_INIT_FUNCTIONS["longrope"](config, seq_len=n)[0] for n in (most, most + 1))
    return most, short, long
