"""The FLATBUFFERS codec: our own format, as docs/format.md specifies it."""

import functools

from fbmodel.formats.codec import Checked, Codec, Contents, Evidence, Writer
from fbmodel.formats.fbm.index import Index
from fbmodel.formats.fbm.name_table import NameTable
from fbmodel.formats.fbm.probe import probe, shortfall
from fbmodel.formats.fbm.stored_model import StoredModel
from fbmodel.options import GraphLoadConfig
from fbmodel.storage import InputFile

# Writing and verifying are imported on need, to keep them out of the time to open a file.


class _Fbm(Codec):
    suffixes = (".fbm",)
    evidence = Evidence.MAGIC
    probe, shortfall = staticmethod(probe), staticmethod(shortfall)

    def read(self, source: InputFile, config: GraphLoadConfig) -> Contents:
        index = Index(source, config.limits)
        tensors = NameTable(index, config.verify)
        verify = functools.partial(_verify, tensors)
        return Contents(StoredModel(tensors), verify, index.content_hash, index.alignment)

    def writer(self) -> Writer:
        from fbmodel.formats.fbm import writer

        return writer


def _verify(tensors: NameTable) -> Checked:
    from fbmodel.formats.fbm.verifier import verify_file

    return verify_file(tensors)


CODEC = _Fbm()
