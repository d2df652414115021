"""A built model's assets as a checkpoint's files. Its metadata, which users edit, has the last word."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from fbmodel.errors import ValidationError
from fbmodel.formats.safetensors.built.stages import (
    MODULES,
    NETWORK,
    PIPELINE,
    derived_files,
    listing,
    message_config,
)
from fbmodel.formats.safetensors.built.weights import EMBEDDING, is_built, main_dtype
from fbmodel.ir.lazy_dict import LazyDict
from fbmodel.ir.model import Model
from fbmodel.ir.tensors import AnyTensor

T = TypeVar("T")

CONFIG, TOKENIZER_CONFIG = "config.json", "tokenizer_config.json"
# What transformers 4 and 5 both call a tokenizer that is no more than its tokenizer.json.
PLAIN_TOKENIZER = "PreTrainedTokenizerFast"

_PROBLEMS = {
    "softmax": "single_label_classification",
    "sigmoid": "multi_label_classification",
    "none": "regression",
}
_RANK_ACTIVATIONS = {
    "sigmoid": "torch.nn.modules.activation.Sigmoid",
    "none": "torch.nn.modules.linear.Identity",
}
# What tells Qwen's way of splitting a text from the others, as a tokenizer.json spells it.
_QWEN_SPLITS = rb"[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}|"


def json_asset(model: Model, name: str) -> dict[str, Any]:
    """Empty if there is none."""
    try:
        if isinstance(content := json.loads(model.assets.get(name, b"{}")), dict):
            return content
        raise ValueError(f"it is a {type(content).__name__}")
    except (ValueError, RecursionError) as error:
        raise ValidationError(f"has an asset {name!r} that is no JSON object ({error})") from None


def as_json(content: Any) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def network_config(model: Model) -> dict[str, Any]:
    """The stored one may name the checkpoint's class, where a task chose another."""
    if CONFIG not in model.assets:
        raise ValidationError(f"has no {CONFIG}; build or convert it from its checkpoint's folder")
    config = json_asset(model, CONFIG)
    if model.module is None or not is_built(model):
        return config
    config["architectures"] = [model.module.class_name]
    # A build runs transformers' own class, and keeps no code.
    config.pop("auto_map", None)
    if labels := [str(label) for label in _setting(model, "labels", list)]:
        # transformers leaves out the labels if they are its two default ones.
        if len(labels) != (count := len(config.get("id2label", config.get("label_names", range(2))))):
            raise ValidationError(f"has {count} classes, and {len(labels)} labels; set the metadata 'labels'")
        if config.get("model_type") == "timm_wrapper":
            config["label_names"] = labels
        else:
            config["id2label"] = {str(n): label for n, label in enumerate(labels)}
            config["label2id"] = {label: n for n, label in enumerate(labels)}
    if "text.activation" in model.metadata:
        problem = config.get("problem_type")
        implied = "sigmoid" if len(labels) == 1 or problem == _PROBLEMS["sigmoid"] else "softmax"
        wanted = _PROBLEMS.get(_setting(model, "text.activation", str), _PROBLEMS["none"])
        if wanted != (problem if problem == _PROBLEMS["none"] else _PROBLEMS[implied]):
            config["problem_type"] = wanted
    return config


def checkpoint_files(model: Model, weights: Mapping[str, AnyTensor]) -> LazyDict[bytes]:
    """All but those with weights."""
    config = network_config(model)
    dtype = main_dtype(weights)
    set_dtype(config, str(dtype) if dtype and not dtype.is_packed else "float32")
    changed: dict[str, Any] = {CONFIG: config}
    if "text.max_length" in model.metadata:
        if model.metadata["task"] == EMBEDDING and MODULES not in model.assets:
            changed |= derived_files(model)
        _add_pipeline(model, changed)
        _add_tokenizer(model, changed)
    files = LazyDict[bytes](model.assets)
    files.update({name: as_json(content) for name, content in changed.items()})
    return files


