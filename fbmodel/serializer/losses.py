"""What a model lacks that its file has, and could not get back once it has replaced that file."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from fbmodel.ir.dtypes import DType
from fbmodel.ir.model import Model, node_count
from fbmodel.ir.tensors import AnyTensor, as_bytes, info_of
from fbmodel.options import GraphDumpConfig
from fbmodel.passes.chunks import value_chunks
from fbmodel.wording import counted


def lost_by_options(config: GraphDumpConfig) -> list[str]:
    keeps = {
        "what the other outputs need": config.outputs is None,
        "the graph and weights from before optimizing": not config.optimize_for_inference,
        "the names of values": config.keep_var_name,
        "the names of tensors": config.keep_param_name,
        "the names of nodes": config.keep_op_name,
        "the source locations": config.keep_source_location,
    }
    return [part for part, is_kept in keeps.items() if not is_kept]


def lost_by_passes(old: Model, new: Model) -> list[str]:
    """Assigning or deleting a slot says what is to go, and so is no loss."""
    if new.metadata.get("quantization") not in (None, old.metadata.get("quantization")):
        return ["the weights from before quantizing"]
    before, after = dict(old.tensors.entries()), dict(new.tensors.entries())
    for name, tensor in before.items():
        if name in after and _is_rounded(tensor, after[name]):
            return [f"the {info_of(tensor).dtype} values of weights such as {name!r}"]
    is_merged = "adapter" in old.metadata and "merged_adapter" in new.metadata
    if new.module and (is_merged or new.metadata.get("task") not in (None, old.metadata.get("task"))):
        from fbmodel.formats.safetensors.built.checkpoint import lost_by_building  # Slow to import.

        return lost_by_building(old, new)
    if old.graph and new.graph:
        kept = {value.name for value in new.graph.outputs}
        dropped = [value.name for value in old.graph.outputs if value.name not in kept]
        if dropped and node_count(new) < node_count(old):
            return [f"the outputs {dropped}"]
    if (gone := [name for name in before if name not in after]) and node_count(new) < node_count(old):
        return [f"{counted(len(gone), 'tensor')}, such as {gone[0]!r}"]
    return []


def _is_rounded(old: AnyTensor, new: AnyTensor) -> bool:
    before, after = info_of(old), info_of(new)
    if before.dtype is after.dtype or before.shape != after.shape or after.nbytes > before.nbytes:
        return False
    if before.dtype.is_packed or after.dtype.is_packed:
        return True
    with np.errstate(all="ignore"):
        return _digest(value_chunks(old), before.dtype) != _digest(value_chunks(new), before.dtype)


def _digest(pieces: Iterable[NDArray[Any]], dtype: DType) -> bytes:
    digest = xxhash.xxh3_128()
    for piece in pieces:
        digest.update(as_bytes(piece.astype(dtype.numpy, copy=False)).data)
    return digest.digest()
