"""Write a hub-style folder: the weights under the name that their library looks for, and the assets."""

import os
from collections.abc import Mapping

from fbmodel.errors import SerializationError, ValidationError
from fbmodel.formats.lossy import Entry, loss
from fbmodel.formats.part_names import SHARD_INDEX_SUFFIX
from fbmodel.formats.progress import ProgressMeter
from fbmodel.formats.safetensors import writer
from fbmodel.formats.safetensors.built.checkpoint import checkpoint_of, naming, other_metadata
from fbmodel.formats.safetensors.built.settings import tokenizer_losses
from fbmodel.formats.safetensors.built.weights import is_built, unrelated_tensors
from fbmodel.formats.safetensors.pipeline_index import INDEX, components
from fbmodel.formats.safetensors.shard_writer import split, together, write_shards
from fbmodel.ir.model import Model
from fbmodel.options import GraphDumpConfig
from fbmodel.storage import InputFile, OutputFile, Written
from fbmodel.storage.asset_names import check_file_names
from fbmodel.storage.staging import check_empty, staging_folder

# The tensors and metadata of each set of weights, by the stem of its files.
Files = dict[str, tuple[list[Entry], dict[str, object]]]


def losses(model: Model) -> list[str]:
    """A build's graphs are none, since its folder can be built again."""
    if not is_built(model):
        return writer.losses(model.replace(assets={}))
    others = Model(metadata=other_metadata(model))
    with naming("the model", SerializationError):
        lost = [*writer.losses(others), *tokenizer_losses(model)]
    return lost + loss("the tensors that are no part of the network", unrelated_tensors(model))


def dump(model: Model, target: OutputFile, config: GraphDumpConfig) -> Written:
    with naming(f"{target.name}: the model", SerializationError):
        files, assets = _of_build(model) if is_built(model) else _of_tensors(model)
    total = sum(entry.info.nbytes for entries, _ in files.values() for entry in entries)
    meter, written = ProgressMeter(config.progress, total), []
    check_file_names(assets)
    with staging_folder(target.name, lambda: check_empty(target.name), _move_order) as folder:

        def file(name: str) -> OutputFile:
            check_file_names([name])
            if os.path.lexists(path := os.path.join(folder, name)):
                raise SerializationError(f"{target.name}: {name!r} would be there twice")
            os.makedirs(os.path.dirname(path), exist_ok=True)
            return OutputFile(path)

        for stem, (own, metadata) in files.items():
            if len(shards := split(own, config.max_shard_size)) > 1:
                written.append(write_shards(shards, metadata, file(stem + SHARD_INDEX_SUFFIX), meter, config))
                continue
            with file(f"{stem}.safetensors").sequential(durable=config.durable) as stream:
                written.append(writer.write(own, metadata, stream, meter, target.name))
        for name, content in assets.items():
            with file(name).sequential(durable=config.durable) as stream:
                stream.write(content)
            written.append(stream.written(0))
    return together(written)


def _of_build(model: Model) -> tuple[Files, Mapping[str, bytes]]:
    weights, stages, assets = checkpoint_of(model)
    # transformers 4 refuses a file that does not name its format.
    files: Files = {
        f"{name}/model": (writer.fitted_entries(Model(state)), {"format": "pt"})
        for name, state in stages.items()
    }
    files["model"] = writer.fitted_entries(Model(weights)), other_metadata(model) | {"format": "pt"}
    return files, assets


def _of_tensors(model: Model) -> tuple[Files, Mapping[str, bytes]]:
    if model.module is not None and "quantization" in model.metadata:
        raise ValidationError(
            "is quantized by fbmodel, and no library could load those weights from a folder; "
            "convert the file that it was quantized from"
        )
    return _by_file(model, writer.fitted_entries(model)), model.assets


def _move_order(name: str) -> int:
    """What makes a folder load comes last, so that it never loads without the rest."""
    if name == INDEX:
        return 3
    return (
        0 if "/" in name else 2 if name.endswith(SHARD_INDEX_SUFFIX) else int(name.endswith(".safetensors"))
    )


def _by_file(model: Model, entries: list[Entry]) -> Files:
    """A pipeline has a set of weights for each component."""
    parts = set(components(InputFile(model.assets[INDEX])) if INDEX in model.assets else ())
    files: Files = {}
    if not parts or not all(entry.name.partition(".")[0] in parts for entry in entries):
        return {_stem(model): (entries, dict(model.metadata))}
    for entry in entries:
        part, _, name = entry.name.partition(".")
        if (stem := f"{part}/{_stem(model, part)}") not in files:
            # What belongs to no component goes with each.
            kept = (key for key in model.metadata if key.partition(".")[0] not in parts - {part})
            files[stem] = [], {key.removeprefix(f"{part}."): model.metadata[key] for key in kept}
        files[stem][0].append(entry._replace(name=name))
    return files


def _stem(model: Model, part: str = "") -> str:
    folder = part and f"{part}/"
    if f"{folder}adapter_config.json" in model.assets and f"{folder}config.json" not in model.assets:
        return "adapter_model"
    is_diffusers = b'"_diffusers_version"' in model.assets.get(f"{folder}config.json", b"")
    return "diffusion_pytorch_model" if is_diffusers else "model"
