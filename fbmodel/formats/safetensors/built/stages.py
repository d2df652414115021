"""The files that list and configure the stages of sentence-transformers, for a build that lacks them.

Some stored files have none, so they are read off the module tree and the graphs.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from fbmodel.errors import ValidationError
from fbmodel.formats.safetensors.built.weights import stages_of, state_of
from fbmodel.ir.graph import Graph
from fbmodel.ir.model import Model
from fbmodel.ir.module import Module

MODULES, PIPELINE, NETWORK = "modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"

# Older checkpoints have a flag for each mode, and the results are joined in this order.
MODE_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_PACKAGES = {"LogitScore": "cross_encoder.modules"}
# How often each of these operators lies on the way to a mode's result.
_TELLING = "ReduceMax", "ReduceSum", "CumSum", "Equal", "Sqrt"
_MODES = {
    (1, 0, 0, 1, 0): "max",
    (0, 2, 0, 0, 0): "mean",
    (0, 2, 0, 0, 1): "mean_sqrt_len_tokens",
    (0, 2, 1, 0, 0): "weightedmean",
    (0, 2, 1, 1, 0): "cls",
    (0, 3, 1, 1, 0): "lasttoken",
}


def listing(stages: Iterable[tuple[str, str]]) -> list[dict[str, Any]]:
    """A modules.json for the network, and then each kind and folder, by the names that most releases know."""
    return [
        {
            "idx": n,
            "name": str(n),
            "path": path,
            "type": f"sentence_transformers.{_PACKAGES.get(kind, 'models')}.{kind}",
        }
        for n, (kind, path) in enumerate([("Transformer", ""), *stages])
    ]


def pooling_config(width: int, modes: list[str], *, includes_prompt: bool = True) -> dict[str, Any]:
    flags = {flag: mode in modes for mode, flag in MODE_FLAGS.items()}
    fits_flags = modes == [mode for mode in MODE_FLAGS if mode in modes]
    chosen: Mapping[str, Any] = flags if fits_flags else {"pooling_mode": modes}
    return {"word_embedding_dimension": width, **chosen, "include_prompt": includes_prompt}


def message_config(message_format: str, *, embeds: bool) -> dict[str, Any]:
    """The settings of a network whose texts go through its chat template."""
    output, name = ("last_hidden_state", "token_embeddings") if embeds else ("logits", "scores")
    text = {"method": "forward", "method_output_name": output}
    modalities = {"text": text, "message": text | {"format": message_format}}
    return {"modality_config": modalities, "module_output_name": name}


def derived_files(model: Model) -> dict[str, Any]:
    """For an embedder."""
    stages, files = stages_of(model), dict[str, Any]()
    if not stages or model.graph is None:
        raise _underivable("its pooling")
    for name, stage in stages.items():
        try:
            if stage.class_name == "Truncate":
                files[PIPELINE] = {"truncate_dim": _width(model.graph.outputs[0])}
            else:
                files[f"{name}/config.json"] = _config(stage, model.graph)
        except (KeyError, IndexError, ValueError):
            raise _underivable(f"its stage {name!r}") from None
    kinds = ((stage.class_name, name) for name, stage in stages.items() if stage.class_name != "Truncate")
    return files | {MODULES: listing(kinds)}


def _config(stage: Module, whole: Graph) -> dict[str, Any]:
    state = state_of(stage)
    match stage.class_name:
        case "Pooling":
            graph = stage.methods["forward"].graph
            tokens = next((value for value in graph.inputs if value.name == "tokens"), None)
            includes_prompt = all(value.name != "pooling_mask" for value in whole.inputs)
            return pooling_config(_width(tokens), _modes(graph), includes_prompt=includes_prompt)
        case "Dense":
            outputs, inputs = state["linear.weight"].shape
            activation = stage.slot("activation_function").to_module().class_name
            return {
                "in_features": inputs,
                "out_features": outputs,
                "bias": "linear.bias" in state,
                "activation_function": f"torch.nn.{activation}",
            } | ({"use_residual": True} if "residual" in stage else {})
        case "LayerNorm":
            return {"dimension": state["norm.weight"].shape[0]}
        case "Normalize":
            return {}
    raise KeyError(stage.class_name)


def _modes(graph: Graph) -> list[str]:
    makers = {name: node for node in graph.nodes for name in node.outputs}
    last, modes = makers[result := graph.outputs[0].name], []
    for part in last.inputs if last.op_type == "Concat" else [result]:
        before, pending = {}, [part]
        while pending:
            if (name := pending.pop()) in makers and name not in before:
                before[name] = makers[name].op_type
                pending += makers[name].inputs
        counts = Counter(before.values())
        modes.append(_MODES[tuple(counts[operator] for operator in _TELLING)])  # type: ignore[index]
    return modes


def _width(value: Any) -> int:
    match getattr(getattr(value, "type", None), "shape", None):
        case [*_, int(width)]:
            return width
    raise ValueError


def _underivable(what: str) -> ValidationError:
    return ValidationError(
        f"has no {MODULES}, and its graphs no longer show {what}, without which it would answer otherwise; "
        "build it again from its checkpoint"
    )
