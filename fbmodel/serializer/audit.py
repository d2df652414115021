"""`verify`: the codec's own checks, and those that are the same for every format."""

from typing import NamedTuple

from fbmodel.errors import CorruptFileError, SerializationError, ValidationError
from fbmodel.formats.codec import Checked
from fbmodel.formats.origin import Origin
from fbmodel.identification import identify
from fbmodel.ir.model import Model
from fbmodel.options import GraphLoadConfig, Limits, Location
from fbmodel.passes import validate
from fbmodel.serializer.opening import open_model
from fbmodel.storage import Source
from fbmodel.storage.in_use import using_files
from fbmodel.storage.input import named_buffer
from fbmodel.wording import inert, listed


class Audit(NamedTuple):
    """`unchecked_plans` says, by method, why this process could not derive a plan."""

    origin: Origin
    checked: Checked
    unchecked_plans: dict[str, str]

    def doubts(self) -> list[str]:
        name = self.origin.source.name
        return [
            f"{name}: the plan of {inert(method, 200)} is unchecked, because {inert(reason)}"
            for method, reason in self.unchecked_plans.items()
        ]


@using_files
def audited(file: Source, limits: Limits, key: Location | None = None) -> Audit:
    """Check every checksum, decode what loading left for later, validate the model, and derive its plans."""
    model, origin = open_model(file, None, GraphLoadConfig(limits=limits, key=key), to_use=False)
    checked = origin.verify()
    if hazards := [*origin.contents.hazards(), *_hazards_in_assets(model, limits)]:
        raise SerializationError(
            f"{origin.folder or origin.source.name}: could run code in torch.load, as its pickle names "
            f"{listed(hazards)}; fbmodel runs none, so convert it to .fbm or safetensors and use that"
        )
    try:
        validate(model, limits=limits)
    except ValidationError as error:
        raise CorruptFileError(f"{origin.source.name}: {error}") from error
    dict(model.metadata)
    list(model.assets)
    # Bytes without a checksum have not been read yet, and a remote file may fail to give them.
    if checked is not Checked.ALL:
        with origin.reading_ahead(lambda: (tensor for _, tensor in model.tensors.entries())):
            for _ in model.tensors.values():
                pass
    if not (plans := origin.contents.plans(None)):
        return Audit(origin, checked, {})
    from fbmodel.serializer.plan_check import check_plans  # Only a prepared file needs the runtime.

    return Audit(origin, checked, check_plans(origin, plans))


def _hazards_in_assets(model: Model, limits: Limits) -> list[str]:
    """The weights of a sentence-transformers stage are assets, which that library gives to torch.load."""
    found: list[str] = []
    for name in model.assets:
        is_weights = name.endswith(".bin") and name.rpartition("/")[2].startswith("pytorch_model")
        if is_weights and identify(content := model.assets[name]).format:
            _, origin = open_model(named_buffer(name, content), None, GraphLoadConfig(limits=limits))
            found += origin.contents.hazards()
    return found
