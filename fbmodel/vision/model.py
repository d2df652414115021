"""ImageModel: a built file, from pictures to their labels or vectors."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fbmodel.errors import ValidationError
from fbmodel.text.built import BuiltModel, Compiled, activated, by_label
from fbmodel.text.corpus import batches
from fbmodel.text.settings import Medium, Task
from fbmodel.vision.decoding import Picture, decoded
from fbmodel.vision.preprocessing import Preprocessing

CLASS_TOKEN = "image.class_token"

# This bounds the network's memory for any number of pictures. Larger batches are no quicker on a CPU.
_PIXELS_AT_ONCE, _PICTURES_AT_ONCE = 4 * 256 * 256, 32
_ONE_PICTURE = str, os.PathLike, bytes, bytearray, memoryview, Image.Image


class ImageModel(BuiltModel):
    """An image model that `fbmodel build` made, compiled. Many threads may use it at once.

    `file` and `threads` are as for `TextModel`. A picture is a path, the bytes of a file, or a PIL image.
    A file may be JPEG, PNG, GIF, BMP or WebP, of up to 67,108,864 pixels and 65,535 on a side. It is turned
    as its EXIF data says. Its alpha channel and colour profile are ignored, and 16-bit grey clips at 255.
    """

    _MEDIUM = Medium.IMAGE
    _CALLS: ClassVar = {Task.IMAGE_CLASSIFICATION: ("classify",), Task.IMAGE_FEATURES: ("embed",)}

    def _set_up(self, compiled: Compiled) -> None:
        settings = self._settings
        self._preprocessing = Preprocessing.of(settings)
        self._network = compiled("forward")
        self._problem = settings.json("config.json").get("problem_type")

    def classify(self, images: Picture | Iterable[Picture]) -> list[dict[str, float]]:
        """Return every label's probability for each picture, likeliest first, or a regression's values."""
        self._require("classify")
        return [self._labelled(row) for outputs in self._runs(images) for row in outputs["logits"]]

    def embed(self, images: Picture | Iterable[Picture]) -> NDArray[np.float32]:
        """Return a row for each picture, or one vector for a picture that is in no list.

        It is the network's `pooler_output`, or else its class token's state, or else the mean of all states.
        """
        self._require("embed")
        if not (parts := [self._pooled(outputs) for outputs in self._runs(images)]):
            return self.embed([Image.new("RGB", (1, 1))])[:0]
        return parts[0][0] if isinstance(images, _ONE_PICTURE) else np.concatenate(parts)

    def _runs(self, images: Any) -> Iterator[dict[str, NDArray[np.float32]]]:
        """Only one picture at a time is held at its full size."""
        if isinstance(images, _ONE_PICTURE):
            images = [images]
        elif isinstance(images, Mapping | np.ndarray) or not isinstance(images, Iterable):
            raise ValidationError(
                f"expected a path, bytes, a PIL image or a list of them, not {type(images).__name__}"
            )
        inputs = itertools.starmap(self._pixels, enumerate(images))
        count = min(max(_PIXELS_AT_ONCE // math.prod(self._preprocessing.final_size), 1), _PICTURES_AT_ONCE)
        for batch in batches(inputs, count):
            yield self._network.run({"pixel_values": np.stack(batch)})

    def _pixels(self, position: int, picture: Picture) -> NDArray[np.float32]:
        try:
            with self._size_check() as check:
                return self._preprocessing.pixels(decoded(picture, check))
        except ValidationError as error:
            is_file = isinstance(picture, str | os.PathLike) and os.path.exists(picture)
            subject = f"{picture!s}:" if is_file else f"picture {position}"
            raise ValidationError(f"{subject} {error}") from error.__cause__

    @contextlib.contextmanager
    def _size_check(self) -> Iterator[Callable[[int, int], None]]:
        """It lasts for as long as one picture is held at its full size."""
        yield self._preprocessing.check_size

    def _labelled(self, logits: NDArray[np.float32]) -> dict[str, float]:
        self._settings.check_classes(len(logits))
        is_alone = self._problem == "multi_label_classification" or len(logits) == 1
        activation = "none" if self._problem == "regression" else "sigmoid" if is_alone else "softmax"
        return by_label(self._settings.labels, activated(logits.astype(np.float64), activation))

    def _pooled(self, outputs: dict[str, NDArray[np.float32]]) -> NDArray[np.float32]:
        if (pooled := outputs.get("pooler_output")) is not None:
            return pooled.reshape(len(pooled), -1).copy()
        if (states := outputs["last_hidden_state"]).ndim == 4:
            return np.asarray(states.mean(axis=(2, 3)))
        has_class_token = self._settings.get(CLASS_TOKEN, bool, False)
        # A copy, since a view would keep every position's state.
        return states[:, 0].copy() if has_class_token else np.asarray(states.mean(axis=1))
