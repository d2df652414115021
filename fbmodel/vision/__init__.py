"""From a picture to an answer, with a built file. Needs neither torch nor transformers."""

from fbmodel.errors import require

require("PIL", "vision")

from fbmodel.vision.model import ImageModel  # noqa: E402

__all__ = ["ImageModel"]
