"""Tell which of the tensors that the engine saved are the model's own, as they are or interleaved."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import xxhash

from fbmodel.ir.dtypes import DType
from fbmodel.ir.interleaving import padded_shape
from fbmodel.ir.plan import PlanWeight, Use
from fbmodel.ir.stored import InterleavedFloats, bytes_in_layout
from fbmodel.ir.tensors import AnyTensor, TensorInfo, identity_of, info_of, stored_bytes
from fbmodel.storage.extents import Interleaving


class WeightMatcher:
    """Goes by the bytes, since the engine renames what it reorders, and may change what it does not."""

    def __init__(self, tensors: Iterable[AnyTensor], lanes: int) -> None:
        self._by_form: dict[tuple[object, ...], list[PlanWeight]] = defaultdict(list)
        self._by_content: dict[tuple[object, ...], PlanWeight] = {}
        for tensor in {identity_of(tensor): tensor for tensor in tensors}.values():
            info = info_of(tensor)
            self._by_form[info[:2]].append(PlanWeight(tensor, None, Use.STREAMED))
            for interleaving in _interleavings(info, lanes):
                form = info.dtype, padded_shape(info.shape, interleaving)
                self._by_form[form].append(PlanWeight(tensor, interleaving, Use.STREAMED))

    def find(self, saved: AnyTensor) -> AnyTensor | None:
        form, data = info_of(saved)[:2], stored_bytes(saved)
        for weight in self._by_form.pop(form, ()):
            content = xxhash.xxh3_128_digest(bytes_in_layout(weight.tensor, weight.interleaving).data)
            self._by_content.setdefault((*form, content), weight)
        found = self._by_content.get((*form, xxhash.xxh3_128_digest(data.data)))
        if found is None or not np.array_equal(bytes_in_layout(found.tensor, found.interleaving), data):
            return None
        return (
            InterleavedFloats(found.tensor, found.interleaving, saved.shape)
            if found.interleaving
            else found.tensor
        )


def _interleavings(info: TensorInfo, lanes: int) -> Iterator[Interleaving]:
    """The second is for a convolution over few channels, or over each on its own."""
    if lanes and info.dtype is DType.FLOAT32 and len(info.shape) == 4:
        yield from (Interleaving(lanes, lanes, 0), Interleaving(lanes, 1, 0))
