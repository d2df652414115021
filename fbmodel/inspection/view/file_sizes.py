"""How much of its file each tensor takes, where that is less than its size."""

from collections import defaultdict
from collections.abc import Iterator

from fbmodel.formats.origin import Origin
from fbmodel.formats.stored import records_of
from fbmodel.formats.zip_member import in_archive
from fbmodel.inspection.summary import Inventory
from fbmodel.ir.model import Model
from fbmodel.options import GraphDumpFormat
from fbmodel.storage import InputFile


def reduced_sizes(model: Model, origin: Origin, held: Inventory) -> Iterator[tuple[str, int, str]]:
    """Each such tensor's name, bytes and reason. Bytes that views share count towards the largest."""
    if origin.format not in (GraphDumpFormat.PYTORCH, GraphDumpFormat.NPZ):
        return
    spans: defaultdict[InputFile, list[tuple[int, int, str]]] = defaultdict(list)
    ratios: dict[InputFile, float] = {}
    for name, record in records_of(model.tensors).items():
        if isinstance(record, tuple) and (extent := record[1]).size and held.tied_to(name) is None:
            spans[extent.source].append((extent.offset, extent.offset + extent.size, name))
            stored = in_archive(extent)
            ratios[extent.source] = 1 if stored is extent else min(stored.size / extent.source.size, 1)
    for source, ratio in ratios.items():
        for left, names in _overlapping(spans[source]):
            for name in sorted(names, key=lambda name: -held.infos[name].nbytes):
                own = min(nbytes := held.infos[name].nbytes, left)
                left -= own
                if own < nbytes or ratio < 1:
                    yield name, int(own * ratio), "shared" if own < nbytes else "compressed"


def _overlapping(spans: list[tuple[int, int, str]]) -> Iterator[tuple[int, list[str]]]:
    """Each set of spans that overlap, as the bytes that it covers and its names."""
    first, last, names = 0, 0, list[str]()
    for start, end, name in sorted(spans):
        if start >= last:
            yield last - first, names
            first, names = start, []
        last = max(last, end)
        names.append(name)
    yield last - first, names
