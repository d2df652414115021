"""GGUF: typed metadata, a table of tensors, then their aligned bytes, which may be quantized blocks."""

from fbmodel.formats.codec import Codec, Contents, Evidence, Split, Writer
from fbmodel.formats.gguf.probe import probe, shortfall
from fbmodel.options import GraphLoadConfig
from fbmodel.storage import InputFile

# Imports stand inside the methods, since identifying any file imports this module.


class _Gguf(Codec):
    suffixes = (".gguf",)
    evidence = Evidence.MAGIC
    probe, shortfall = staticmethod(probe), staticmethod(shortfall)

    def read(self, source: InputFile, config: GraphLoadConfig) -> Contents | Split:
        from fbmodel.formats.gguf.reader import read

        return read(source, config)

    def writer(self, name: str) -> Writer:
        from fbmodel.formats.gguf import writer

        return writer


CODEC = _Gguf()
