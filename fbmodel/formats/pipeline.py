"""A diffusers pipeline as one model: each component's tensors, under its name."""

from collections.abc import Mapping

from fbmodel.errors import UnsupportedFormatError
from fbmodel.formats.codec import Checked, Contents, Finding
from fbmodel.formats.origin import Origin
from fbmodel.formats.stored import Record, StoredTensors, records_of
from fbmodel.ir.model import Model
from fbmodel.options import GraphLoadConfig
from fbmodel.storage import InputFile


def joined(
    index: InputFile, parts: Mapping[str, tuple[Model, Origin]], config: GraphLoadConfig
) -> tuple[Model, Origin]:
    records: dict[str, Record] = {}
    metadata, origins = dict[str, object](), [origin for _, origin in parts.values()]
    for part, (model, origin) in parts.items():
        if model.module is not None:
            raise UnsupportedFormatError(f"{origin.source.name}: has a graph; load each component by itself")
        records |= {f"{part}.{name}": record for name, record in records_of(model.tensors).items()}
        metadata |= {f"{part}.{key}": value for key, value in model.metadata.items()}
        index.siblings += origin.files
    config.limits.check("max_tensors", len(records), f"{index.name}: the number of tensors")
    model = Model(StoredTensors(records), metadata=metadata)
    contents = Contents(
        model,
        lambda: Checked.of([origin.verify() for origin in origins]),
        hazards=lambda: [name for origin in origins for name in origin.contents.hazards()],
    )
    return model, Origin(index, Finding("diffusers", origins[0].format), origins[0].format, config, contents)
