"""Classifying and embedding pictures."""

import logging
from typing import Any

import torch
from torch import Tensor

from fbmodel.errors import UnsupportedFormatError
from fbmodel.text.settings import Task
from fbmodel.transformers import sentence_stages, text_metadata
from fbmodel.transformers.encoders import EncoderRecipe
from fbmodel.transformers.recipes import Recipe
from fbmodel.transformers.tasks.draft import ModelDraft
from fbmodel.transformers.tasks.images.checking import check
from fbmodel.transformers.tasks.images.processors import PREPROCESSOR, preprocessing_of
from fbmodel.transformers.weights import stored_weights
from fbmodel.vision.model import CLASS_TOKEN
from fbmodel.vision.preprocessing import PREPROCESSING

__all__ = ["check", "recipe"]

_OUTPUTS = "logits", "last_hidden_state", "pooler_output"


def recipe(draft: ModelDraft) -> Recipe:
    network = draft.network
    if draft.task is Task.IMAGE_CLASSIFICATION:
        sentence_stages.refuse_stages(draft.checkpoint)
        draft.metadata["labels"] = text_metadata.labels(network.config)
    else:
        _drop_untrained_pooler(draft)
        draft.metadata[CLASS_TOKEN] = any(n.endswith("cls_token") for n, _ in network.named_parameters())
    channels, preprocessing = preprocessing_of(draft.checkpoint, network.config, draft.assets)
    if preprocessing and channels == 3:
        draft.metadata[PREPROCESSING] = preprocessing._asdict()
    else:
        logging.getLogger("fbmodel").warning(
            "%s: has no image processor for RGB, so its file will take pixel_values, and no pictures",
            draft.checkpoint.name,
        )
    size = preprocessing.final_size if preprocessing else _size_in_config(draft)
    return _encoder_recipe(network, (channels, *size))


def _drop_untrained_pooler(draft: ModelDraft) -> None:
    """A classifier's checkpoint lacks the layer that ViT's bare network ends in, so it would be random."""
    if hasattr(getattr(draft.network, "pooler", None), "dense"):
        stored = stored_weights(draft.checkpoint, draft.network.config)
        if not any(name.endswith("pooler.dense.weight") for name in stored):
            draft.network.pooler = None


def _size_in_config(draft: ModelDraft) -> list[int]:
    match getattr(draft.network.config, "image_size", None):
        case int(side):
            return [side, side]
        case [int(height), int(width)]:
            return [height, width]
    raise UnsupportedFormatError(
        f"{draft.checkpoint.name}: does not say how large its images are; give it a {PREPROCESSOR}"
    )


def _encoder_recipe(network: Any, shape: tuple[int, ...]) -> EncoderRecipe:
    forward, random = network.forward, torch.Generator().manual_seed(0)

    def outputs_for(pixel_values: Tensor) -> dict[str, Tensor]:
        outputs = forward(pixel_values=pixel_values, return_dict=True)
        return {name: outputs[name] for name in _OUTPUTS if name in outputs}

    example, *trials = ({"pixel_values": torch.randn(batch, *shape, generator=random)} for batch in (2, 1, 3))
    return EncoderRecipe(outputs_for, example, {0: "batch"}, trials)
