"""The ONNX codec."""

from fbmodel.errors import require

require("onnx", "onnx")

from fbmodel.formats.onnx.reader import load  # noqa: E402
from fbmodel.formats.onnx.writer import dump, losses  # noqa: E402

__all__ = ["dump", "load", "losses"]
