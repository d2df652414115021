"""from_pretrained: a transformers model over a file's own bytes."""

from typing import Any

import transformers
from transformers.models.auto.auto_factory import _get_model_class

from fbmodel.api import load
from fbmodel.errors import ValidationError
from fbmodel.formats.safetensors.built.blocks import without_blocks
from fbmodel.formats.safetensors.built.checkpoint import naming, warn_of_merging
from fbmodel.formats.safetensors.built.settings import CONFIG, json_asset, network_config, set_dtype
from fbmodel.formats.safetensors.built.weights import Tensors, check_usable, is_built, network_weights
from fbmodel.ir.model import Model
from fbmodel.ir.tensors import identity_of
from fbmodel.serializer.result import LoadResult
from fbmodel.storage import Source
from fbmodel.storage.urls import is_url
from fbmodel.text.settings import GENERATION
from fbmodel.torch.file_hook import watch_files
from fbmodel.torch.weights import TorchWeights
from fbmodel.transformers.loading import KERNEL_CHOICES


def from_pretrained(file: Source | LoadResult | Model, cls: Any = None, **options: Any) -> Any:
    """Make a transformers model of a file that was built, or converted from a checkpoint's folder.

    `file` is a path, a URL, a `LoadResult` or a `Model`. No code from it is run. `cls` is a model class or an
    Auto class, and `options` go to its `from_pretrained`. A built file gives float32 unless you pass `dtype`.
    Parameters are copy-on-write views of the file, unless they change their dtype or their layout.
    """
    source = file if isinstance(file, LoadResult | Model) else load(file, mode="cow")
    model, name = (source, "the model") if isinstance(source, Model) else (source.model, source._name)
    with naming(f"{name}:"):
        check_usable(model)
        config = options.pop("config", None) or _config(model)
        # With every name of a tied weight, since the options may untie it.
        chosen = without_blocks(network_weights(model, config.to_dict(), tied_once=False))
        generation = json_asset(model, GENERATION)
    warn_of_merging(model)
    weights = (stored := _as_weights(source, model, chosen)).state_dict()
    for key in [key for key in options if key != "dtype" and key in config.to_dict()]:
        setattr(config, key, options.pop(key))
    network = _model_class(model, name, config, cls).from_pretrained(
        None, config=config, state_dict=weights, **options
    )
    module = network[0] if isinstance(network, tuple) else network
    # An adapter records this as its base, and transformers has made it "None".
    module.name_or_path = module.config.name_or_path = "" if isinstance(source, Model) else _place_of(source)
    watch_files(module, stored.viewed_files())
    if GENERATION in model.assets and module.can_generate() and "generation_config" not in options:
        module.generation_config = transformers.GenerationConfig.from_dict(generation)
    return network


def _place_of(loaded: LoadResult) -> str:
    file = loaded.origin.source
    return loaded.origin.folder or file.path or (file.name if is_url(file.name) else "")


def _as_weights(source: LoadResult | Model, model: Model, chosen: Tensors) -> TorchWeights:
    """`TorchWeights` may map the file again, to have views that can be written to."""
    stored, entries = TorchWeights(source), dict(model.tensors.entries())
    names = {identity_of(tensor): name for name, tensor in entries.items()}
    stored.entries = {
        name: stored.entries[names[key]] if (key := identity_of(tensor)) in names else tensor
        for name, tensor in chosen.items()
    }
    stored.persistent = list(chosen)
    return stored


def _config(model: Model) -> Any:
    if CONFIG not in model.assets:
        raise ValidationError(f"has no {CONFIG}; build or convert it from its folder, or give config=")
    fields = {
        k: v
        for k, v in network_config(model).items()
        if not k.removesuffix("_internal").endswith(tuple(KERNEL_CHOICES))
    }
    if (kind := fields.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise ValidationError(f"has the model type {kind!r}, which transformers does not know")
    if is_built(model):
        # As its graphs compute.
        set_dtype(fields, "float32")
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
    return _get_model_class(config, mapping)
