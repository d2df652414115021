"""The cases that need timm and torchvision. test_images.py runs them by name, with those on the path."""

import dataclasses
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

try:
    import torchvision
except RuntimeError:
    # PyPI's was compiled for another build of torch. Nothing here calls its operators.
    for operator in ("nms", "qnms"):
        torch.library.define(
            f"torchvision::{operator}", "(Tensor boxes, Tensor scores, float limit) -> Tensor"
        )
    import torchvision  # noqa: F401

import timm
import transformers

import fbmodel
from fbmodel.transformers import build, from_pretrained
from fbmodel.transformers.tasks.images.keys import PROCESSOR_KEYS, TIMM_KEYS
from fbmodel.transformers.tasks.images.processors import FAMILIES
from fbmodel.vision import ImageModel
from tests.transformers.adapters import save_adapter
from tests.transformers.images import FILES, assert_same_labels, assert_same_vectors, pixel_gap, steps_of
from tests.vision.pictures import encoded, of_every_kind, scene

SMALL = {"input_size": [3, 32, 32], "crop_pct": 0.9}
RESNET = {"layers": [1] * 4, "channels": [8] * 4}
VIT = {"img_size": 32, "embed_dim": 16, "depth": 1, "num_heads": 2}


def saved(folder, architecture, arguments, classes):
    """As on the hub, whose configs name neither a model type nor ImageNet's labels."""
    torch.manual_seed(0)
    network = timm.create_model(architecture, num_classes=classes, **arguments)
    weights = {name: (t + 0.2 * torch.rand(t.shape)).to(t.dtype) for name, t in network.state_dict().items()}
    folder.mkdir(exist_ok=True)
    fbmodel.save({name: tensor.numpy() for name, tensor in weights.items()}, folder / "model.safetensors")
    config = {"architecture": architecture, "num_classes": classes, "model_args": arguments}
    (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": SMALL}))
    return folder


def settings(folder):
    assert {field.name for field in dataclasses.fields(timm.models.PretrainedCfg)} <= {
        *TIMM_KEYS.followed,
        *TIMM_KEYS.ignored,
    }
    changes = [{}, {"input_size": None, "img_size": 17}, {"mean": [0.4], "std": [0.1, 0.2, 0.3]}]
    changes += [{"interpolation": name} for name in ("nearest", "bilinear", "box", "hamming", "lanczos")]
    changes += [
        {"crop_mode": mode, "crop_pct": share, "input_size": [3, *size]}
        for mode in ("center", "squash", "border")
        for share in (0.8, 1.0, 1.15)
        for size in ((16, 16), (21, 14))
    ]
    for change in changes:
        config = transformers.TimmWrapperConfig(pretrained_cfg=SMALL | change)
        processor = transformers.TimmWrapperImageProcessor(config.pretrained_cfg)
        assert pixel_gap(steps_of(folder, config), processor) < 1e-5, change


def refusals(folder):
    path = saved(folder := folder / "refused", "resnet18", RESNET, 3) / "config.json"
    config = json.loads(path.read_text())
    for change, message in [
        ({"pretrained_cfg": SMALL | {"sharpen": 2}}, "pretrained_cfg has 'sharpen'"),
        ({"architecture": f"local-dir:{folder}"}, "has no architecture 'local-dir"),
        ({"architecture": "resnet19"}, "has no architecture 'resnet19'"),
        ({"model_args": {"checkpoint_path": str(folder / "model.safetensors")}}, "sets 'checkpoint_path'"),
        ({"do_pooling": False}, "sets 'do_pooling'"),
    ]:
        path.write_text(json.dumps(config | change))
        with pytest.raises(fbmodel.UnsupportedFormatError, match=message):
            build(folder)


def torchvision_gap(folder):
    """In steps of a colour, as vision/preprocessing.py gives it."""
    (folder := folder / "gap").mkdir()
    files = [encoded(scene(500, 333)), encoded(scene(150, 210, 1), "JPEG")]
    known = {*PROCESSOR_KEYS.followed, *PROCESSOR_KEYS.ignored, *PROCESSOR_KEYS.neutral}
    for family in (*FAMILIES, "DINOv3ViT"):
        cls = getattr(transformers, f"{family}ImageProcessor")
        assert set(cls.valid_kwargs.__annotations__) <= known
        # MobileViT's default crop is larger than its picture.
        (processor := cls(**{"size": 288} if family == "MobileViT" else {})).save_pretrained(folder)
        assert processor.backend == "torchvision"
        steps = steps_of(folder)
        print(family, gap := pixel_gap(steps, processor, files) / max(steps.scale))
        assert gap < 2.01, family


def classifier(folder):
    model = build(checkpoint := saved(folder / "resnet", "resnet18", RESNET, 1000))
    assert model.metadata["labels"][1] == "goldfish, Carassius auratus"
    assert_same_labels(
        ImageModel(model), transformers.pipeline("image-classification", str(checkpoint)), FILES
    )
    fbmodel.save(model, folder / "resnet.fbm")
    fbmodel.convert(folder / "resnet.fbm", f"{folder}/back/")
    assert set(fbmodel.load(folder / "back").tensors) == set(fbmodel.load(checkpoint).tensors)
    assert_same_labels(
        ImageModel(model), transformers.pipeline("image-classification", f"{folder}/back"), FILES
    )


def embedder(folder):
    checkpoint = saved(folder / "bare", "vit_tiny_patch16_224", VIT, 0)
    reference = transformers.pipeline("image-feature-extraction", str(checkpoint))
    assert_same_vectors(ImageModel(build(checkpoint)), reference, FILES)


def rebuilt(folder):
    model = build(saved(folder / "vit", "vit_tiny_patch16_224", VIT, 2))
    fbmodel.save(
        model := model.replace(metadata={**model.metadata, "labels": ["no", "yes"]}), folder / "m.fbm"
    )
    assert ImageModel(build(folder / "m.fbm")).classify(FILES) == ImageModel(model).classify(FILES)
    fbmodel.convert(folder / "m.fbm", f"{folder}/for-timm/")
    pixels = torch.randn(2, 3, 32, 32)
    logits = fbmodel.compile(model).run({"pixel_values": pixels.numpy()})["logits"]
    with torch.no_grad():
        own = timm.create_model(f"local-dir:{folder}/for-timm", pretrained=True).eval()
        np.testing.assert_allclose(own(pixels), logits, atol=1e-4)
        np.testing.assert_allclose(from_pretrained(folder / "m.fbm")(pixels).logits, logits, atol=1e-4)


def adapted(folder):
    """peft wraps timm's own network here, which names no base, and gives it a head of other labels."""
    checkpoint = saved(folder / "base", "vit_tiny_patch16_224", VIT, 2)
    network = timm.create_model(f"local-dir:{checkpoint}", pretrained=True)
    network.reset_classifier(3)
    tuned = save_adapter(folder / "lora", network, target_modules=["qkv", "fc1"], modules_to_save=["head"])
    (folder / "lora/config.json").write_text('{"label_names": ["a", "b", "c"]}')
    model, pixels = build(folder / "lora", base=checkpoint), torch.randn(2, 3, 32, 32)
    logits = fbmodel.compile(model).run({"pixel_values": pixels.numpy()})["logits"]
    np.testing.assert_allclose(logits, tuned(pixels).detach(), atol=1e-4)
    assert sorted(ImageModel(model).classify(FILES)[0]) == ["a", "b", "c"]


def real(folder):
    model, files = build(folder / "real"), list(of_every_kind(scene(500, 333)).values())
    assert_same_labels(
        ImageModel(model), transformers.pipeline("image-classification", f"{folder}/real"), files
    )
    assert fbmodel.text.compare(model, fbmodel.passes.quantize(model, "int8")).cosine > 0.999


if __name__ == "__main__":
    for case in sys.argv[2:]:
        globals()[case](Path(sys.argv[1]))
