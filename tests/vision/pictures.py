"""Picture files of our own making."""

import io

import numpy as np

from tests.support import optional

Image, ImageDraw = optional("PIL.Image"), optional("PIL.ImageDraw")


def noise(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8))


def scene(width, height, seed=0):
    """Shapes on a gradient, which a real network can make something of."""
    random = np.random.default_rng(seed)
    image = Image.linear_gradient("L").resize((width, height)).convert("RGB")
    draw = ImageDraw.Draw(image)
    for n in range(14):
        xs, ys = (sorted(random.integers(0, side, 2).tolist()) for side in (width, height))
        colour = tuple(random.integers(0, 256, 3).tolist())
        (draw.ellipse, draw.rectangle)[n % 2]((xs[0], ys[0], xs[1], ys[1]), colour, "black", 2)
    return image


def encoded(image, kind="PNG", orientation=None, **options):
    if orientation:
        options["exif"] = exif = Image.Exif()
        exif[0x0112] = orientation
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def _with_a_clear_colour(image, kind="PNG"):
    return encoded(image, kind, transparency=image.getpixel((image.width // 2, image.height // 2)))


def of_every_kind(image):
    """Files by name."""
    clear, deep = image.copy(), np.asarray(image.convert("L")).astype(np.uint16) * 2
    clear.putalpha(Image.radial_gradient("L").resize(image.size))
    return {
        "plain": encoded(image, "JPEG"),
        "progressive": encoded(image, "JPEG", progressive=True),
        "grey": encoded(image.convert("L"), "JPEG"),
        "cmyk": encoded(image.convert("CMYK"), "JPEG"),
        "turned": encoded(image, "JPEG", 6),
        "turned png": encoded(image, "PNG", 7),
        "transparent": encoded(clear),
        "transparent grey": encoded(clear.convert("LA")),
        "palette": _with_a_clear_colour(image.convert("P")),
        "palette of shades": encoded(image.convert("P"), transparency=bytes(range(200))),
        "clear colour": _with_a_clear_colour(image),
        "clear grey": _with_a_clear_colour(image.convert("L")),
        "clear 16-bit": _with_a_clear_colour(Image.fromarray(deep)),
        "clear 1-bit": _with_a_clear_colour(image.convert("1")),
        "16-bit": encoded(Image.fromarray(deep)),
        "1-bit": encoded(image.convert("1")),
        "gif": _with_a_clear_colour(image.convert("P"), "GIF"),
        "bmp": encoded(image, "BMP"),
        "webp": encoded(clear, "WEBP", 8),
    }


def opened(file):
    return Image.open(io.BytesIO(file))
