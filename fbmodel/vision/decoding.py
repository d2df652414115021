"""From a path, bytes or a PIL image to an upright RGB picture. The bytes may be a stranger's."""

import contextlib
import io
import os
import re
from collections.abc import Callable, Iterator
from typing import IO

from PIL import Image, ImageOps, UnidentifiedImageError

from fbmodel.errors import FbmodelError, ValidationError
from fbmodel.storage.urls import is_url

Picture = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image

# Decoding takes up to 16 bytes for each, which is 1.1 GB for a WebP.
MOST_PIXELS = 8192 * 8192
# Pillow's memory also grows with the rows, and a resizing filter's with the length of a side.
LONGEST_SIDE = 65535
# For some others Pillow starts a program, or decodes before it knows the size. It loads WebP's code on need.
_FORMATS = "JPEG", "PNG", "GIF", "BMP", "WebP"
# Each scan of a JPEG is a pass over all its pixels, and may take only ten bytes. Encoders write about ten.
_MOST_SCANS = 100
_SCAN = re.compile(rb"\xff\xda\x00(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")


def decoded(picture: Picture, check_size: Callable[[int, int], None]) -> Image.Image:
    """As transformers' pipelines load it. `check_size` is given the height and width before the decoding.

    The refusals lack a subject, since only the caller knows which picture this is.
    """
    if isinstance(picture, Image.Image):
        with _failing_clearly():
            _check_size(picture, check_size)
            return _as_rgb(ImageOps.exif_transpose(picture))
    with _opened(picture) as file, _failing_clearly():
        image = Image.open(file, formats=_FORMATS)
        _check_size(image, check_size)
        if image.format in ("JPEG", "MPO") and image.fp:
            _check_scans(image.fp)
        ImageOps.exif_transpose(image, in_place=True)
        return _as_rgb(image)


def _opened(picture: object) -> IO[bytes]:
    if isinstance(picture, bytes | bytearray | memoryview):
        return io.BytesIO(picture)
    if not isinstance(picture, str | os.PathLike):
        raise ValidationError(f"is {type(picture).__name__}, and not a path, bytes or a PIL image")
    if isinstance(picture, str) and is_url(picture):
        raise ValidationError("is a URL, and none is fetched; download it, and give its path or its bytes")
    return open(picture, "rb")


def _check_size(image: Image.Image, check_size: Callable[[int, int], None]) -> None:
    width, height = image.size
    if not width or not height:
        raise ValidationError("has no pixels")
    if width * height > MOST_PIXELS or max(width, height) > LONGEST_SIDE:
        raise _too_large(f"{width:,} by {height:,}")
    check_size(height, width)


def _too_large(count: str) -> ValidationError:
    return ValidationError(
        f"has {count} pixels, and the limit is {MOST_PIXELS:,} in all and {LONGEST_SIDE:,} on a side; "
        "scale it down first"
    )


def _check_scans(file: IO[bytes]) -> None:
    file.seek(0)
    if sum(len(_SCAN.findall(part)) for part in iter(lambda: file.read(1 << 20), b"")) > _MOST_SCANS:
        raise ValidationError(f"is a JPEG of more than {_MOST_SCANS} scans; save it again, with fewer")


def _as_rgb(image: Image.Image) -> Image.Image:
    # Pillow would drop a palette's shades of it too, but with a warning. It keeps one transparent colour.
    if isinstance(image.info.get("transparency"), bytes):
        del image.info["transparency"]
    return image if image.mode == "RGB" else image.convert("RGB")


@contextlib.contextmanager
def _failing_clearly() -> Iterator[None]:
    try:
        yield
    except (FbmodelError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large(f"more than {Image.MAX_IMAGE_PIXELS:,}") from None
    except UnidentifiedImageError:
        raise ValidationError(
            f"is no {', '.join(_FORMATS[:-1])} or {_FORMATS[-1]} file; convert it to one of those"
        ) from None
    except Exception as error:  # Pillow's errors for a damaged file share no base class.
        raise ValidationError(f"cannot be decoded: {error}") from error
