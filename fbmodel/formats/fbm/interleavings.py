"""Which of a file's tensors are interleaved."""

from fbmodel.formats.fbm.header import BLOCKED
from fbmodel.formats.fbm.index import Index
from fbmodel.storage.extents import Interleaving, Layout

_MOST_LANES = 64


def read_interleaved_layouts(index: Index) -> dict[int, Layout]:
    """By tensor id."""
    count = index.span("blockings")[1]
    if bool(count) != bool(index.header.required_features & BLOCKED):
        raise index.corrupt("its interleaved tensors do not match its feature bits")
    index.check_limit("max_tensors", count, "the number of interleaved tensors")
    tensor_count = index.span("tensors")[1]
    known: dict[tuple[int, int, int], Layout] = {}
    layouts, last = {}, -1
    for tensor, output_lanes, input_lanes, axis in index.rows("blockings"):
        if not last < tensor < tensor_count:
            raise index.corrupt("the interleaved tensors do not ascend, or do not exist")
        if (form := (output_lanes, input_lanes, axis)) not in known:
            if not (1 <= output_lanes <= _MOST_LANES and 1 <= input_lanes <= _MOST_LANES and axis <= 1):
                raise index.corrupt("a tensor's lanes are of an impossible size or axis")
            known[form] = Layout(interleaving=Interleaving(*form))
        layouts[tensor], last = known[form], tensor
    return layouts
