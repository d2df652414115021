"""safetensors: a JSON header, then the tensors' bytes. A shard index joins several files."""

import os

from fbmodel.formats.codec import Codec, Contents, Evidence, Split, Writer
from fbmodel.formats.part_names import SHARD_INDEX_SUFFIX
from fbmodel.formats.safetensors.probe import is_text, probe, shortfall
from fbmodel.options import GraphLoadConfig
from fbmodel.storage import InputFile
from fbmodel.storage.urls import is_url

# Imports stand inside the methods, since identifying any file imports this module.


class _Safetensors(Codec):
    suffixes = (".safetensors",)
    evidence = Evidence.STRUCTURE
    probe, shortfall = staticmethod(probe), staticmethod(shortfall)

    def read(self, source: InputFile, config: GraphLoadConfig) -> Contents | Split:
        from fbmodel.formats.safetensors.reader import read_file
        from fbmodel.formats.safetensors.shards import read_index

        return read_index(source, config) if is_text(source) else read_file(source, config)

    def is_named(self, name: str) -> bool:
        return super().is_named(name) or _names_index(name) or _names_folder(name)

    def other_form(self, path: str) -> str | None:
        if _names_index(path):
            return path[: -len(".index.json")]
        return f"{path}.index.json" if path.endswith(".safetensors") else None

    def writer(self, name: str) -> Writer:
        if _names_index(name):
            from fbmodel.formats.safetensors import shard_writer

            return shard_writer
        if _names_folder(name):
            from fbmodel.formats.safetensors import folder_writer

            return folder_writer
        from fbmodel.formats.safetensors import writer

        return writer


def _names_index(name: str) -> bool:
    return name.lower().endswith(SHARD_INDEX_SUFFIX)


def _names_folder(name: str) -> bool:
    return name.endswith(("/", os.sep)) and not is_url(name)


CODEC = _Safetensors()
