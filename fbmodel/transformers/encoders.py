"""Recipes for the models that answer in one run: embeddings, classes and features."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fbmodel.ir.model import Model
from fbmodel.torch.dimensions import CheckedSize
from fbmodel.torch.preparation import replaced
from fbmodel.transformers.recipes import MethodToTrace, compiled_for_check
from fbmodel.transformers.sample_tokens import SampleTokens
from fbmodel.transformers.sentence_stages import pooled

Inputs = dict[str, Tensor]

_LONGEST_TRIAL = 512


def _row_for_each_input(outputs: Iterable[Tensor], trial: Inputs) -> Tensor:
    return torch.cat([output.flatten(1) for output in outputs], dim=1)


def _row_for_each_token(outputs: Iterable[Tensor], trial: Inputs) -> Tensor:
    """What a model gives for padding is never read, and depends on how its attention is computed."""
    return torch.dstack(list(outputs))[trial["attention_mask"] == 1]


class EncoderRecipe(NamedTuple):
    function: Callable[..., dict[str, Tensor]]
    example: Inputs
    open_axes: dict[int, str]
    trials: Sequence[Inputs]
    # Joins the outputs for a trial into the rows that are compared.
    rows: Callable[[Iterable[Tensor], Inputs], Tensor] = _row_for_each_input

    def methods(self, fused: bool) -> dict[str, MethodToTrace]:
        shapes = [tensor.shape for trial in self.trials for tensor in trial.values()]
        axes = {n: CheckedSize.at(name, (s[n] for s in shapes)) for n, name in self.open_axes.items()}
        example = {"kwargs": self.example, "dynamic_shapes": dict.fromkeys(self.example, axes)}
        return {"forward": MethodToTrace(self.function, example)}

    def expected(self, trial: Inputs) -> Tensor:
        return self.rows(self.function(**trial).values(), trial)

    def answers(self, model: Model, fused: bool) -> list[NDArray[Any]]:
        run = compiled_for_check(model).run
        outputs = (run({name: tensor.numpy() for name, tensor in trial.items()}) for trial in self.trials)
        pairs = zip(outputs, self.trials, strict=True)
        return [self.rows(map(torch.tensor, each.values()), trial).numpy() for each, trial in pairs]


def for_stages(
    network: Any, output: str, stages: dict[str, nn.Module], result: str, tokens: SampleTokens
) -> EncoderRecipe:
    """The network's `output` through the stages is the `result`."""
    forward, later = _uncached(network), list(stages.values())
    pooling = later.pop(0) if output == "last_hidden_state" else None
    for name, stage in stages.items():
        network.add_module(name, stage.eval())

    def answer(**inputs: Tensor) -> dict[str, Tensor]:
        mask = inputs.pop("pooling_mask", inputs["attention_mask"])
        if pooling is not None:
            rows = pooling(forward(**inputs)[0], mask)
        elif output == "logits":
            rows = _last_logits(network, inputs)
        else:
            rows = forward(**inputs, return_dict=True)[output]
        for stage in later:
            rows = stage(rows)
        return {result: rows}

    has_pooling_mask = pooling is not None and not pooling.includes_prompt
    return _of_text(answer, tokens, has_pooling_mask)


def _last_logits(network: Any, inputs: Inputs) -> Any:
    """A causal model's own `forward` would compute those of every token, or of a short text's padding."""
    logits = network.get_output_embeddings()(_last_hidden(network, inputs))
    cap = getattr(network.config, "final_logit_softcapping", None)
    return torch.tanh(logits / cap) * cap if cap else logits


def _last_hidden(network: Any, inputs: Inputs) -> Tensor:
    hidden = network.base_model(**inputs, use_cache=False)[0]
    return pooled(hidden, inputs["attention_mask"].unsqueeze(-1).to(hidden.dtype), "lasttoken")


def for_classification(network: Any, tokens: SampleTokens) -> EncoderRecipe:
    """A decoder's head finds each text's last token as the last that is not the config's padding token."""
    forward, config = _uncached(network), network.config.get_text_config()
    # Without one it takes a lone text's very last, which may be the end token that the file pads with.
    by_mask = getattr(config, "pad_token_id", None) != tokens.pad_id and hasattr(network, "score")

    def classify(**inputs: Tensor) -> dict[str, Tensor]:
        if by_mask:
            return {"logits": network.score(_last_hidden(network, inputs))}
        with replaced(config, pad_token_id=tokens.pad_id):
            return {"logits": forward(**inputs, return_dict=True).logits}

    return _of_text(classify, tokens)


def for_each_token(network: Any, outputs: Sequence[str], tokens: SampleTokens) -> EncoderRecipe:
    forward = _uncached(network)

    def score(**inputs: Tensor) -> dict[str, Tensor]:
        given = forward(**inputs, return_dict=True)
        return {name: given[name] for name in outputs}

    return _of_text(score, tokens)._replace(rows=_row_for_each_token)


def _of_text(
    function: Callable[..., Any], tokens: SampleTokens, has_pooling_mask: bool = False
) -> EncoderRecipe:
    def inputs(batch: int, length: int) -> Inputs:
        ids, mask = tokens.texts(batch, min(length, tokens.max_length))
        later = mask * (mask.cumsum(dim=1) > mask.sum(dim=1, keepdim=True) // 2)
        given = {"input_ids": ids, "attention_mask": mask}
        given |= {"token_type_ids": later * tokens.second_type} if tokens.has_types else {}
        return given | ({"pooling_mask": later} if has_pooling_mask else {})

    trials = [inputs(3, 13), inputs(1, 1), inputs(1, 6), inputs(2, _LONGEST_TRIAL)]
    return EncoderRecipe(function, inputs(2, 9), {0: "batch", 1: "length"}, trials)


def _uncached(network: Any) -> Callable[..., Any]:
    takes_cache = "use_cache" in inspect.signature(network.forward).parameters
    return functools.partial(network.forward, **{"use_cache": False} if takes_cache else {})
