"""Give the same picture files to a built model and to its task's pipeline."""

import io
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from PIL import ExifTags, Image

from fbmodel.ir.model import Model
from fbmodel.runtime.executable import Executable
from fbmodel.text.settings import Medium, Settings, Task
from fbmodel.torch.preparation import replaced
from fbmodel.transformers.recipes import compiled_for_check
from fbmodel.transformers.tasks.draft import ModelDraft
from fbmodel.transformers.tasks.images.processors import load_processor
from fbmodel.vision.model import ImageModel
from fbmodel.vision.preprocessing import PREPROCESSING

_REFERENCE = "transformers' pipeline"
# Of the largest value. One step of a colour is a hundred times as much.
_TOLERANCE = 2e-5
# The mode, the format, the EXIF orientation, and the height and width in parts of the network's.
_PICTURES = (
    ("RGB", "JPEG", 6, 1.37, 2.11),
    ("RGBA", "PNG", 1, 0.83, 1.19),
    ("CMYK", "JPEG", 1, 1.0, 1.0),
    ("L", "JPEG", 2, 0.3, 0.71),
    ("P", "PNG", 1, 1.57, 1.21),
)


class _Recorder:
    """It runs the graph for the file, and then stands in for the pipeline's network with the same outputs."""

    def __init__(self, graph: Executable) -> None:
        self._graph = graph
        self.outputs: dict[str, NDArray[Any]] = {}

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        self.our_pixels, self.outputs = inputs["pixel_values"], self._graph.run(inputs)
        return self.outputs

    def forward(self, pixel_values: torch.Tensor) -> Any:
        self.their_pixels = pixel_values.numpy()
        return transformers.utils.ModelOutput({name: torch.tensor(a) for name, a in self.outputs.items()})


def check(draft: ModelDraft, model: Model) -> None:
    """Pixels are compared too, since a network's answer may hardly depend on them."""
    if PREPROCESSING not in draft.metadata:
        return  # No pipeline can run it either.
    recorder, classifies = _Recorder(compiled_for_check(model)), draft.task is Task.IMAGE_CLASSIFICATION
    settings = Settings(model, draft.checkpoint.name, Medium.IMAGE)
    ours = ImageModel._compiled_by(settings, lambda method: cast(Executable, recorder))
    kind = "ImageClassificationPipeline" if classifies else "ImageFeatureExtractionPipeline"
    processor = load_processor(draft.checkpoint, draft.network.config)
    pipeline = getattr(transformers, kind)(model=draft.network, image_processor=processor, device="cpu")
    with replaced(draft.network, forward=recorder.forward):
        for name, file in _files(*ours._preprocessing.final_size):
            image, answer = Image.open(io.BytesIO(file)), (ours.classify if classifies else ours.embed)(file)
            if classifies:
                expected = pipeline(image, top_k=draft.network.config.num_labels)
            else:
                expected = pipeline(image, pool="pooler_output" in recorder.outputs, return_tensors=True)
            pixels = recorder.our_pixels, recorder.their_pixels
            draft.compare(_REFERENCE, f"{name}, as pixels", *pixels, _TOLERANCE)
            if classifies:
                theirs = {str(each["label"]): each["score"] for each in reversed(expected)}
                draft.compare_labels(_REFERENCE, name, answer[0], theirs, _TOLERANCE)
            elif "pooler_output" in recorder.outputs:  # Without it, the pipeline pools nothing.
                draft.compare(_REFERENCE, name, np.asarray(answer), expected.numpy().ravel(), _TOLERANCE)


def _files(height: int, width: int) -> Iterator[tuple[str, bytes]]:
    """Of noise, which shows any other filter or offset."""
    random = np.random.default_rng(0)
    for mode, kind, orientation, tall, wide in _PICTURES:
        shape = max(round(height * tall), 4), max(round(width * wide), 4), 4
        image = Image.fromarray(random.integers(0, 256, shape, np.uint8))
        exif, file = Image.Exif(), io.BytesIO()
        exif[ExifTags.Base.Orientation] = orientation
        if mode != "RGBA":
            image = image.convert("RGB").convert(mode)
        clear = {"transparency": image.getpixel((image.width // 2, image.height // 2))} if mode == "P" else {}
        image.save(file, kind, exif=exif, **clear)
        yield f"a {image.width} by {image.height} {kind} in mode {mode}", file.getvalue()
