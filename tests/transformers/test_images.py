"""Image checkpoints, against the pipelines that they were made for."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fbmodel
from fbmodel import MissingDependencyError, UnsupportedFormatError, ValidationError
from tests.support import ROOT, hub_folder, unavailable
from tests.transformers.adapters import save_adapter
from tests.transformers.checkpoints import save_checkpoint, torch, transformers
from tests.transformers.images import FILES, assert_same_labels, assert_same_vectors, pixel_gap, steps_of
from tests.vision.pictures import noise, of_every_kind, opened, scene

# isort: split
from fbmodel.text import compare
from fbmodel.text.settings import Task
from fbmodel.transformers import build
from fbmodel.transformers.checkpoint import Checkpoint
from fbmodel.transformers.tasks import images
from fbmodel.transformers.tasks.draft import ModelDraft
from fbmodel.transformers.tasks.images.keys import PROCESSOR_KEYS
from fbmodel.transformers.tasks.images.processors import FAMILIES
from fbmodel.vision import ImageModel

KINDS = of_every_kind(noise(41, 27))
BIT = {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 19}, "crop_size": 16}
pytestmark = pytest.mark.filterwarnings("ignore:Palette images with Transparency")
TIMM = Path(sys.prefix, "timm")


def write(folder, settings, name="preprocessor_config.json"):
    (folder / name).write_text(json.dumps(settings))
    return folder


def pipeline(task, folder):
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    return transformers.pipeline(task, str(folder), image_processor=processor, dtype=torch.float32)


def with_timm(*arguments):
    """In a process of its own, since transformers behaves otherwise once it can find torchvision."""
    if not TIMM.is_dir():
        unavailable(f"timm is not installed in {TIMM}")
    path = os.pathsep.join(map(str, (ROOT, TIMM)))
    command = [sys.executable, "-m", "tests.transformers.with_timm", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """Its settings are where a processor of several parts saves them, beside stale ones."""
    folder, labels = tmp_path_factory.mktemp("vit"), dict(enumerate("abcd"))
    save_checkpoint(folder, "vit", "ForImageClassification", num_hidden_layers=1, id2label=labels)
    write(folder, {"image_processor": BIT, "processor_class": "CLIPProcessor"}, "processor_config.json")
    return write(folder, {"size": 16}), build(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_processor_as_it_comes_and_with_each_setting_changed(family, tmp_path):
    cls = getattr(transformers, f"{family}ImageProcessorPil")
    assert set(cls.valid_kwargs.__annotations__) <= {*PROCESSOR_KEYS.followed, *PROCESSOR_KEYS.ignored} | set(
        PROCESSOR_KEYS.neutral
    )
    cls().save_pretrained(tmp_path)
    assert pixel_gap(steps_of(tmp_path), cls(), FILES[:1]) < 1e-5
    small = {"size": 21, "do_center_crop": True, "crop_size": {"height": 16, "width": 13}}
    changes = [
        {},
        {"crop_size": 26, "resample": 0},
        {"crop_pct": 0.7, "resample": 1, "image_mean": 0.3, "image_std": [0.2, 0.5, 0.9]},
        {"do_normalize": False, "rescale_offset": True, "rescale_factor": 0.01, "include_top": False},
        {"do_normalize": True, "do_rescale": False, "rescale_offset": True, "do_flip_channel_order": False},
        {"do_convert_rgb": True, "do_reduce_labels": True, "pad_size": 40, "image_seq_length": 3},
    ]
    if family != "ConvNext":
        changes += [{"size": [14, 25]}, {"size": 18, "default_to_square": True, "do_center_crop": False}]
    if family == "PoolFormer":
        changes[-1]["do_center_crop"] = True
    if family != "Segformer":
        changes += [{"do_resize": False}, {"size": {"shortest_edge": 20}}]
    changes += [{"use_square_size": True}] * (family == "CLIP")
    for change in changes:
        write(tmp_path, {"feature_extractor_type": f"{family}FeatureExtractor"} | small | change)
        processor = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
        assert type(processor) is cls
        limit = 1e-5 if change.get("do_rescale", True) else 1e-3
        assert pixel_gap(steps_of(tmp_path), processor, [*FILES, KINDS["palette"]]) < limit, change


@pytest.mark.parametrize("whitens", [True, False])
def test_pictures_of_every_kind_give_the_pipelines_pixels(tmp_path, whitens):
    write(tmp_path, BIT | {"do_convert_rgb": whitens})
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    assert pixel_gap(steps_of(tmp_path), processor, KINDS.values()) < 1e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"do_sharpen": True}, "preprocessor_config.json has 'do_sharpen', which fbmodel does not know"),
        ({"do_pad": True}, "sets 'do_pad' to True"),
        ({"auto_map": {"AutoImageProcessor": "own.Processor"}}, "sets 'auto_map'"),
        ({"image_processor_type": "TextNetImageProcessor"}, "its image processor is TextNetImageProcessor"),
        ({"do_center_crop": False}, "without 'do_center_crop'"),
        ({"size": {"shortest_edge": 8, "longest_edge": 20}}, "has the 'size'"),
        ({"crop_size": 100_000}, "comes to the crops"),
    ],
)
def test_what_is_not_followed_stops_the_build_by_name(tmp_path, change, message):
    save_checkpoint(tmp_path, "vit", "ForImageClassification", num_hidden_layers=1)
    with pytest.raises(UnsupportedFormatError, match=message):
        build(write(tmp_path, BIT | change))


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ({"pretrained_cfg": {}}, MissingDependencyError, r"install fbmodel with the extra \[timm\]"),
        ({"input_size": [3, 224, 224]}, UnsupportedFormatError, "has no 'pretrained_cfg'"),
    ],
)
def test_a_timm_checkpoint_that_cannot_be_read_says_what_to_do(tmp_path, monkeypatch, config, error, message):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(error, match=message):
        build(write(tmp_path, {"architecture": "resnet18"} | config, "config.json"))


@pytest.mark.slow
@pytest.mark.parametrize("problem", [None, "multi_label_classification", "regression"])
def test_a_classifier_answers_as_its_pipeline(classifier, problem):
    folder, model = classifier
    reference = pipeline("image-classification", folder)
    reference.model.config.problem_type = problem
    config = reference.model.config.to_json_string().encode()
    ours = ImageModel(model.replace(assets={**model.assets, "config.json": config}))
    assert_same_labels(ours, reference, [*KINDS.values(), *FILES])


@pytest.mark.slow
@pytest.mark.parametrize(
    "spoiled",
    [
        {"resample": "bilinear"},
        {"rounding": "even"},
        {"size": [20, 20]},
        {"order": "BGR"},
        {"whiten": False},
        {"offset": [-1.792, -1.752, -1.48]},
        {"labels": list("abdc")},
    ],
    ids=str,
)
def test_the_check_fails_for_a_file_that_would_answer_otherwise(classifier, spoiled):
    folder, model = classifier
    network = transformers.AutoModelForImageClassification.from_pretrained(folder)
    draft = ModelDraft(
        Checkpoint("vit", folder, None), Task.IMAGE_CLASSIFICATION, network, dict(model.metadata), {}
    )
    images.check(draft, model)
    if "labels" not in spoiled:
        spoiled = {"image.preprocessing": model.metadata["image.preprocessing"] | spoiled}
    with pytest.raises(ValidationError, match=r"cannot be built, since for 'a \d+ by \d+ .*pipeline gives"):
        images.check(draft, model.replace(metadata={**model.metadata, **spoiled}))


@pytest.mark.slow
def test_a_file_is_quantized_compared_and_made_a_folder_again(classifier, tmp_path):
    _, model = classifier
    fbmodel.save(model, tmp_path / "m.fbm")
    fbmodel.convert(tmp_path / "m.fbm", f"{tmp_path}/back/")
    assert_same_labels(ImageModel(model), pipeline("image-classification", tmp_path / "back"), FILES)
    small = fbmodel.passes.quantize(model, "int8")
    assert 0.9 < compare(model, small).cosine < 1
    assert ImageModel(small).classify(FILES[0])[0] == pytest.approx(
        ImageModel(model).classify(FILES[0])[0], abs=0.1
    )


@pytest.mark.slow
def test_an_earlier_releases_file_is_built_again_and_here_as_an_embedder(classifier, tmp_path):
    """The classifier's checkpoint has no pooler, so a picture's vector is that of its class token."""
    folder, model = classifier
    metadata = {key: value for key, value in model.metadata.items() if not key.startswith("image.")}
    fbmodel.save(model.replace(metadata=metadata), tmp_path / "old.fbm")
    ours = ImageModel(build(tmp_path / "old.fbm", "image-feature-extraction"))
    reference = pipeline("image-feature-extraction", folder)
    theirs = np.array([reference(opened(file))[0][0] for file in FILES])
    np.testing.assert_allclose(ours.embed(FILES), theirs, atol=1e-4)
    np.testing.assert_allclose(ours.embed(FILES[1]), theirs[1], atol=1e-4)
    assert ours.embed([]).shape == (0, 32)


@pytest.mark.slow
def test_an_adapter_brings_its_own_processor(classifier, tmp_path):
    folder, model = classifier
    fbmodel.save(model, base := tmp_path / "base.fbm")
    network = transformers.AutoModelForImageClassification.from_pretrained(folder)
    tuned = save_adapter(lora := tmp_path / "lora", network, target_modules=["q_proj"]).merge_and_unload()
    (own := transformers.ViTImageProcessorPil(size=16, image_mean=0.2)).save_pretrained(lora)
    reference = transformers.ImageClassificationPipeline(model=tuned, image_processor=own, device="cpu")
    assert_same_labels(ImageModel(build(lora, base=base)), reference, FILES)
    with pytest.raises(ValidationError, match=r"gives the size \[24, 24\], and its base's graph takes \[16"):
        build(write(lora, {"size": 24}), base=base)


@pytest.mark.parametrize("kind", ["convnext", "ijepa", "segformer"])
def test_embedders_with_a_pooler_and_without(tmp_path, kind):
    stages = {
        "depths": [1] * 4,
        "hidden_sizes": [8] * 4,
        "num_attention_heads": [2] * 4,
        "sr_ratios": [1] * 4,
    }
    patches = {"image_size": 32, "patch_size": 8, "num_hidden_layers": 1}
    if kind == "segformer":
        transformers.SegformerModel(transformers.SegformerConfig(**stages)).save_pretrained(tmp_path)
    else:
        save_checkpoint(tmp_path, kind, "", **patches if kind == "ijepa" else {})
    ours = ImageModel(build(write(tmp_path, {"size": 32})))
    reference = pipeline("image-feature-extraction", tmp_path)
    if kind == "convnext":
        assert_same_vectors(ours, reference, FILES)
    else:
        states = np.concatenate([reference(opened(file)) for file in FILES])
        expected = states.mean(axis=1 if kind == "ijepa" else (2, 3))
        np.testing.assert_allclose(ours.embed(FILES), expected, atol=1e-4)


@pytest.mark.slow
def test_timm_checkpoints_and_the_gap_to_torchvision(tmp_path):
    with_timm(tmp_path, "settings", "refusals", "torchvision_gap", "classifier")


def test_timm_embedders_and_rebuilds(tmp_path):
    with_timm(tmp_path, "embedder", "rebuilt", "adapted")


@pytest.mark.heavy
def test_real_timm_resnet(tmp_path):
    shutil.copytree(hub_folder("timm/resnet18.a1_in1k", "*.json", "*.safetensors"), tmp_path / "real")
    with_timm(tmp_path, "real")


@pytest.mark.heavy
@pytest.mark.parametrize(
    "name", ["google/vit-base-patch16-224", "microsoft/resnet-50", "facebook/dinov2-small"]
)
def test_real_checkpoints(name):
    folder = hub_folder(name, "*.json", "model.safetensors")
    ours, files = ImageModel(build(name)), list(of_every_kind(scene(500, 333)).values())
    assert_same = assert_same_labels if ours.task == "image-classification" else assert_same_vectors
    assert_same(ours, pipeline(ours.task, folder), files)
