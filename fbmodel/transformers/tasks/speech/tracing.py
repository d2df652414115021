"""The recipe for Whisper: an encoder of one window of sound, and a step whose rows all hear that window."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from fbmodel.ir.model import Model
from fbmodel.transformers import decoders
from fbmodel.transformers.decoders import Trial
from fbmodel.transformers.recipes import MethodToTrace, compiled_for_check
from fbmodel.transformers.sample_tokens import SampleTokens


class WhisperRecipe:
    """The encoder is most of the work and has one shape, so the trials share a single run of it."""

    def __init__(self, network: Any, tokens: SampleTokens, frames: int) -> None:
        self._config, self._forward, self._tokens = network.config, network.forward, tokens
        random = torch.Generator().manual_seed(0)
        self._features = torch.rand(1, network.config.num_mel_bins, frames, generator=random) * 2 - 1
        self._encoded: Tensor | None = None
        texts = ((tokens.texts(batch, cuts[-1])[0], cuts) for batch, cuts in decoders.trial_shapes(tokens))
        self.trials = [Trial(ids, torch.ones_like(ids), cuts) for ids, cuts in texts]

    def expected(self, trial: Trial) -> Tensor:
        """A row at a time and with no cache, so that it shares no mistake with what is traced."""
        rows = []
        for ids in trial.ids:
            outputs = self._forward(
                input_features=self._features,
                encoder_outputs=None if self._encoded is None else (self._encoded,),
                decoder_input_ids=ids[None],
                use_cache=False,
                return_dict=True,
            )
            self._encoded = outputs.encoder_last_hidden_state.detach()
            rows.append(outputs.logits[0, [cut - 1 for cut in trial.cuts]])
        return torch.cat(rows)

    def answers(self, model: Model, fused: bool) -> list[NDArray[Any]]:
        context = compiled_for_check(model, "encode").run({"input_features": self._features.numpy()})
        decoder = compiled_for_check(model, "decode")
        return [decoders.fed_in_parts(decoder, trial, context, fused) for trial in self.trials]

    def methods(self, fused: bool) -> dict[str, MethodToTrace]:
        config = self._config
        heads = config.decoder_attention_heads
        shape = 1, heads, config.max_source_positions, config.d_model // heads
        cross = [(torch.zeros(shape), torch.zeros(shape)) for _ in range(config.decoder_layers)]
        example = decoders.step_example(self._tokens, self.trials, cross, fused)
        example["kwargs"]["cross"], example["dynamic_shapes"]["cross"] = cross, [({}, {})] * len(cross)
        window = {"kwargs": {"input_features": self._features}, "dynamic_shapes": {"input_features": {}}}
        return {
            "encode": MethodToTrace(self._encode, window),
            "decode": MethodToTrace(lambda **inputs: self._step(fused, **inputs), example),
        }

    def _encode(self, input_features: Tensor) -> dict[str, Any]:
        layers, first = [self._config.decoder_layers] * 2, torch.zeros(1, 1, dtype=torch.int64)
        return decoders.cross_attention_cache(
            self._forward, layers, input_features=input_features, decoder_input_ids=first
        )

    def _step(self, fused: bool, **inputs: Any) -> dict[str, Any]:
        hidden, source_shape = torch.zeros(1, 1, self._config.d_model), (1, self._config.max_source_positions)
        return decoders.step_after_encoder(self._forward, fused, hidden, source_shape, inputs)
