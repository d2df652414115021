"""Whether an asset's name can be a file's. It comes from a model, so it is not trusted."""

import ntpath
import os
import re
from collections.abc import Iterable

from fbmodel.errors import ValidationError
from fbmodel.storage import system

# Controls, line separators, and the marks that reorder text: a listing would act on them, and not show them.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def check_asset_name(name: str) -> None:
    """Accept only a plain relative path, which means the same on every system."""
    if (
        not isinstance(name, str)
        or any(part in ("", os.curdir, os.pardir) for part in name.split("/"))
        or "\\" in name
        or ntpath.splitdrive(name)[0]
    ):
        raise _refusal(name, "is not a plain path inside a folder")
    if _CONTROL.search(name):
        raise _refusal(name, "has a control character")


def check_file_names(names: Iterable[str]) -> None:
    """For assets that are about to become files on this system."""
    seen: dict[str, str] = {}
    for name in names:
        check_asset_name(name)
        if name.casefold().startswith(".fbmodel."):
            raise _refusal(name, "is one that fbmodel uses while it fills a folder")
        if not system.can_name(name):
            raise _refusal(name, "is not allowed for a file on this system")
        if system.IGNORES_CASE and (other := seen.setdefault(name.casefold(), name)) != name:
            raise _refusal(name, f"would be the same file as {other!r} on this system")


def _refusal(name: str, reason: str) -> ValidationError:
    return ValidationError(f"the asset name {name!r} {reason}; nothing was written")
