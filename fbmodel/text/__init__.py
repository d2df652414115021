"""From text to an answer, with a file that `fbmodel build` made. Needs neither torch nor transformers."""

from fbmodel.text.model import TextModel

__all__ = ["TextModel"]
