"""The FLATBUFFERS codec: our own format, as docs/format.md specifies it."""

import xxhash

from fbmodel.formats.fbm.header import read_header
from fbmodel.formats.fbm.index import Index
from fbmodel.formats.fbm.stored_model import StoredModel
from fbmodel.formats.fbm.stored_tensors import StoredTensors
from fbmodel.ir.model import Model
from fbmodel.options import GraphDumpConfig, GraphLoadConfig
from fbmodel.storage import InputFile, OutputFile, Written


def load(source: InputFile, config: GraphLoadConfig) -> Model:
    return StoredModel(StoredTensors(Index(source, config.limits), config.verify))


def content_hash(source: InputFile) -> str:
    return xxhash.xxh3_128_hexdigest(source.read(0, read_header(source).index_size).data)


def losses(model: Model) -> list[str]:
    return []


# Writing and verifying are imported on need, to keep them out of the time to open a file.


def dump(model: Model, target: OutputFile, config: GraphDumpConfig) -> Written:
    from fbmodel.formats.fbm.writer import write_model

    return write_model(model, target, config)


def verify(source: InputFile, config: GraphLoadConfig) -> None:
    from fbmodel.formats.fbm.verifier import verify_file

    verify_file(StoredTensors(Index(source, config.limits), verify=False))
