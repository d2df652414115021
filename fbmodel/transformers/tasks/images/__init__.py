"""Classifying and embedding pictures."""

from fbmodel.transformers.tasks.images.checking import check
from fbmodel.transformers.tasks.images.tracing import recipe

__all__ = ["check", "recipe"]
