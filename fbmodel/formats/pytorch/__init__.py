"""Checkpoints written by `torch.save`, and PyTorch's other archives, which are only recognised."""

from fbmodel.formats.codec import Codec, Contents, Evidence
from fbmodel.formats.pytorch.probe import probe
from fbmodel.options import GraphLoadConfig
from fbmodel.storage import InputFile

# Imports stand inside the methods, since identifying any file imports this module.


class _Pytorch(Codec):
    suffixes = (".pt", ".pth")
    evidence = Evidence.MAGIC
    probe = staticmethod(probe)

    def read(self, source: InputFile, config: GraphLoadConfig) -> Contents:
        from fbmodel.formats.pytorch.reader import read

        return read(source, config)


CODEC = _Pytorch()
