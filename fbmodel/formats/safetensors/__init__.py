"""safetensors: a JSON header, then the tensors' bytes. A shard index joins several files."""

from fbmodel.formats.codec import Codec, Contents, Evidence, Split, Writer
from fbmodel.formats.safetensors.probe import is_text, probe, shortfall
from fbmodel.options import GraphLoadConfig
from fbmodel.storage import InputFile


class _Safetensors(Codec):
    suffixes = (".safetensors",)
    evidence = Evidence.STRUCTURE
    probe, shortfall = staticmethod(probe), staticmethod(shortfall)

    def read(self, source: InputFile, config: GraphLoadConfig) -> Contents | Split:
        from fbmodel.formats.safetensors.reader import read_file
        from fbmodel.formats.safetensors.shards import read_index

        return read_index(source, config) if is_text(source) else read_file(source, config)

    def writer(self) -> Writer:
        from fbmodel.formats.safetensors import writer

        return writer


CODEC = _Safetensors()
