"""The stages that sentence-transformers puts after a network: pooling, dense layers and normalization."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fbmodel.errors import UnsupportedFormatError
from fbmodel.torch.filling import load_into
from fbmodel.transformers.checkpoint import Checkpoint

# Older checkpoints have a flag for each mode, and the results are joined in this order.
_MODE_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.Sigmoid, nn.SiLU)}


class Pooling(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        modes = config.get("pooling_mode") or [
            m for m, flag in _MODE_FLAGS.items() if config.get(f"pooling_mode_{flag}")
        ]
        self.modes = [modes] if isinstance(modes, str) else list(modes) or ["mean"]
        self.includes_prompt = config.get("include_prompt", True)
        if unknown := set(self.modes) - _MODE_FLAGS.keys():
            raise ValueError(f"the pooling mode {min(unknown)!r} is not known")

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        weights = mask.unsqueeze(-1).to(tokens.dtype)
        return torch.cat([_pooled(tokens, weights, mode) for mode in self.modes], dim=-1)


def _pooled(tokens: Tensor, weights: Tensor, mode: str) -> Tensor:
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
        name = config.get("activation_function", "Tanh").rpartition(".")[2]
        if name not in _ACTIVATIONS:
            raise ValueError(f"the activation {name!r} is not known")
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
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)


class Truncate(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, x: Tensor) -> Tensor:
        return x[:, : self.width]


_LATER_STAGES = {kind.__name__: kind for kind in (Dense, LayerNorm, Normalize)}


def network_folder(checkpoint: Checkpoint) -> Path:
    return checkpoint.path(next((path for kind, path in _listed(checkpoint) if kind == "Transformer"), ""))


def has_pooling(checkpoint: Checkpoint) -> bool:
    return any(kind == "Pooling" for kind, _ in _listed(checkpoint))


def load_stages(checkpoint: Checkpoint) -> dict[str, nn.Module]:
    """By their folders' names, with the pooling first. A checkpoint that lists none is pooled by its mean."""
    listed = [(kind, path) for kind, path in _listed(checkpoint)[1:] if kind != "Dropout"]
    stages: dict[str, nn.Module] = {} if listed else {"1_Pooling": Pooling({})}
    for kind, path in listed:
        config = checkpoint.json(path, "config.json")
        known = _LATER_STAGES if stages else {"Pooling": Pooling}
        if kind not in known or config.get("module_input_name", "sentence_embedding") != "sentence_embedding":
            raise _unknown_stage(checkpoint, kind)
        with checkpoint.failing_to(f"read its stage {path!r}"):
            stages[path.replace(".", "_") or f"{len(stages) + 1}_{kind}"] = stage = known[kind](config)
            if stage.state_dict():
                load_into(stage, checkpoint.path(path))
    if width := checkpoint.json("config_sentence_transformers.json").get("truncate_dim"):
        stages[f"{len(listed) + 2}_Truncate"] = Truncate(width)
    return stages


def refuse_stages(checkpoint: Checkpoint) -> None:
    """For the tasks whose answer is the network's own."""
    for kind, _ in _listed(checkpoint)[1:]:
        raise _unknown_stage(checkpoint, kind)


def _unknown_stage(checkpoint: Checkpoint, kind: str) -> UnsupportedFormatError:
    return UnsupportedFormatError(
        f"{checkpoint.name}: modules.json has a stage {kind!r} that cannot be built there, and the model "
        "would be wrong without it"
    )


def _listed(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """Each stage's class name and folder. One from the repository's own code keeps its whole name."""
    with checkpoint.failing_to("read its modules.json"):
        listed = [
            (kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, stage["path"])
            for stage in checkpoint.json("modules.json")
            for kind in [stage["type"]]
        ]
    if listed and listed[0][0] != "Transformer":
        raise _unknown_stage(checkpoint, listed[0][0])
    return listed
