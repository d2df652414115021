"""From speech to text, with a file that `fbmodel build` made. Needs neither torch nor transformers."""

from fbmodel.speech.model import SpeechModel

__all__ = ["SpeechModel"]
