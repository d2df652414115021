"""A checkpoint's image processor, and its steps as a built file takes them."""

import json
import math
from collections.abc import MutableMapping
from typing import Any

import numpy as np
import transformers
from PIL import Image
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from fbmodel.errors import UnsupportedFormatError
from fbmodel.transformers.checkpoint import Checkpoint
from fbmodel.transformers.tasks.images.keys import PROCESSOR_KEYS, TIMM_KEYS
from fbmodel.transformers.timm_config import TIMM_TYPE
from fbmodel.vision.preprocessing import Preprocessing, faulty_fields

PREPROCESSOR, _PROCESSOR = "preprocessor_config.json", "processor_config.json"
# Each is the start of a class's name. Those of most other models, such as Swin and DINOv2, are among them.
FAMILIES = (
    *("Beit", "Bit", "CLIP", "ConvNext", "DeiT", "EfficientNet", "Levit", "MobileNetV1", "MobileNetV2"),
    *("MobileViT", "PoolFormer", "Pvt", "Segformer", "Siglip", "ViT"),
)
# From this size on, ConvNext's processor squeezes a picture, and crops nothing.
_CONVNEXT_SQUEEZES = 384


def load_processor(checkpoint: Checkpoint, config: Any) -> Any:
    """The one that resizes with Pillow, whether torchvision is installed or not."""
    settings = _settings(checkpoint)[1]
    with checkpoint.failing_to("load its image processor"):
        if str(settings.get("image_processor_type")).removesuffix("Fast") == "DINOv3ViTImageProcessor":
            # It has no class for Pillow. Its steps are ViT's, but for rounding the resized picture.
            defaults = {"image_mean": IMAGENET_DEFAULT_MEAN, "image_std": IMAGENET_DEFAULT_STD}
            given = {key: value for key, value in settings.items() if value is not None}
            return transformers.ViTImageProcessorPil.from_dict(defaults | given)
        return transformers.AutoImageProcessor.from_pretrained(
            checkpoint.folder, config=config, backend="pil", trust_remote_code=False
        )


def preprocessing_of(
    checkpoint: Checkpoint, config: Any, assets: MutableMapping[str, bytes]
) -> tuple[int, Preprocessing | None]:
    """The network's channels, and the steps if the checkpoint has any. `assets` get their settings."""
    if config.model_type == TIMM_TYPE:
        TIMM_KEYS.check(config.pretrained_cfg, checkpoint.name, file := "pretrained_cfg")
        data = transformers.TimmWrapperImageProcessor(config.pretrained_cfg).data_config
        channels, steps = data["input_size"][0], _of_timm(data)
    else:
        channels, (file, settings) = getattr(config, "num_channels", 3), _settings(checkpoint)
        if not checkpoint.path(file).is_file():
            return channels, None
        processor = load_processor(checkpoint, config)
        name = type(processor).__name__.removesuffix("Pil")
        if (family := name.removesuffix("ImageProcessor")) not in FAMILIES:
            raise _refusal(checkpoint, f"its image processor is {name}, whose steps")
        PROCESSOR_KEYS.check(settings, checkpoint.name, file)
        steps = _of_transformers(checkpoint, processor, family)
        if file != PREPROCESSOR:
            assets[PREPROCESSOR] = json.dumps(settings, indent=2).encode()
    if channels == 3 and (wrong := faulty_fields(steps._asdict())):
        raise _refusal(checkpoint, f"{file} comes to the {wrong[0]} {getattr(steps, wrong[0])!r:.80}, which")
    return channels, steps


def _settings(checkpoint: Checkpoint) -> tuple[str, dict[str, Any]]:
    """The other keys of processor_config.json are for a class that the pipelines of images do not load."""
    if (nested := checkpoint.json(_PROCESSOR).get("image_processor")) is not None:
        return _PROCESSOR, nested
    return PREPROCESSOR, checkpoint.json(PREPROCESSOR)


def _refusal(checkpoint: Checkpoint, what: str) -> UnsupportedFormatError:
    return UnsupportedFormatError(
        f"{checkpoint.name}: {what} a built file cannot follow; for a file that takes only pixel_values, "
        "remove the processor's settings from a copy of the checkpoint"
    )


