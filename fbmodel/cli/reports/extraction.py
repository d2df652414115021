"""Write assets to a folder. Their names come from a file, so none is trusted."""

import os
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath, PureWindowsPath
from typing import NamedTuple

from fbmodel.errors import ValidationError
from fbmodel.storage.atomic import replacing

_LISTED_NAMES = 10


class Extracted(NamedTuple):
    name: str
    path: str
    bytes: int


def extract_assets(
    assets: Mapping[str, bytes], folder: str, names: Sequence[str], *, replace: bool
) -> list[Extracted]:
    """Write the named assets, or all. Every name and checksum is checked before the first write."""
    chosen = dict.fromkeys(names or assets)
    for name in chosen:
        require_entry(assets, name, "asset")
        check_asset_name(name)
        _check_place(folder, name, chosen, replace)
    contents = {name: assets[name] for name in chosen}
    written = []
    for name, content in contents.items():
        path = os.path.join(folder, name)
        os.makedirs(os.path.dirname(path) or os.curdir, exist_ok=True)
        with replacing(path) as stream:
            stream.write(content)
        written.append(Extracted(name, path, len(content)))
    return written


def require_entry(entries: Mapping[str, object], name: str, what: str) -> None:
    if name not in entries:
        import difflib

        nearest = difflib.get_close_matches(name, entries, n=_LISTED_NAMES, cutoff=0)
        hint = f"the nearest are {nearest}" if nearest else "it has none at all"
        raise ValidationError(f"the model has no {what} {name!r}; {hint}")


def check_asset_name(name: str) -> None:
    """Accept only a plain relative path, which means the same on every system."""
    odd_part = any(part in ("", os.curdir, os.pardir) for part in name.split("/"))
    if odd_part or "\\" in name or "\0" in name or PureWindowsPath(name).drive:
        raise ValidationError(
            f"the asset name {name!r} is not a plain path inside a folder; nothing was written"
        )


def _check_place(folder: str, name: str, others: Mapping[str, None], replace: bool) -> None:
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
            obstacle = f"{path} exists; pass --force to replace it"
        else:
            continue
        raise ValidationError(f"cannot extract {name!r}: {obstacle}")
