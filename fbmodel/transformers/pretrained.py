"""from_pretrained: a transformers model over a file's own bytes."""

import json
from typing import Any

import transformers

from fbmodel.api import load
from fbmodel.errors import ValidationError
from fbmodel.ir.model import Model
from fbmodel.serializer.result import LoadResult
from fbmodel.storage import Source
from fbmodel.text.settings import GENERATION
from fbmodel.torch.file_hook import watch_files
from fbmodel.torch.weights import Weights
from fbmodel.transformers.loading import KERNEL_CHOICES


def from_pretrained(file: Source | LoadResult | Model, cls: Any = None, **options: Any) -> Any:
    """For a file that was built, or converted from a checkpoint's folder. No code from it is run.

    Parameters are copy-on-write views of the file, unless they are stored in blocks or change their dtype.
    `cls` is a model class or an Auto class, and `options` go to its `from_pretrained`.
    """
    source = file if isinstance(file, LoadResult | Model) else load(file, mode="cow")
    model, name = (source, "the model") if isinstance(source, Model) else (source.model, source._name)
    if "quantization" in model.metadata:
        raise ValidationError(f"{name}: is quantized for ONNX Runtime, and PyTorch cannot use those weights")
    config = options.pop("config", None) or _config(model, name)
    weights = (stored := Weights(source)).state_dict()
    if model.module is not None:
        # A build's other names are second ones, and its stages, such as 2_Dense, are no part of the network.
        weights = {
            key: tensor for key, tensor in weights.items() if key in model.module and not key[0].isdigit()
        }
    for key in [key for key in options if key != "dtype" and key in config.to_dict()]:
        setattr(config, key, options.pop(key))
    network = _model_class(model, name, config, cls).from_pretrained(
        None, config=config, state_dict=weights, **options
    )
    module = network[0] if isinstance(network, tuple) else network
    watch_files(module, stored.viewed_files())
    if GENERATION in model.assets and "generation_config" not in options:
        settings = transformers.GenerationConfig.from_dict(_json(model, name, GENERATION))
        module.generation_config = settings
    return network


def _config(model: Model, name: str) -> Any:
    if "config.json" not in model.assets:
        raise ValidationError(
            f"{name}: has no config.json; build or convert it from its folder, or give config="
        )
    fields = {
        k: v
        for k, v in _json(model, name, "config.json").items()
        if not k.removesuffix("_internal").endswith(tuple(KERNEL_CHOICES))
    }
    if (kind := fields.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise ValidationError(f"{name}: transformers does not know the model type {kind!r}")
    return transformers.CONFIG_MAPPING[kind].from_dict(fields)


def _model_class(model: Model, name: str, config: Any, cls: Any) -> Any:
    """An Auto class cannot take weights that are loaded already."""
    if cls is None:
        names = [model.module.class_name if model.module else "", *(config.architectures or ())]
        found = (getattr(transformers, each, None) for each in names if each)
        cls = next(
            (c for c in found if isinstance(c, type) and issubclass(c, transformers.PreTrainedModel)),
            transformers.AutoModel,
        )
    if (mapping := getattr(cls, "_model_mapping", None)) is None:
        return cls
    if type(config) not in mapping:
        raise ValidationError(f"{name}: {cls.__name__} has no class for the model type {config.model_type!r}")
    classes = mapping[type(config)]
    return classes[0] if isinstance(classes, tuple) else classes


def _json(model: Model, name: str, asset: str) -> dict[str, Any]:
    try:
        return dict(json.loads(model.assets[asset]))
    except (ValueError, TypeError) as error:
        raise ValidationError(f"{name}: the asset {asset!r} is no JSON object ({error})") from None
