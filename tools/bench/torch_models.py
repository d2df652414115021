"""Real PyTorch models with inputs for them, shared by the tests and the benchmarks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers

# What `Recipe.load` needs of a hub repository.
FILES = ("config.json", "model.safetensors")


class Recipe(NamedTuple):
    """`inputs(batch, size)` gives keyword arguments; `size` is an image's side or a sequence's length.

    `example` is the batch and size to capture with, and `second` is another pair to run at.
    """

    repo: str
    model_class: str
    options: dict[str, Any]
    inputs: Callable[[int, int], dict[str, torch.Tensor]]
    dynamic_shapes: dict[str, dict[int, str]]
    example: tuple[int, int]
    second: tuple[int, int]

    def load(self, folder: Any = None) -> torch.nn.Module:
        """The pretrained module in eval mode, from a local folder or else from the hub."""
        model_class = getattr(transformers, self.model_class)
        return model_class.from_pretrained(folder or self.repo, **self.options).eval()


def images(batch: int, side: int) -> dict[str, torch.Tensor]:
    return {"pixel_values": torch.randn(batch, 3, side, side, generator=torch.Generator().manual_seed(0))}


def tokens(batch: int, length: int) -> dict[str, torch.Tensor]:
    """Random tokens, where each row has one more position of padding than the row before."""
    ids = torch.randint(1000, 20000, (batch, length), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(length) < (length - torch.arange(batch)).clamp(min=1)[:, None]
    return {"input_ids": ids, "attention_mask": mask.long()}


_IMAGE_AXES = {"pixel_values": {0: "batch", 2: "height", 3: "width"}}
_TOKEN_AXES = {name: {0: "batch", 1: "sequence"} for name in ("input_ids", "attention_mask")}

RECIPES = {
    "resnet-50": Recipe(
        "microsoft/resnet-50", "AutoModelForImageClassification", {}, images, _IMAGE_AXES, (2, 224), (1, 160)
    ),
    "minilm": Recipe(
        "sentence-transformers/all-MiniLM-L6-v2", "AutoModel", {}, tokens, _TOKEN_AXES, (2, 16), (3, 29)
    ),
    # Without its cache, which the stock exporter refuses as a result.
    "distilgpt2": Recipe(
        "distilbert/distilgpt2",
        "AutoModelForCausalLM",
        {"use_cache": False},
        tokens,
        _TOKEN_AXES,
        (2, 16),
        (3, 29),
    ),
}
# Apart from the rest, as capturing it takes too long for the tests.
SMOLLM2 = Recipe(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "AutoModelForCausalLM",
    {"use_cache": False, "dtype": torch.float32},
    tokens,
    _TOKEN_AXES,
    (2, 16),
    (3, 29),
)
