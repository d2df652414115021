"""The recipe for generation: a step that keeps its keys and values, after an encoder if there is one."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.cache_utils import DynamicCache, EncoderDecoderCache, LinearAttentionCacheLayerMixin
from transformers.modeling_outputs import BaseModelOutput

from fbmodel.ir.model import Model
from fbmodel.runtime.executable import Executable
from fbmodel.text.decoding import DecodingState, encoded
from fbmodel.torch.dimensions import CheckedSize
from fbmodel.transformers.attention import TracedCache
from fbmodel.transformers.recipes import MethodToTrace, compiled_for_check
from fbmodel.transformers.sample_tokens import SampleTokens

Pairs = list[tuple[Tensor, Tensor]]

_LONGEST_TRIAL = 300
_WITH_CACHE = {"use_cache": True, "return_dict": True}
# All differ, so that the exporter takes no two of them for one.
_BATCH, _NEW, _PAST, _ROOM, _SOURCE = 2, 3, 4, 11, 9


class Trial(NamedTuple):
    """`ids` are fed in parts that end at `cuts`. `source` is the encoder's ids and mask, if it takes any."""

    ids: Tensor
    mask: Tensor
    cuts: list[int]
    source: tuple[Tensor, ...] = ()


class DecoderRecipe:
    def __init__(self, network: Any, tokens: SampleTokens) -> None:
        self._network, self._forward, self._tokens = network, network.forward, tokens
        self._has_encoder = bool(network.config.is_encoder_decoder)
        self._takes = inspect.signature(network.forward).parameters
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in self._takes else {}
        self._cache = self._example_cache(*tokens.texts(_BATCH, _SOURCE))
        self.trials = [self._trial(batch, cuts) for batch, cuts in trial_shapes(tokens)]

    def _trial(self, batch: int, cuts: list[int]) -> Trial:
        ids, mask = self._tokens.texts(batch, cuts[-1], padding_first=True)
        if self._has_encoder:
            ids, mask = ids[:1].repeat(batch, 1), torch.ones_like(mask)
        return Trial(ids, mask, cuts, self._tokens.texts(batch, min(cuts[-1] + 3, self._tokens.max_length)))

    def expected(self, trial: Trial) -> Tensor:
        """All at once and with no cache, so that it shares no mistake with what is traced."""
        if self._has_encoder:
            ids, mask = trial.source
            given = {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": trial.ids}
        else:
            given = {"input_ids": trial.ids, "attention_mask": trial.mask} | self._positions(trial.mask, 0)
        logits: Tensor = self._forward(**given, use_cache=False, return_dict=True).logits
        return logits[:, [cut - 1 for cut in trial.cuts]].flatten(0, 1)

    def answers(self, model: Model, fused: bool) -> list[NDArray[Any]]:
        decoder = compiled_for_check(model, "decode" if self._has_encoder else "forward")
        encoder, answers = compiled_for_check(model, "encode") if self._has_encoder else None, []
        for trial in self.trials:
            context = encoded(encoder, *(part.numpy() for part in trial.source)) if encoder else {}
            answers.append(fed_in_parts(decoder, trial, context, fused))
        return answers

    def methods(self, fused: bool) -> dict[str, MethodToTrace]:
        source_ids, source_mask = self._tokens.texts(_BATCH, _SOURCE)
        own, cross = self._cache
        example = step_example(self._tokens, self.trials, own, fused)
        if not self._has_encoder:
            return {"forward": MethodToTrace(lambda **inputs: self._step(fused, **inputs), example)}
        example["kwargs"] |= {"encoder_attention_mask": source_mask, "cross": cross}
        shapes = example["dynamic_shapes"]
        batch = shapes["input_ids"][0]
        length = CheckedSize.at("source", (trial.source[0].shape[1] for trial in self.trials))
        shapes["encoder_attention_mask"] = axes = {0: batch, 1: length}
        shapes["cross"] = [({0: batch, 2: length},) * 2] * len(cross)
        source = {"input_ids": source_ids, "attention_mask": source_mask}
        of_source = {"kwargs": source, "dynamic_shapes": dict.fromkeys(source, axes)}
        return {
            "encode": MethodToTrace(self._encode, of_source),
            "decode": MethodToTrace(lambda **inputs: self._decode(fused, **inputs), example),
        }

    @torch.no_grad()
    def _example_cache(self, ids: Tensor, mask: Tensor) -> tuple[Pairs, Pairs]:
        if "cache" not in self._takes:
            raise NotImplementedError("it keeps no cache of keys and values")
        layers = DynamicCache(config=self._network.config).layers
        is_recurrent = any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in layers)
        if is_recurrent or getattr(self._network, "_is_stateful", False):
            raise NotImplementedError("it keeps another state than keys and values")
        own, cross = DynamicCache(), DynamicCache()
        given: dict[str, Any] = {"cache": own}
        if self._has_encoder:
            given = {"decoder_input_ids": ids[:, :1], "cache": EncoderDecoderCache(own, cross)}
        self._forward(input_ids=ids, attention_mask=mask, use_cache=True, **given)
        return pairs_in(own), [(keys.contiguous(), values.contiguous()) for keys, values in pairs_in(cross)]

    def _step(self, fused: bool, input_ids: Tensor, attention_mask: Tensor, past: Pairs) -> dict[str, Any]:
        cache = TracedCache.of_past(past, input_ids, attention_mask, fused=fused)
        given = self._positions(attention_mask, cache.get_seq_length()) | self._last_only | _WITH_CACHE
        outputs = self._forward(input_ids=input_ids, attention_mask=attention_mask, cache=cache, **given)
        return {"logits": outputs.logits[:, -1], "present": pairs_in(cache)}

    def _encode(self, **source: Tensor) -> dict[str, Any]:
        layers, first = map(len, self._cache), source["input_ids"][:, :1]
        return cross_attention_cache(self._forward, layers, **source, decoder_input_ids=first)

    def _decode(self, fused: bool, encoder_attention_mask: Tensor, **inputs: Any) -> dict[str, Any]:
        forward = functools.partial(self._forward, attention_mask=encoder_attention_mask, **self._last_only)
        hidden = torch.zeros(*encoder_attention_mask.shape, self._network.config.hidden_size)
        return step_after_encoder(forward, fused, hidden, encoder_attention_mask.shape, inputs)

    def _positions(self, mask: Tensor, start: Any) -> dict[str, Any]:
        """Padding before a text does not count."""
        if "position_ids" not in self._takes:
            return {}
        return {"position_ids": (mask.cumsum(dim=1) - 1).clamp(min=0)[:, start:]}


