"""The stages that sentence-transformers puts after a network: pooling, dense layers and normalization."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fbmodel.errors import UnsupportedFormatError
from fbmodel.formats.safetensors.built.settings import as_json
from fbmodel.formats.safetensors.built.stages import (
    MODE_FLAGS,
    MODULES,
    NETWORK,
    PIPELINE,
    listing,
    pooling_config,
)
from fbmodel.torch.weights import state_dict
from fbmodel.transformers.checkpoint import Checkpoint

# The network's other settings say how to load it for the task that it was saved for.
_OF_ANY_TASK = "max_seq_length", "do_lower_case"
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
            stages[_stage_name(len(stages) + 1, kind, path)] = stage = known[kind](config)
            if stage.state_dict():
                # A copy, since a checkpoint that was made of a built file is gone before its model is saved.
                stage.load_state_dict(state_dict(checkpoint.path(path)))
    if width := checkpoint.json(PIPELINE).get("truncate_dim"):
        stages[f"{len(listed) + 2}_Truncate"] = Truncate(width)
    return stages


def network_settings(checkpoint: Checkpoint) -> Any:
    return checkpoint.json(str(network_folder(checkpoint).relative_to(checkpoint.folder)), NETWORK)


def stage_assets(checkpoint: Checkpoint, network: Any, *, embeds: bool) -> dict[str, bytes]:
    """What sentence-transformers reads, but for weights, with the network moved to the top of the folder."""
    listed, files = _listed(checkpoint), dict[str, Any]()
    own = {PIPELINE: checkpoint.json(PIPELINE), NETWORK: network_settings(checkpoint)}
    if embeds and len(listed) < 2:
        own[PIPELINE]["model_type"] = "SentenceTransformer"
        own[NETWORK] = {key: value for key, value in own[NETWORK].items() if key in _OF_ANY_TASK}
        width = network.config.get_text_config().hidden_size
        files = {MODULES: listing([("Pooling", "1_Pooling")])}
        files["1_Pooling/config.json"] = pooling_config(width, ["mean"])
    elif listed:
        # Dropout changes no answer.
        kept = [(kind, path) for kind, path in listed[1:] if kind != "Dropout"]
        named = {_stage_name(n, kind, path): (kind, path) for n, (kind, path) in enumerate(kept, 1)}
        files = {MODULES: listing((kind, name) for name, (kind, _) in named.items())}
        for name, (_, path) in named.items():
            files[f"{name}/config.json"] = checkpoint.json(path, "config.json") if path else {}
    return {name: as_json(content) for name, content in (files | own).items() if content}


def _stage_name(position: int, kind: str, path: str) -> str:
    return path.replace(".", "_").strip("/") or f"{position}_{kind}"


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
            for stage in checkpoint.json(MODULES)
            for kind in [stage["type"]]
        ]
    if listed and listed[0][0] != "Transformer":
        raise _unknown_stage(checkpoint, listed[0][0])
    return listed
