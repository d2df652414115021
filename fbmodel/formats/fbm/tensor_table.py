"""The tensors of a file that is being written: one id for each distinct one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ValidationError
from fbmodel.formats.fbm import layout_generated as layout
from fbmodel.ir.tensors import AnyTensor, as_tensor, identity_of, info_of
from fbmodel.options import DEFAULT_LIMITS


class TensorTable:
    def __init__(self) -> None:
        # Holding every tensor also keeps its address from being reused, which would fake a tie.
        self.tensors: list[AnyTensor] = []
        self.dims: list[int] = []
        self.blob_bytes = 0
        self._ids: dict[object, int] = {}
        self._dims_starts: dict[tuple[int, ...], int] = {}

    def add(self, tensor: AnyTensor) -> int:
        tensor = as_tensor(tensor)
        id = self._ids.setdefault(identity_of(tensor), len(self.tensors))
        if id == len(self.tensors):
            self.tensors.append(tensor)
        return id

    def add_blob(self, data: Any) -> int:
        """Bytes, which are never shared."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise ValidationError(f"expected bytes, not {type(data).__name__}")
        self.tensors.append(blob := np.frombuffer(bytes(data), np.uint8))
        self.blob_bytes += blob.size
        return len(self.tensors) - 1

    def add_shape(self, shape: Sequence[int]) -> int:
        start = self._dims_starts.get(shape := tuple(shape))
        if start is None:
            DEFAULT_LIMITS.check("max_rank", len(shape), "the rank of a tensor")
            start = self._dims_starts[shape] = len(self.dims)
            self.dims += shape
        return start

    def records(self) -> NDArray[Any]:
        """With offsets and checksums still to be filled in."""
        DEFAULT_LIMITS.check("max_tensors", len(self.tensors), "the number of tensors")
        forms: dict[object, int] = {}
        distinct: list[tuple[int, ...]] = []
        positions = []
        for tensor in self.tensors:
            position = forms.setdefault((tensor.dtype, tensor.shape, tensor.nbytes), len(distinct))
            if position == len(distinct):
                dtype, shape, nbytes = info_of(tensor)
                distinct.append((0, nbytes, 0, self.add_shape(shape), len(shape), dtype.value))
            positions.append(position)
        return np.array(distinct, layout.TENSOR).take(positions)
