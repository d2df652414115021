"""An adapter was tuned on the pictures of the image processor that is saved beside it."""

from typing import Any

from fbmodel.errors import ValidationError
from fbmodel.ir.model import Model
from fbmodel.transformers.checkpoint import Checkpoint
from fbmodel.transformers.tasks.images.checking import check_pixels
from fbmodel.transformers.tasks.images.processors import preprocessing_of
from fbmodel.transformers.timm_config import TIMM_TYPE
from fbmodel.vision.preprocessing import PREPROCESSING


def adopt_processor(adapter: Checkpoint, model: Model, config: Any) -> None:
    """This changes the model's metadata and assets, if the adapter has one."""
    if config.model_type == TIMM_TYPE:
        return  # transformers saves none for it.
    channels, steps = preprocessing_of(adapter, config, model.assets)
    if steps is None or channels != 3:
        return
    assert model.graph is not None
    if steps.final_size != (size := list(getattr(model.graph.inputs[0].type, "shape", ())[2:])):
        raise ValidationError(
            f"{adapter.name}: its image processor gives the size {steps.final_size}, and its base's graph "
            f"takes {size}; copy that processor's settings into the base's checkpoint, and build that first"
        )
    check_pixels(adapter, config, steps)
    model.metadata[PREPROCESSING] = steps._asdict()
