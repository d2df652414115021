"""A new value in the type of the one that it replaces. llama.cpp refuses a key of another type."""

import contextlib
import json
from typing import Any

import numpy as np

from fbmodel.errors import ValidationError
from fbmodel.formats.lossy import as_text

_ACCEPTED: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}}


def in_type_of(old: Any, new: Any, key: str) -> Any:
    """Text is read as JSON where a number is due. A numpy value says its own type, and keeps it."""
    if isinstance(new, np.ndarray | np.generic):
        return new
    if isinstance(old, str):
        return new if isinstance(new, bytes) else as_text(new)
    is_texts = isinstance(old, list) and all(isinstance(item, str | bytes) for item in old)
    if not is_texts and not isinstance(old, np.ndarray | np.generic | bool):
        return new
    with contextlib.suppress(ValueError, OverflowError, FloatingPointError, RecursionError):
        value = json.loads(new) if isinstance(new, str) else new
        items = value if isinstance(value, list | tuple) else [value]
        if is_texts:
            if items is value and all(isinstance(item, str | bytes) for item in items):
                return list(items)
        # Sizes such as a head count may be one number, or one for each layer.
        elif set(map(type, items)) <= _ACCEPTED.get(np.asarray(old).dtype.kind, set()):
            with np.errstate(over="raise"):
                typed = np.array(value, np.asarray(old).dtype)[()]
            return value if isinstance(value, bool) else typed
    kind = "a list of strings" if is_texts else np.asarray(old).dtype
    raise ValidationError(
        f"the metadata {key!r} is {kind}, which cannot hold {new!r:.60}; "
        "to give it another type, remove it in the same edit"
    )
