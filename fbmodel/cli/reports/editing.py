"""Rewrite a model with other metadata and assets."""

from collections.abc import Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fbmodel.api import save
from fbmodel.cli.reports.extraction import check_asset_name, require_entry
from fbmodel.errors import SerializationError
from fbmodel.formats.fbm.index import Index
from fbmodel.identification import identify
from fbmodel.options import GraphDumpConfig, GraphDumpFormat, GraphLoadConfig, Progress
from fbmodel.serializer.dumper import DumpResult
from fbmodel.serializer.loader import open_model
from fbmodel.serializer.origin import Origin


class Edits(NamedTuple):
    metadata: Mapping[str, Any]
    removed_metadata: Sequence[str]
    asset_files: Mapping[str, str]
    removed_assets: Sequence[str]


class Edited(NamedTuple):
    action: str
    part: str
    name: str


def edit_model(
    path: str, output: str | None, edits: Edits, progress: Progress | None
) -> tuple[list[Edited], DumpResult]:
    for name in edits.asset_files:
        check_asset_name(name)
    assets = {name: Path(file).read_bytes() for name, file in edits.asset_files.items()}
    # Verified, or a damaged weight would be given a fresh checksum.
    model, origin = open_model(path, None, GraphLoadConfig(verify=True))
    changes = _apply(model.metadata, "metadata", edits.metadata, edits.removed_metadata)
    changes += _apply(model.assets, "asset", assets, edits.removed_assets)
    if output is None and (origin.folder or origin.source.siblings or identify(origin.source).kind == "npy"):
        raise SerializationError(
            f"{path}: this cannot be rewritten in place as it is; name a new file with -o"
        )
    format = origin.format if output is None else None
    return changes, save(
        model, output or path, format=format, alignment=_alignment(origin), progress=progress
    )


def _apply(
    entries: MutableMapping[str, Any], part: str, assigned: Mapping[str, Any], removed: Sequence[str]
) -> list[Edited]:
    changes = []
    for name in dict.fromkeys(removed):
        require_entry(entries, name, part)
        del entries[name]
        changes.append(Edited("removed", part, name))
    for name, value in assigned.items():
        changes.append(Edited("replaced" if name in entries else "added", part, name))
        entries[name] = value
    return changes


def _alignment(origin: Origin) -> int:
    if origin.format is not GraphDumpFormat.FLATBUFFERS:
        return GraphDumpConfig.alignment
    index = Index(origin.source, origin.config.limits)
    try:
        return GraphDumpConfig(alignment=index.scalar("alignment")).alignment
    except ValueError as error:
        raise index.corrupt(str(error)) from None
