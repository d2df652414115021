"""Checks and rewrites. Each rewrite returns a new model over the same tensors."""

import importlib
from typing import TYPE_CHECKING, Any

from fbmodel.passes.optimize import optimize_for_inference
from fbmodel.passes.prune import prune
from fbmodel.passes.substitute import substitute_calls
from fbmodel.passes.validation import validate

if TYPE_CHECKING:
    from fbmodel.passes.casting import cast
    from fbmodel.passes.quantizing import quantize

__all__ = ["cast", "optimize_for_inference", "prune", "quantize", "substitute_calls", "validate"]

# Every save and every unprepared compile imports this package, and needs neither.
_ON_FIRST_USE = {"cast": "casting", "quantize": "quantizing"}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_ON_FIRST_USE[name]}"), name)
