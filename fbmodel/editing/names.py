"""Checks on the names of metadata and assets."""

import os
from collections.abc import Iterable, Mapping
from pathlib import PureWindowsPath

from fbmodel.errors import ValidationError

_LISTED_NAMES = 10


def as_names(names: Iterable[str]) -> list[str]:
    """Each once, in order. A lone string is one name."""
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def require_entry(entries: Mapping[str, object], name: str, what: str) -> None:
    if name not in entries:
        import difflib

        nearest = difflib.get_close_matches(str(name), entries, n=_LISTED_NAMES, cutoff=0)
        hint = f"the nearest are {nearest}" if nearest else "it has none at all"
        raise ValidationError(f"the model has no {what} {name!r}; {hint}")


def check_asset_name(name: str) -> None:
    """Accept only a plain relative path, which means the same on every system."""
    if (
        not isinstance(name, str)
        or any(part in ("", os.curdir, os.pardir) for part in name.split("/"))
        or "\\" in name
        or "\0" in name
        or PureWindowsPath(name).drive
    ):
        raise ValidationError(
            f"the asset name {name!r} is not a plain path inside a folder; nothing was written"
        )