def tokenizer_losses(model: Model) -> list[str]:
    """For this type of model, transformers keeps only the vocabulary of a folder's tokenizer."""
    is_qwen = json_asset(model, CONFIG).get("model_type") == "qwen2"
    if not is_qwen or _QWEN_SPLITS in model.assets.get("tokenizer.json", _QWEN_SPLITS):
        return []
    return ["how its tokenizer splits a text, since transformers does that in Qwen's way for any qwen2 model"]


def set_dtype(config: dict[str, Any], dtype: str) -> None:
    """Also in the configs of its parts."""
    config["dtype"] = dtype
    config.pop("torch_dtype", None)
    for part in config.values():
        if isinstance(part, dict) and "model_type" in part and "dtype" in part:
            set_dtype(part, dtype)


def _add_pipeline(model: Model, files: dict[str, Any]) -> None:
    """What sentence-transformers reads."""
    own, config = files.get(PIPELINE) or json_asset(model, PIPELINE), files[CONFIG]
    if "text.rank_activation" in model.metadata and len(config.get("id2label", ())) == 1:
        name = _RANK_ACTIVATIONS.get(_setting(model, "text.rank_activation", str), _RANK_ACTIVATIONS["none"])
        older = config.get("sentence_transformers")
        config["sentence_transformers"] = (older if isinstance(older, dict) else {}) | {"activation_fn": name}
        own["activation_fn"] = name
    prompts, default = _setting(model, "text.prompts", dict), _setting(model, "text.default_prompt", str)
    network = json_asset(model, NETWORK)
    if MODULES not in files and MODULES not in model.assets:
        if "text.rank_activation" not in model.metadata or not any(prompts.values()):
            return
        # Without a list of stages, a CrossEncoder reads no prompts.
        files[MODULES] = listing(())
        own["model_type"], network["transformer_task"] = "CrossEncoder", "sequence-classification"
        if messages := _setting(model, "text.messages", dict):
            network |= message_config(str(messages.get("format")), embeds=False)
    network |= {f"{role}_length": n for role, n in _setting(model, "text.role_lengths", dict).items()}
    own["prompts"] = {str(name): str(prompt) for name, prompt in prompts.items()}
    own["default_prompt_name"] = default if default in prompts else None
    files[PIPELINE], files[NETWORK] = own, network | {"max_seq_length": _limit(model)}


def _add_tokenizer(model: Model, files: dict[str, Any]) -> None:
    settings, network = json_asset(model, TOKENIZER_CONFIG), json_asset(model, NETWORK)
    if settings.get("tokenizer_class") in (None, "TokenizersBackend"):
        settings["tokenizer_class"] = PLAIN_TOKENIZER
    # The tokenizer keeps a limit of its own where the file's came from elsewhere.
    text = files[CONFIG].get("text_config") or files[CONFIG]
    positions = text.get("max_position_embeddings") or text.get("n_positions")
    is_context = model.metadata["task"] == "text-generation" and _limit(model) == positions
    if "model_max_length" not in settings or not (is_context or network.get("max_seq_length")):
        settings["model_max_length"] = _limit(model)
    if side := _setting(model, "text.truncation_side", str):
        settings["truncation_side"] = "left" if side == "left" else "right"
    files[TOKENIZER_CONFIG] = settings | {
        str(role): str(token) for role, token in _setting(model, "text.special_tokens", dict).items()
    }
    if network.get("do_lower_case"):
        # The build put in this step, which sentence-transformers adds and the tokenizer alone does not.
        match (tokenizer := json_asset(model, "tokenizer.json")).get("normalizer"):
            case {"normalizers": [{"type": "Lowercase"}, *rest]}:
                normalizer = {"type": "Sequence", "normalizers": rest} if rest else None
                files["tokenizer.json"] = tokenizer | {"normalizer": normalizer}


def _limit(model: Model) -> int:
    if (limit := _setting(model, "text.max_length", int)) < 1:
        raise ValidationError("has the metadata 'text.max_length' below 1; set it with --set-json")
    return limit


def _setting(model: Model, key: str, kind: type[T]) -> T:
    if not isinstance(value := model.metadata.get(key, kind()), kind):
        raise ValidationError(
            f"has the metadata {key!r} of type {type(value).__name__}, and not {kind.__name__}; "
            "set it with --set-json"
        )
    return value
