"""`verify`: the codec's own checks, and those that are the same for every format."""

from fbmodel.errors import CorruptFileError, ValidationError
from fbmodel.formats.codec import Checked
from fbmodel.formats.origin import Origin
from fbmodel.options import GraphLoadConfig, Limits, Location
from fbmodel.passes import validate
from fbmodel.serializer.opening import open_model
from fbmodel.storage import Source


def audited(file: Source, limits: Limits, key: Location | None = None) -> tuple[Origin, Checked]:
    """Check every checksum, decode everything that loading left for later, and validate the model."""
    model, origin = open_model(file, None, GraphLoadConfig(limits=limits, key=key), to_use=False)
    checked = origin.verify()
    try:
        validate(model, limits=limits)
    except ValidationError as error:
        raise CorruptFileError(f"{origin.source.name}: {error}") from error
    dict(model.metadata)
    list(model.assets)
    # Bytes without a checksum have not been read yet, and a remote file may fail to give them.
    if checked is not Checked.ALL:
        with origin.reading_ahead(lambda: (tensor for _, tensor in model.tensors.entries())):
            for name in model.tensors:
                model.tensors[name]
    return origin, checked
