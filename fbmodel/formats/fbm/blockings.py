"""Which of a file's tensors are stored in blocks."""

from fbmodel.formats.fbm.header import BLOCKED
from fbmodel.formats.fbm.index import Index
from fbmodel.storage.extents import Blocking, Layout

_LARGEST_BLOCK = 64


def read_blocked_layouts(index: Index) -> dict[int, Layout]:
    """By tensor id."""
    rows = index.rows("blockings")
    if bool(rows) != bool(index.header.required_features & BLOCKED):
        raise index.corrupt("its blocked tensors do not match its feature bits")
    layouts = {row[1:]: Layout(blocking=Blocking(*row[1:])) for row in {(0, *row[1:]) for row in rows}}
    for output_block, input_block, axis in layouts:
        if not (1 <= output_block <= _LARGEST_BLOCK and 1 <= input_block <= _LARGEST_BLOCK and axis <= 1):
            raise index.corrupt("a tensor's blocks are of an impossible size or axis")
    tensors = [row[0] for row in rows]
    count = index.span("tensors")[1] + index.span("borrowed")[1]
    if tensors != sorted(set(tensors)) or (tensors and tensors[-1] >= count):
        raise index.corrupt("the blocked tensors do not ascend, or do not exist")
    return {row[0]: layouts[row[1:]] for row in rows}
