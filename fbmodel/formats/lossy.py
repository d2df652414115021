"""What the formats without graphs cannot keep, and what they store in its place."""

import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from fbmodel.formats.progress import ProgressMeter
from fbmodel.ir.dtypes import DType
from fbmodel.ir.model import Model, top_graphs
from fbmodel.ir.tensors import AnyTensor, LazyTensor, TensorInfo, copy_stored_bytes, info_of, to_array
from fbmodel.storage.output import HashingWriter
from fbmodel.wording import first_few

Fits = Callable[[TensorInfo], bool]

_NAMES_SHOWN = 3
# Up to this size, copying a tensor is quicker than cutting it into views.
_COPIED_BYTES = 16 << 10
# Each holds every value of its key, but for COMPLEX64. Any other type of number becomes FLOAT32.
_STAND_INS: dict[DType, DType | None] = {
    DType.BOOL: DType.INT8,
    DType.INT2: DType.INT8,
    DType.INT4: DType.INT8,
    DType.UINT2: DType.INT8,
    DType.UINT4: DType.INT8,
    DType.UINT8: DType.INT16,
    DType.UINT16: DType.INT32,
    DType.UINT32: DType.INT64,
    DType.UINT64: None,
    DType.COMPLEX64: None,
    DType.COMPLEX128: DType.COMPLEX64,
    DType.STRING: None,
}


class Entry(NamedTuple):
    """A tensor in the form in which it will be written."""

    name: str
    tensor: AnyTensor
    info: TensorInfo

    def write(self, stream: HashingWriter, meter: ProgressMeter) -> None:
        if self.info.nbytes <= _COPIED_BYTES:
            meter.advance(stream.write(copy_stored_bytes(self.tensor)))
            return
        for chunk in meter.chunks(self.tensor):
            stream.write(chunk)


def loss(what: str, names: Iterable[str]) -> list[str]:
    """One line for `losses` with the first few names, or none if there are no names."""
    found = list(names)
    return [f"{what} ({first_few(found, _NAMES_SHOWN, lambda name: repr(name[:80]))})"] if found else []


def common_losses(model: Model, fits: Fits) -> list[str]:
    """The losses of a format that holds only named tensors, and of those the ones that `fits` accepts."""
    losses = ["the graph"] if top_graphs(model) else []
    if model.module is not None:
        losses.append("the module tree")
    unfit: dict[str, list[str]] = {}
    for name, tensor in model.tensors.entries():
        if not fits(info := info_of(tensor)):
            stand_in = _stand_in(info, fits)
            what = (
                f"the dtype {info.dtype}, stored as {stand_in}" if stand_in else f"the {info.dtype} tensors"
            )
            unfit.setdefault(what, []).append(name)
    for what, names in unfit.items():
        losses += loss(what, names)
    return losses + loss("the assets", model.assets)


def fitted_tensors(model: Model, fits: Fits) -> list[Entry]:
    """The model's tensors, with each that does not fit cast to its stand-in, or left out if it has none."""
    entries = []
    for name, tensor in model.tensors.entries():
        if fits(info := info_of(tensor)):
            entries.append(Entry(name, tensor, info))
        elif stand_in := _stand_in(info, fits):
            cast = _cast(tensor, stand_in)
            entries.append(Entry(name, cast, cast.info))
    return entries


def as_text(value: Any) -> str:
    """A metadata value for a format that has no type for it: a string as it is, anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_jsonable)


def _jsonable(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and not isinstance(plain := value.tolist(), np.generic):
        return plain
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _stand_in(info: TensorInfo, fits: Fits) -> DType | None:
    dtype = _STAND_INS.get(info.dtype, DType.FLOAT32)
    return dtype if dtype and fits(info._replace(dtype=dtype)) else None


def _cast(tensor: AnyTensor, dtype: DType) -> LazyTensor:
    return LazyTensor(dtype, tensor.shape, lambda: to_array(tensor).astype(dtype.numpy, copy=False))
