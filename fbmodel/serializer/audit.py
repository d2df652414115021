"""The part of `verify` that is the same for every format."""

from fbmodel.errors import CorruptFileError, ValidationError
from fbmodel.ir.model import Model
from fbmodel.options import GraphDumpFormat
from fbmodel.passes import validate
from fbmodel.serializer.origin import Origin


def audit_model(model: Model, origin: Origin) -> None:
    """Decode everything that loading left for later, and check that the model is well formed."""
    try:
        validate(model, limits=origin.config.limits)
    except ValidationError as error:
        raise CorruptFileError(f"{origin.source.name}: {error}") from error
    dict(model.metadata)
    list(model.assets)
    # Our own codec has read every byte by now. The others find their faults only when a tensor is read.
    if origin.format is not GraphDumpFormat.FLATBUFFERS:
        for name in model.tensors:
            model.tensors[name]
