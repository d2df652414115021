"""The recipe for Whisper: an encoder of one window of sound, and a step whose rows all hear that window."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.cache_utils import EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from fbmodel.ir.model import Model
from fbmodel.transformers.attention import TracedCache
from fbmodel.transformers.decoders import Pairs, Trial, fed_in_parts, pairs_in, step_example, trial_shapes
from fbmodel.transformers.recipes import Traced, compiled_for_check
from fbmodel.transformers.trials import Tokens


class Transcription:
    """The encoder is most of the work and has one shape, so the trials share a single run of it."""

    def __init__(self, network: Any, tokens: Tokens, frames: int) -> None:
        self._config, self._forward, self._tokens = network.config, network.forward, tokens
        random = torch.Generator().manual_seed(0)
        self._features = torch.rand(1, network.config.num_mel_bins, frames, generator=random) * 2 - 1
        self._heard: Tensor | None = None
        texts = ((tokens.texts(batch, cuts[-1])[0], cuts) for batch, cuts in trial_shapes(tokens))
        self.trials = [Trial(ids, torch.ones_like(ids), cuts) for ids, cuts in texts]

    def expected(self, trial: Trial) -> Tensor:
        """A row at a time and with no cache, so that it shares no mistake with what is traced."""
        rows = []
        for ids in trial.ids:
            outputs = self._forward(
                input_features=self._features,
                encoder_outputs=None if self._heard is None else (self._heard,),
                decoder_input_ids=ids[None],
                use_cache=False,
                return_dict=True,
            )
            self._heard = outputs.encoder_last_hidden_state.detach()
            rows.append(outputs.logits[0, [cut - 1 for cut in trial.cuts]])
        return torch.cat(rows)

    def answers(self, model: Model, fused: bool) -> list[NDArray[Any]]:
        context = compiled_for_check(model, "encode").run({"input_features": self._features.numpy()})
        decoder = compiled_for_check(model, "decode")
        return [fed_in_parts(decoder, trial, context, fused) for trial in self.trials]

    def methods(self, fused: bool) -> dict[str, Traced]:
        config = self._config
        heads = config.decoder_attention_heads
        shape = 1, heads, config.max_source_positions, config.d_model // heads
        cross = [(torch.zeros(shape), torch.zeros(shape)) for _ in range(config.decoder_layers)]
        example = step_example(self._tokens, self.trials, cross, fused)
        example["kwargs"]["cross"], example["dynamic_shapes"]["cross"] = cross, [({}, {})] * len(cross)
        window = {"kwargs": {"input_features": self._features}, "dynamic_shapes": {"input_features": {}}}
        return {
            "encode": Traced(self._encode, window),
            "decode": Traced(lambda **inputs: self._step(fused, **inputs), example),
        }

    def _encode(self, input_features: Tensor) -> dict[str, Any]:
        """Of the decoder's first step, only its keys and values for the sound are kept."""
        cache = EncoderDecoderCache(*(TracedCache.empty(self._config.decoder_layers) for _ in range(2)))
        first = torch.zeros(1, 1, dtype=torch.int64)
        self._forward(input_features=input_features, decoder_input_ids=first, cache=cache, use_cache=True)
        return {"cross": pairs_in(cache.cross_attention_cache)}

    def _step(
        self, fused: bool, input_ids: Tensor, attention_mask: Tensor, past: Pairs, cross: Pairs
    ) -> dict[str, Any]:
        own = TracedCache.of_past(past, input_ids, attention_mask, fused=fused)
        outputs = self._forward(
            # With its keys and values at hand, the decoder does not look into this.
            encoder_outputs=BaseModelOutput(last_hidden_state=torch.zeros(1, 1, self._config.d_model)),
            decoder_input_ids=input_ids,
            decoder_attention_mask=attention_mask,
            cache=EncoderDecoderCache(
                own, TracedCache.of_source(cross, 1, self._config.max_source_positions)
            ),
            use_cache=True,
            return_dict=True,
        )
        return {"logits": outputs.logits[:, -1], "present": pairs_in(own)}