def cross_attention_cache(
    forward: Callable[..., Any], layers: Iterable[int], **inputs: Any
) -> dict[str, Any]:
    """Of the decoder's first step, only its keys and values for the encoder's output are kept."""
    cache = EncoderDecoderCache(*map(TracedCache.empty, layers))
    forward(**inputs, cache=cache, use_cache=True)
    return {"cross": pairs_in(cache.cross_attention_cache)}


def step_after_encoder(
    forward: Callable[..., Any], fused: bool, hidden: Tensor, source_shape: Any, inputs: dict[str, Any]
) -> dict[str, Any]:
    """With its keys and values at hand, the decoder looks at no more than the shape of `hidden`."""
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    own = TracedCache.of_past(inputs["past"], ids, mask, fused=fused)
    outputs = forward(
        encoder_outputs=BaseModelOutput(last_hidden_state=hidden),
        decoder_input_ids=ids,
        decoder_attention_mask=mask,
        cache=EncoderDecoderCache(own, TracedCache.of_source(inputs["cross"], *source_shape)),
        **_WITH_CACHE,
    )
    return {"logits": outputs.logits[:, -1], "present": pairs_in(own)}


def trial_shapes(tokens: SampleTokens) -> list[tuple[int, list[int]]]:
    """Each trial's batch and cuts. The engine lets only a single text go on by several tokens at once."""
    longest = min(_LONGEST_TRIAL, tokens.max_length)
    return [(3, [7, 8, 9, 10]), (1, [1, 2, 6, 7]), (1, [5, longest - 2, longest - 1, longest])]


def step_example(tokens: SampleTokens, trials: Sequence[Trial], own: Pairs, fused: bool) -> dict[str, Any]:
    """What `capture` needs to trace a step. `own` shows the heads of each layer's keys and values."""
    ids, mask = (tokens.texts(_BATCH, length, padding_first=True) for length in (_NEW, _PAST + _NEW))
    room = _ROOM if fused else _PAST
    past = [tuple(t.new_zeros(_BATCH, t.shape[1], room, t.shape[3]) for t in pair) for pair in own]
    kwargs = {"input_ids": ids[0], "attention_mask": mask[1], "past": past}
    steps = [step for trial in trials for step in itertools.pairwise([0, *trial.cuts])]
    batch = CheckedSize.at("batch", (len(trial.ids) for trial in trials))
    shapes = {
        "input_ids": {0: batch, 1: CheckedSize.at("new", (end - start for start, end in steps))},
        "attention_mask": {0: batch, 1: CheckedSize.at("total", (end for _, end in steps))},
        "past": [({0: batch, 2: CheckedSize.at("past", (start for start, _ in steps))},) * 2] * len(past),
    }
    state = {f"past_{layer}_{n}": f"present_{layer}_{n}" for layer in range(len(past)) for n in (0, 1)}
    return {"kwargs": kwargs, "dynamic_shapes": shapes, "state": state}


def fed_in_parts(decoder: Executable, trial: Trial, context: dict[str, Any], fused: bool) -> NDArray[Any]:
    """The logits at each cut, in rows."""
    ids, mask, parts = trial.ids.numpy(), trial.mask.numpy(), list(itertools.pairwise([0, *trial.cuts]))
    if len(ids) == 1:
        decoding = DecodingState(decoder, context, in_place=fused)
        steps = [decoding.feed(ids[0, start:end].tolist())[None].copy() for start, end in parts]
    else:
        sequence = decoder.start()
        feeds = ({"input_ids": ids[:, a:b], "attention_mask": mask[:, :b]} for a, b in parts)
        steps = [sequence.run(feed | context)["logits"] for feed in feeds]
    return np.stack(steps, axis=1).reshape(len(ids) * len(parts), -1)


def pairs_in(cache: Any) -> Pairs:
    return [(layer.keys, layer.values) for layer in cache.layers]
