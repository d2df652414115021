"""safetensors: a JSON header, then the tensors' bytes. A shard index joins several files."""

from fbmodel.formats.safetensors.reader import load_file
from fbmodel.formats.safetensors.shards import is_index, load_shards
from fbmodel.formats.safetensors.writer import dump, losses
from fbmodel.formats.stored import verify_by_loading
from fbmodel.ir.model import Model
from fbmodel.options import GraphLoadConfig
from fbmodel.storage import InputFile

__all__ = ["dump", "load", "losses", "verify"]


def load(source: InputFile, config: GraphLoadConfig) -> Model:
    return load_shards(source, config) if is_index(source) else load_file(source, config)


def verify(source: InputFile, config: GraphLoadConfig) -> None:
    """safetensors has no checksums, but the PyTorch shards of an index do."""
    if is_index(source):
        verify_by_loading(load_shards, source, config)
