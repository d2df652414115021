"""ONNX: one protocol buffer, with the weights inside it or in files beside it."""

from fbmodel.errors import require
from fbmodel.formats.codec import Codec, Contents, Evidence, Writer
from fbmodel.formats.onnx.probe import probe
from fbmodel.options import GraphLoadConfig
from fbmodel.storage import InputFile


class _Onnx(Codec):
    suffixes = (".onnx",)
    evidence = Evidence.FIELD_NUMBERS
    probe = staticmethod(probe)

    def read(self, source: InputFile, config: GraphLoadConfig) -> Contents:
        require("onnx", "onnx")
        from fbmodel.formats.onnx.reader import read  # It and the writer import onnx, which is optional.

        return read(source, config)

    def writer(self, name: str) -> Writer:
        require("onnx", "onnx")
        from fbmodel.formats.onnx import writer

        return writer


CODEC = _Onnx()
