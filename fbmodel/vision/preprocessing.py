"""From an RGB picture to a network's input: resize it, crop its centre, and scale its colours."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fbmodel.errors import ValidationError
from fbmodel.text.settings import Settings

PREPROCESSING = "image.preprocessing"
# A thin strip grows until its shorter side fits.
MOST_RESIZED_PIXELS = 4096 * 4096


class Preprocessing(NamedTuple):
    """A size is a height and a width. docs/built-files.md describes the fields.

    The pixels are those of transformers' Pillow backend. torchvision's differ by up to 2 of 255 steps.
    """

    whiten: bool
    fit: str
    size: list[int]
    resample: str
    crops: list[list[int]]
    rounding: str
    fill: list[int]
    order: str
    scale: list[float]
    offset: list[float]

    @classmethod
    def of(cls, settings: Settings) -> "Preprocessing":
        if PREPROCESSING not in settings.model.metadata:
            raise ValidationError(
                f"{settings.name}: does not say how to prepare a picture; build it again with "
                "`fbmodel build`, from this file or from a checkpoint that has an image processor for RGB"
            )
        fields = settings.get(PREPROCESSING, dict, {})
        if wrong := faulty_fields(fields):
            raise ValidationError(
                f"{settings.name}: the metadata {PREPROCESSING!r} has no usable {wrong[0]!r}; "
                "build the file again"
            )
        return cls(**fields)

    @property
    def final_size(self) -> list[int]:
        return self.crops[-1] if self.crops else self.size

    def check_size(self, height: int, width: int) -> None:
        """Either way up, since a file may say that only after its pixels."""
        if self.fit == "none":
            return
        if max(map(math.prod, (self._resized(height, width), self._resized(width, height)))) > (
            MOST_RESIZED_PIXELS
        ):
            raise ValidationError(
                f"has {width:,} by {height:,} pixels, which the model's resizing would make more than "
                f"{MOST_RESIZED_PIXELS:,}; crop it nearer to a square"
            )

    def pixels(self, image: Image.Image) -> NDArray[np.float32]:
        """Channels first. It may paint over the image, which is as large as any that is held."""
        if self.whiten and image.info.get("transparency") is not None:
            image.paste("white", mask=ImageOps.invert(image.convert("RGBA").getchannel("A")))
        if self.fit != "none":
            height, width = self._resized(image.height, image.width)
            image = image.resize((width, height), Image.Resampling[self.resample.upper()])
        for height, width in self.crops:
            cropped = Image.new("RGB", (width, height), tuple(self.fill))
            cropped.paste(image, (-self._margin(image.width - width), -self._margin(image.height - height)))
            image = cropped
        values = np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C")
        values *= np.array(self.scale, np.float32)[:, None, None]
        values += np.array(self.offset, np.float32)[:, None, None]
        return values if self.order == "RGB" else values[::-1]

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        """Each rounds as its library does, since one pixel more moves all the others."""
        if self.fit == "exact":
            return self.size[0], self.size[1]
        if self.fit == "shortest_edge":
            short = self.size[0]
            long = int(short * max(height, width) / min(height, width))
            return (long, short) if width <= height else (short, long)
        ratio = (min if self.fit == "cover" else max)(height / self.size[0], width / self.size[1])
        return max(round(height / ratio), 1), max(round(width / ratio), 1)

    def _margin(self, excess: int) -> int:
        """What a crop takes from the top or the left. It is negative where the crop pads."""
        if self.rounding == "down":
            return excess // 2
        return round(excess / 2) if excess > 0 else -(-excess // 2)


def faulty_fields(fields: dict[str, Any]) -> list[str]:
    """Those that are missing, unknown or out of range."""
    return [n for n in {**_IS_USABLE, **fields} if n not in _IS_USABLE or not _IS_USABLE[n](fields.get(n))]


def _is_list(value: Any, length: int, is_item: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and len(value) == length and all(map(is_item, value))


def _is_size(value: Any) -> bool:
    return _is_list(value, 2, lambda n: type(n) is int and n > 0) and math.prod(value) <= MOST_RESIZED_PIXELS


def _is_for_each_colour(value: Any) -> bool:
    return _is_list(value, 3, lambda n: isinstance(n, int | float) and abs(n) < 1e30)


_IS_USABLE: dict[str, Callable[[Any], bool]] = {
    "whiten": lambda value: isinstance(value, bool),
    "fit": lambda value: value in ("none", "exact", "shortest_edge", "cover", "contain"),
    "size": _is_size,
    "resample": lambda value: value in [each.name.lower() for each in Image.Resampling],
    "crops": lambda value: isinstance(value, list) and len(value) <= 2 and all(map(_is_size, value)),
    "rounding": lambda value: value in ("down", "even"),
    "fill": lambda value: _is_list(value, 3, lambda n: type(n) is int and 0 <= n < 256),
    "order": lambda value: value in ("RGB", "BGR"),
    "scale": _is_for_each_colour,
    "offset": _is_for_each_colour,
}
