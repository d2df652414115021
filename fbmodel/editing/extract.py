"""Write assets to a folder. Their names come from a file, so none is trusted."""

import contextlib
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePosixPath

from fbmodel.api import load
from fbmodel.editing.names import as_names, require_entry
from fbmodel.errors import ValidationError
from fbmodel.options import DEFAULT_LIMITS, Limits
from fbmodel.serializer.overwriting import check_elsewhere, check_no_model
from fbmodel.storage import Source, system
from fbmodel.storage.asset_names import check_file_names
from fbmodel.storage.atomic import replacing
from fbmodel.storage.permissions import deriving_from
from fbmodel.storage.staging import staging_folder
from fbmodel.storage.urls import refuse_url


def extract(
    file: Source,
    folder: str | os.PathLike[str],
    names: Iterable[str] | None = None,
    *,
    force: bool = False,
    limits: Limits = DEFAULT_LIMITS,
) -> dict[str, str]:
    """Write a model's assets, or those in `names`, into `folder`. Returns the path of each.

    Nothing is written outside the folder, or at all if one of them fails. `force` replaces existing files,
    but no other model.
    """
    refuse_url(folder)
    with load(file, verify=True, limits=limits) as loaded:
        chosen, origin = as_names(loaded.assets if names is None else names), loaded.origin
        # A folder's own assets may be written over themselves, but never its weights.
        weights = origin._replace(asset_files=())
        for name in chosen:
            require_entry(loaded.assets, name, "asset")
            check_elsewhere(weights, path := os.path.join(folder, name))
            if force and not _holds(path, loaded.assets[name]):
                check_no_model(path)
        with deriving_from(origin.provenance().sources()):
            return extract_assets(loaded.assets, os.fspath(folder), chosen, replace=force)


def extract_assets(
    assets: Mapping[str, bytes], folder: str, names: Iterable[str], *, replace: bool
) -> dict[str, str]:
    """Every name and checksum is checked first, and no file appears until all are written."""
    paths = {name: os.path.join(folder, *name.split("/")) for name in names}
    check_file_names(paths)
    contents = {name: assets[name] for name in paths}

    def check() -> None:
        for name in paths:
            _check_place(folder, name, paths, replace)

    if paths:
        with staging_folder(folder, check) as stage:
            for name, path in paths.items():
                os.makedirs(os.path.dirname(staged := os.path.join(stage, name)), exist_ok=True)
                with replacing(staged, durable=True, access_from=path) as stream:
                    stream.write(contents[name])
        for parent in {os.pardir, *(str(step) for name in paths for step in PurePosixPath(name).parents)}:
            with contextlib.suppress(PermissionError):  # A folder may be closed to reading.
                system.sync_folder(os.path.join(folder, parent))
    return paths


def _holds(path: str, content: bytes) -> bool:
    return (
        os.path.isfile(path) and os.path.getsize(path) == len(content) and Path(path).read_bytes() == content
    )


def _check_place(folder: str, name: str, others: Collection[str], replace: bool) -> None:
    parents = [str(parent) for parent in PurePosixPath(name).parents[:-1]]
    for step in (*parents, name):
        path = os.path.join(folder, step)
        if os.path.islink(path):
            obstacle = f"{path} is a symbolic link, which could lead out of the folder; remove it"
        elif step != name and step in others:
            obstacle = f"the asset {step!r} has its folder's name; extract them one at a time"
        elif not os.path.exists(path):
            continue
        elif not (os.path.isfile(path) if step == name else os.path.isdir(path)):
            obstacle = f"{path} is in the way; remove it"
        elif step == name and not replace:
            obstacle = f"{path} exists; replace it with force=True (--force)"
        else:
            continue
        raise ValidationError(f"cannot extract {name!r}: {obstacle}")
