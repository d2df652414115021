"""Get what an overlay holds by itself, when its base is gone."""

import os

from fbmodel.errors import SerializationError, warn
from fbmodel.formats.codec import Contents
from fbmodel.formats.fbm.bases import attach_nothing, base_path
from fbmodel.formats.fbm.header import BASE, has_magic, read_header
from fbmodel.formats.fbm.index import Index
from fbmodel.formats.fbm.literal_reader import read_assets, read_metadata
from fbmodel.formats.fbm.name_table import NameTable
from fbmodel.formats.origin import Origin
from fbmodel.identification.probing import probe
from fbmodel.ir.model import Model
from fbmodel.options import GraphDumpFormat, GraphLoadConfig, Limits
from fbmodel.serializer.result import LoadResult
from fbmodel.storage import InputFile, OutputFile, Source, Target, open_input
from fbmodel.storage.paths import is_same_place
from fbmodel.storage.urls import is_url
from fbmodel.wording import inert


def salvaged(file: Source, target: Target, limits: Limits) -> LoadResult | None:
    """For a file that did not load: its own tensors, metadata and assets. None unless it is an overlay."""
    if not isinstance(file, str | os.PathLike) or not (is_url(os.fspath(file)) or os.path.isfile(file)):
        return None
    source = open_input(file)
    if not has_magic(source) or not read_header(source).required_features & BASE:
        return None
    if (path := OutputFile(target).path) is not None and is_same_place(path, source.place):
        raise SerializationError(
            f"{source.name}: lacks its base, and this would replace it with a part of itself; name a new file"
        )
    model = _own_part(source, limits)
    config = GraphLoadConfig(verify=True, limits=limits)
    origin = Origin(source, probe(source), GraphDumpFormat.FLATBUFFERS, config, Contents(model))
    return LoadResult(model, origin)


def _own_part(source: InputFile, limits: Limits) -> Model:
    table = NameTable(index := Index(source, limits), verify=True)
    base, store = base_path(index), table.store
    attach_nothing(store)
    metadata, assets = read_metadata(store), read_assets(store)
    ids = {
        "tensors": table.ids(),
        "metadata": dict(zip(metadata, index.vector("metadata_values")["tensor"].tolist(), strict=True)),
        "assets": dict(zip(assets, index.vector("assets")["tensor"].tolist(), strict=True)),
    }
    own, lost = {}, ["the graphs"] if index.span("methods")[1] else []
    for part, by_name in ids.items():
        own[part] = [name for name, tensor in by_name.items() if tensor not in store.borrowed]
        if borrowed := [name for name, tensor in by_name.items() if tensor in store.borrowed]:
            lost.append(f"the {part} {borrowed}")
    warn(
        "%s: without its base %s, these are left out: %s",
        source.name,
        inert(base, 200),
        "; ".join(lost),
    )
    return Model(
        {name: table.entry(name) for name in own["tensors"]},
        metadata={key: metadata[key] for key in own["metadata"]},
        assets={name: assets[name] for name in own["assets"]},
    )