def _of_transformers(checkpoint: Checkpoint, processor: Any, family: str) -> Preprocessing:
    fit, size, crops = (
        _resizing(checkpoint, processor, family) if processor.do_resize else ("none", [1, 1], [])
    )
    if processor.do_center_crop and family != "Segformer":
        if not processor.crop_size:
            raise _refusal(checkpoint, "its image processor has 'do_center_crop' and no 'crop_size', which")
        crops.append([processor.crop_size.height, processor.crop_size.width])
    if fit != "exact" and not crops:
        raise _refusal(
            checkpoint, "without 'do_center_crop', its image processor gives pictures of many sizes, which"
        )
    scale = np.full(3, processor.rescale_factor if processor.do_rescale else 1, np.float64)
    is_shifted = family == "EfficientNet" and processor.do_rescale and processor.rescale_offset
    offset = np.full(3, -1.0 if is_shifted else 0.0)
    if processor.do_normalize and family != "MobileViT":
        mean, std = _each_colour(processor.image_mean), _each_colour(processor.image_std)
        scale, offset = scale / std, (offset - mean) / std
    if family == "EfficientNet" and processor.include_top:
        scale, offset = (part / _each_colour(processor.image_std) for part in (scale, offset))
    resample = Image.Resampling(Image.Resampling.BILINEAR if (r := processor.resample) is None else r)
    order = "BGR" if family == "MobileViT" and processor.do_flip_channel_order else "RGB"
    return Preprocessing(
        whiten=bool(processor.do_convert_rgb),
        fit=fit,
        size=size,
        resample=resample.name.lower(),
        crops=crops,
        rounding="down",
        fill=[0, 0, 0],
        order=order,
        scale=scale.tolist(),
        offset=offset.tolist(),
    )


def _resizing(checkpoint: Checkpoint, processor: Any, family: str) -> tuple[str, list[int], list[list[int]]]:
    """The fit, its size, and the crop that is part of it."""
    match family, dict(processor.size):
        case "ConvNext", {"shortest_edge": side} if side >= _CONVNEXT_SQUEEZES:
            return "exact", [side, side], []
        case "ConvNext", {"shortest_edge": side}:
            return "shortest_edge", [int(side / processor.crop_pct)] * 2, [[side, side]]
        case "Levit", {"shortest_edge": side}:
            return "shortest_edge", [int(256 / 224 * side)] * 2, []
        case "PoolFormer", {"shortest_edge": side} if processor.crop_pct:
            return "shortest_edge", [int(side / processor.crop_pct)] * 2, []
        case "PoolFormer", {"height": height, "width": width} if processor.crop_pct:
            size = [int(height / processor.crop_pct), int(width / processor.crop_pct)]
            return "shortest_edge" if height == width else "exact", size, []
        case _, {"shortest_edge": side, **others} if not others:
            return "shortest_edge", [side, side], []
        case _, {"height": height, "width": width} if family != "ConvNext":
            return "exact", [height, width], []
    raise _refusal(checkpoint, f"its image processor has the 'size' {dict(processor.size)}, which")


def _of_timm(data: dict[str, Any]) -> Preprocessing:
    """`data` is what timm resolves a pretrained_cfg to."""
    crop, mode = list(data["input_size"][1:]), data["crop_mode"]
    size = [math.floor(side / data["crop_pct"]) for side in crop]
    fit = {"squash": "exact", "border": "contain"}.get(
        mode, "shortest_edge" if size[0] == size[1] else "cover"
    )
    mean, std = _each_colour(data["mean"]), _each_colour(data["std"])
    fill = [round(255 * value) if mode == "border" else 0 for value in mean.tolist()]
    scale, offset = (1 / 255 / std).tolist(), (-mean / std).tolist()
    return Preprocessing(False, fit, size, data["interpolation"], [crop], "even", fill, "RGB", scale, offset)


def _each_colour(values: Any) -> Any:
    """A network of other channels keeps no steps, and the check fails on a count that is wrong."""
    return np.resize(np.array(values, np.float64), 3)
