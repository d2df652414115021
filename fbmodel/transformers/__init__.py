"""From a hub checkpoint to a model that runs by itself, and from a file back to a transformers model."""

from fbmodel.errors import require

require("torch", "transformers")
require("transformers", "transformers")

from fbmodel.transformers.building import build  # noqa: E402
from fbmodel.transformers.pretrained import from_pretrained  # noqa: E402

__all__ = ["build", "from_pretrained"]
