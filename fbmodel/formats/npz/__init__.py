"""NumPy's `.npy`, one array behind a text header, and `.npz`, a zip of those."""

from fbmodel.formats.codec import Codec, Contents, Evidence, Writer
from fbmodel.formats.npz.probe import probe
from fbmodel.options import GraphLoadConfig
from fbmodel.storage import InputFile

# Imports stand inside the methods, since identifying any file imports this module.


class _Npz(Codec):
    suffixes = (".npz",)
    evidence = Evidence.MAGIC
    probe = staticmethod(probe)

    def read(self, source: InputFile, config: GraphLoadConfig) -> Contents:
        from fbmodel.formats.npz.reader import read

        return read(source, config)

    def writer(self, name: str) -> Writer:
        from fbmodel.formats.npz import writer

        return writer


CODEC = _Npz()
