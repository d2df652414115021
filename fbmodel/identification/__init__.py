"""Tell model files apart by their content: ask each codec's probe, then try the kinds that we cannot load."""

from fbmodel.identification.probing import identify
from fbmodel.identification.result import Identification

__all__ = ["Identification", "identify"]
