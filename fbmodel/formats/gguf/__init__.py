"""GGUF: typed metadata, a table of tensors, then their aligned bytes, which may be quantized blocks."""

from fbmodel.formats.gguf.reader import load
from fbmodel.formats.gguf.writer import dump, losses

__all__ = ["dump", "load", "losses"]
