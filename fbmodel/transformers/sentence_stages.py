"""The stages that sentence-transformers puts after a network, such as pooling and dense layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fbmodel.errors import UnsupportedFormatError
from fbmodel.formats.known_files import STAGE
from fbmodel.formats.safetensors.built.settings import as_json
from fbmodel.formats.safetensors.built.stages import (
    MODE_FLAGS,
    MODULES,
    NETWORK,
    PIPELINE,
    listing,
    message_config,
    pooling_config,
)
from fbmodel.text.settings import Task
from fbmodel.torch.weights import state_dict
from fbmodel.transformers.checkpoint import Checkpoint
from fbmodel.transformers.sentence_files import (
    CROSS_ENCODER,
    EMBEDDER,
    SentenceFiles,
    listed_stages,
    network_json,
    saved_as,
    unknown_stage,
)
from fbmodel.transformers.sentence_keys import STAGES

_ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.Sigmoid, nn.SiLU)}


class Pooling(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        modes = config.get("pooling_mode") or [mode for mode, flag in MODE_FLAGS.items() if config.get(flag)]
        self.modes = [modes] if isinstance(modes, str) else list(modes) or ["mean"]
        self.includes_prompt = config.get("include_prompt", True)
        if unknown := set(self.modes) - MODE_FLAGS.keys():
            raise ValueError(f"the pooling mode {min(unknown)!r} is not known")

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        weights = mask.unsqueeze(-1).to(tokens.dtype)
        return torch.cat([pooled(tokens, weights, mode) for mode in self.modes], dim=-1)


def pooled(tokens: Tensor, weights: Tensor, mode: str) -> Tensor:
    if mode == "max":
        return tokens.masked_fill(weights == 0, -torch.inf).amax(dim=1)
    if mode in ("cls", "lasttoken"):
        wanted = 1 if mode == "cls" else weights.sum(dim=1, keepdim=True)
        weights = weights * (weights.cumsum(dim=1) == wanted)
    elif mode == "weightedmean":
        weights = weights * torch.ones_like(weights).cumsum(dim=1)
    total = weights.sum(dim=1).clamp(min=1e-9)
    return (tokens * weights).sum(dim=1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class Dense(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        sizes = config["in_features"], config["out_features"]
        self.linear = nn.Linear(*sizes, bias=config.get("bias", True))
        path = config.get("activation_function", "torch.nn.Tanh")
        if (name := path.rpartition(".")[2]) not in _ACTIVATIONS or not path.startswith("torch."):
            raise ValueError(f"the activation {path!r} is not known")
        self.activation_function = _ACTIVATIONS[name]()
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, x: Tensor) -> Any:
        y = self.activation_function(self.linear(x))
        return y if self.residual is None else y + self.residual(x)


class LayerNorm(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config["dimension"])

    def forward(self, x: Tensor) -> Any:
        return self.norm(x)


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)


class Truncate(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, x: Tensor) -> Tensor:
        return x[:, : self.width]


class LogitScore(nn.Module):
    """A causal model's score: how much likelier one next token is than another, such as "yes" than "no"."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.true, self.false = config["true_token_id"], config.get("false_token_id")

    def forward(self, logits: Tensor) -> Tensor:
        score = logits[:, self.true : self.true + 1]
        return score if self.false is None else score - logits[:, self.false : self.false + 1]


_VECTOR, _SCORES = "sentence_embedding", "scores"
# Each kind of stage, with the names of what it takes and gives unless its config has others.
_STAGES: dict[str, tuple[Callable[[dict[str, Any]], nn.Module], str, str | None]] = {
    "Pooling": (Pooling, "token_embeddings", _VECTOR),
    "LogitScore": (LogitScore, "causal_logits", _SCORES),
    "Dense": (Dense, _VECTOR, None),
    "LayerNorm": (LayerNorm, _VECTOR, None),
    "Normalize": (lambda config: Normalize(), _VECTOR, None),
}


def task_of_stages(checkpoint: Checkpoint) -> Task | None:
    """None if it is the network's to say."""
    if saved_as(checkpoint) != CROSS_ENCODER:
        takes_pooled = SentenceFiles(checkpoint, Task.EMBEDDING).network.get("module_output_name") == _VECTOR
        return Task.EMBEDDING if takes_pooled or "Pooling" in dict(listed_stages(checkpoint)) else None
    dense = [
        checkpoint.json(path, "config.json") for kind, path in listed_stages(checkpoint) if kind == "Dense"
    ]
    if dense and dense[-1].get("out_features") != 1:
        return Task.CLASSIFICATION
    return Task.RANKING if listed_stages(checkpoint)[1:] else None


