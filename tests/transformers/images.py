"""What the tests of image checkpoints share, here and in the process that has timm."""

import numpy as np
import pytest

from tests.support import optional
from tests.vision.pictures import encoded, noise, opened

transformers = optional("transformers")

from fbmodel.transformers.checkpoint import Checkpoint  # noqa: E402
from fbmodel.transformers.tasks.images.processors import preprocessing_of  # noqa: E402
from fbmodel.vision.decoding import decoded  # noqa: E402

SHAPES = [(37, 23), (22, 41), (40, 19), (16, 16), (5, 7), (29, 30), (90, 11)]
FILES = [encoded(noise(*shape)) for shape in SHAPES]


def steps_of(folder, config=None):
    """What a build would write into the file, without tracing anything."""
    return preprocessing_of(Checkpoint(folder.name, folder, None), config or transformers.ViTConfig(), {})[1]


def pixel_gap(steps, processor, files=FILES):
    """The largest difference from what a pipeline with this processor gives its network."""
    gaps = []
    for file in files:
        image = transformers.image_utils.load_image(opened(file))
        theirs = processor(image, return_tensors="pt")["pixel_values"][0].numpy()
        ours = steps.pixels(decoded(file, steps.check_size))
        assert ours.shape == theirs.shape
        gaps.append(np.abs(ours - theirs).max())
    return max(gaps)


def assert_same_labels(model, pipeline, files, tolerance=1e-4):
    for ours, file in zip(model.classify(files), files, strict=True):
        theirs = pipeline(opened(file), top_k=5)
        assert next(iter(ours)) == theirs[0]["label"]
        for each in theirs:
            likeliest = max(other["score"] for other in theirs if other["label"] == each["label"])
            assert ours[each["label"]] == pytest.approx(likeliest, abs=tolerance)


def assert_same_vectors(model, pipeline, files, tolerance=1e-4):
    theirs = np.stack([pipeline(opened(f), pool=True, return_tensors=True).numpy().ravel() for f in files])
    np.testing.assert_allclose(model.embed(files), theirs, atol=tolerance * np.abs(theirs).max())
