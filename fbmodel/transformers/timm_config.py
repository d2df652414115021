"""A timm checkpoint's config.json, before transformers' wrapper reads it."""

from typing import Any

from fbmodel.errors import MissingDependencyError, UnsupportedFormatError, require
from fbmodel.text.settings import Task
from fbmodel.transformers.checkpoint import Checkpoint
from fbmodel.transformers.keys import unfollowed

TIMM_TYPE = "timm_wrapper"
# `create_model` takes these for itself, and some make it read another file or fetch other weights.
_NOT_FOR_THE_NETWORK = (
    "pretrained",
    "pretrained_cfg",
    "pretrained_cfg_overlay",
    "checkpoint_path",
    "cache_dir",
    "features_only",
)


def check_timm_config(checkpoint: Checkpoint) -> None:
    """It passes any other library's."""
    if not isinstance(config := checkpoint.json("config.json"), dict):
        return
    if config.get("model_type", TIMM_TYPE) != TIMM_TYPE or not {"architecture", "model_type"} & config.keys():
        return
    if not isinstance(config.get("pretrained_cfg"), dict):
        raise UnsupportedFormatError(
            f"{checkpoint.name}: its config.json has no 'pretrained_cfg'; if it is a timm checkpoint, load "
            "it with timm and save it again with timm.models.save_for_hf"
        )
    try:
        timm = require("timm", "timm")
    except RuntimeError as error:
        raise MissingDependencyError(
            f"timm cannot be imported ({error}); install torch and torchvision from the same index"
        ) from error
    # A name such as "hf-hub:..." would have timm fetch another repository.
    if not isinstance(name := config.get("architecture"), str) or ":" in name or not timm.is_model(name):
        raise UnsupportedFormatError(
            f"{checkpoint.name}: timm {timm.__version__} has no architecture {name!r:.80}; a later one may"
        )
    for key in _NOT_FOR_THE_NETWORK:
        if isinstance(arguments := config.get("model_args"), dict) and arguments.get(key):
            raise unfollowed(checkpoint.name, "config.json", key, arguments[key])
    if not config.get("do_pooling", True):
        raise unfollowed(checkpoint.name, "config.json", "do_pooling", config["do_pooling"])


def timm_task(config: Any) -> Task:
    """timm names no class, and saves a network without a head as one of no labels."""
    return Task.IMAGE_CLASSIFICATION if config.num_labels else Task.IMAGE_FEATURES
