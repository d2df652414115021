"""Tell model files apart by their content: ask each codec's probe, then try the kinds that we cannot load."""

from fbmodel.identification.probing import Identification, identify

__all__ = ["Identification", "identify"]
