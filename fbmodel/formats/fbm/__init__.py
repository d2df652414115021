"""The FLATBUFFERS codec: our own format, as docs/format.md specifies it."""

from collections.abc import Callable

from fbmodel.formats.fbm.index import Index
from fbmodel.formats.fbm.name_table import NameTable
from fbmodel.formats.fbm.stored_model import StoredModel
from fbmodel.ir.model import Model
from fbmodel.options import GraphDumpConfig, GraphLoadConfig
from fbmodel.storage import InputFile, OutputFile, Written


def load(source: InputFile, config: GraphLoadConfig) -> Model:
    return StoredModel(NameTable(Index(source, config.limits), config.verify))


def content_hasher(model: StoredModel) -> Callable[[], str]:
    """Of the index as it was loaded: a remote file may have been replaced since."""
    return model._stored.store.index.content_hash


def losses(model: Model) -> list[str]:
    return []


# Writing and verifying are imported on need, to keep them out of the time to open a file.


def dump(model: Model, target: OutputFile, config: GraphDumpConfig) -> Written:
    from fbmodel.formats.fbm.writer import write_model

    return write_model(model, target, config)


def verify(source: InputFile, config: GraphLoadConfig) -> None:
    from fbmodel.formats.fbm.verifier import verify_file

    verify_file(NameTable(Index(source, config.limits), verify=False))
