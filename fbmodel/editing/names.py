"""Checks on the names of metadata and assets."""

import difflib
from collections.abc import Iterable, Mapping

from fbmodel.errors import ValidationError

_LISTED_NAMES = 10


def as_names(names: Iterable[str]) -> list[str]:
    """Each once, in order. A lone string is one name."""
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def require_entry(entries: Mapping[str, object], name: str, what: str) -> None:
    if name not in entries:
        nearest = difflib.get_close_matches(str(name), entries, n=_LISTED_NAMES, cutoff=0)
        hint = f"the nearest are {nearest}" if nearest else "it has none at all"
        raise ValidationError(f"the model has no {what} {name!r}; {hint}")
