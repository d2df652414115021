"""Choose the matrices that can be stored in blocks alone, because nothing reads them otherwise."""

from collections.abc import Iterable

from fbmodel.ir.blocking import blocked_nbytes
from fbmodel.ir.graph import Graph
from fbmodel.ir.tensors import info_of
from fbmodel.passes.matrices import readings_of
from fbmodel.storage.extents import Blocking

# Padding may double a matrix, and add this much.
_FREE_PADDING_BYTES = 1 << 18


def choose_blockings(graphs: Iterable[Graph], block: int) -> dict[object, Blocking]:
    """By `identity_of`. All methods decide together, since each weight is stored once."""
    chosen = {}
    for key, (tensor, output_axes, _) in readings_of(graphs).items():
        if len(output_axes) == 1:
            blocking, (_, shape, nbytes) = Blocking(block, block, *output_axes), info_of(tensor)
            if blocked_nbytes(shape, blocking) <= 2 * nbytes + _FREE_PADDING_BYTES:
                chosen[key] = blocking
    return chosen
