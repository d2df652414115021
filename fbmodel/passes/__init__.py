"""Checks and rewrites. Each rewrite returns a new model over the same tensors."""

from fbmodel.passes.optimize import optimize_for_inference
from fbmodel.passes.prune import prune
from fbmodel.passes.substitute import substitute_calls
from fbmodel.passes.validation import validate

__all__ = ["optimize_for_inference", "prune", "substitute_calls", "validate"]
