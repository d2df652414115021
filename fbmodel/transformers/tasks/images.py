"""Classifying and embedding pictures."""

from typing import Any

import torch
from torch import Tensor

from fbmodel.errors import UnsupportedFormatError
from fbmodel.ir.model import Model
from fbmodel.text.settings import Task
from fbmodel.transformers import describing, stages
from fbmodel.transformers.checkpoint import Checkpoint
from fbmodel.transformers.encoders import OneRun
from fbmodel.transformers.recipes import Recipe
from fbmodel.transformers.tasks.draft import Draft


def recipe(draft: Draft) -> Recipe:
    if draft.task is Task.IMAGE_CLASSIFICATION:
        stages.refuse_stages(draft.checkpoint)
        draft.metadata["labels"] = describing.labels(draft.network.config)
    return for_images(draft.network, draft.checkpoint)


def check(draft: Draft, model: Model) -> None:
    pass


def for_images(network: Any, checkpoint: Checkpoint) -> OneRun:
    forward, random = network.forward, torch.Generator().manual_seed(0)
    shape = getattr(network.config, "num_channels", 3), *_image_size(checkpoint, network.config)

    def see(pixel_values: Tensor) -> dict[str, Tensor]:
        outputs = forward(pixel_values=pixel_values, return_dict=True)
        return {
            name: outputs[name]
            for name in ("logits", "last_hidden_state", "pooler_output")
            if name in outputs
        }

    example, *trials = ({"pixel_values": torch.randn(batch, *shape, generator=random)} for batch in (2, 1, 3))
    return OneRun(see, example, {0: "batch"}, trials)


def _image_size(checkpoint: Checkpoint, config: Any) -> tuple[int, int]:
    """The height and width that the checkpoint's preprocessor gives."""
    settings = checkpoint.json("preprocessor_config.json")
    crop = settings.get("crop_size") if settings.get("do_center_crop", True) else None
    match crop or settings.get("size") or getattr(config, "image_size", None):
        case int(side) | {"shortest_edge": int(side)}:
            return side, side
        case {"height": int(height), "width": int(width)} | [int(height), int(width)]:
            return height, width
    raise UnsupportedFormatError(
        f"{checkpoint.name}: does not say how large its images are; save its preprocessor into its folder"
    )