def load_stages(checkpoint: Checkpoint, task: Task) -> dict[str, nn.Module]:
    """By their folders' names. Each takes what the one before gives, and the last gives the task's answer."""
    if not (files := SentenceFiles(checkpoint, task)).are_read:
        if task is Task.EMBEDDING:
            return {"1_Pooling": Pooling({"pooling_mode": _default_pooling(checkpoint)})}
        refuse_stages(checkpoint)
        return {}
    stages, given = dict[str, nn.Module](), files.handed_on
    for kind, path in files.stages:
        config = checkpoint.json(path, "config.json") if path else {}
        if kind not in STAGES:
            raise unknown_stage(checkpoint, kind)
        with checkpoint.failing_to(f"read its stage {path!r}"):
            STAGES[kind].check(config, checkpoint.name, f"{path}/config.json")
            if kind == "Dropout":
                continue
            make, takes, gives = _STAGES[kind]
            is_first = takes != _VECTOR
            has_rows = stages or files.output == "pooler_output"
            if (config.get("module_input_name") or takes) != given or is_first == bool(has_rows):
                raise unknown_stage(checkpoint, kind)
            given = gives or config.get("module_output_name") or given
            stages[_stage_name(len(stages) + 1, kind, path)] = stage = make(config)
            if stage.state_dict():
                # A copy, since a checkpoint that was made of a built file is gone before its model is saved.
                stage.load_state_dict(state_dict(checkpoint.path(path)))
    if given != (wanted := _VECTOR if task is Task.EMBEDDING else _SCORES):
        raise UnsupportedFormatError(
            f"{checkpoint.name}: the stages in its {MODULES} end with {given!r}, and {task} needs {wanted!r}"
        )
    if task is Task.EMBEDDING and (width := files.pipeline.get("truncate_dim")):
        stages[f"{len(stages) + 2}_Truncate"] = Truncate(width)
    return stages


def score_count(stages: dict[str, nn.Module]) -> int:
    widths = [stage.linear.out_features for stage in stages.values() if isinstance(stage, Dense)]
    return widths[-1] if widths else 1


def _default_pooling(checkpoint: Checkpoint) -> str:
    """In a causal model, only the last token has seen the whole text."""
    config = network_json(checkpoint, "config.json")
    is_causal = next(iter(config.get("architectures") or ()), "").endswith("ForCausalLM")
    return "lasttoken" if is_causal and config.get("is_causal", True) else "mean"


def stage_assets(files: SentenceFiles, network: Any, message_format: str | None) -> dict[str, bytes]:
    """What sentence-transformers reads, but for weights, with the network moved to the top of the folder."""
    checkpoint, made = files.checkpoint, {PIPELINE: files.pipeline, NETWORK: files.stored_network()}
    if files.are_read:
        # Dropout changes no answer.
        kept = [(kind, path) for kind, path in files.stages if kind != "Dropout"]
        named = {_stage_name(n, kind, path): (kind, path) for n, (kind, path) in enumerate(kept, 1)}
        for name, (_, path) in named.items():
            made[f"{name}/config.json"] = checkpoint.json(path, "config.json") if path else {}
        stages = [(kind, name) for name, (kind, _) in named.items()]
    elif files.task is Task.EMBEDDING:
        width, stages = network.config.get_text_config().hidden_size, [("Pooling", "1_Pooling")]
        made["1_Pooling/config.json"] = pooling_config(width, [_default_pooling(checkpoint)])
        made[PIPELINE] = {"model_type": EMBEDDER}
        made[NETWORK] = message_config(message_format, embeds=True) if message_format else {}
    else:
        return {}
    return {MODULES: as_json(listing(stages))} | {n: as_json(each) for n, each in made.items() if each}


def _stage_name(position: int, kind: str, path: str) -> str:
    """A built file knows its stages from the network's own modules by this form."""
    return name if STAGE.fullmatch(name := path.strip("/")) else f"{position}_{kind}"


def refuse_stages(checkpoint: Checkpoint) -> None:
    """For the tasks whose answer is the network's own."""
    for kind, _ in listed_stages(checkpoint)[1:]:
        raise unknown_stage(checkpoint, kind)
