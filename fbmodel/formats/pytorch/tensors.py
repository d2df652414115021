"""The calls by which a pickle would rebuild a tensor, read as descriptions of where its bytes lie."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import CorruptFileError
from fbmodel.formats.pytorch.storages import Storage, Storages
from fbmodel.formats.pytorch.unpickling import PERSISTENT, Call, Name, Pairs
from fbmodel.formats.pytorch.values import Spend, plain
from fbmodel.formats.stored import Located, Record, declared_info
from fbmodel.formats.zip_member import Member
from fbmodel.ir.dtypes import DType
from fbmodel.ir.stored import tensor_at
from fbmodel.ir.tensors import LazyTensor, PackedTensor, TensorInfo, as_bytes, to_array
from fbmodel.options import Limits
from fbmodel.storage import InputFile
from fbmodel.storage.extents import PLAIN, Extent, Layout

QUANTIZED = "torch._utils._rebuild_qtensor"

_REBUILD = "torch._utils._rebuild_"
_WITH_DTYPE = f"{_REBUILD}tensor_v3"
_FROM_TYPE = ("torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2")
# Each starts with a storage, an offset, a shape and strides. This is where it has its flags, if it does.
_VIEWS = {f"{_REBUILD}tensor": 4, f"{_REBUILD}tensor_v2": 6, _WITH_DTYPE: 7, QUANTIZED: 7}
# Each starts with the tensor.
_WRAPPERS = {f"{_REBUILD}parameter", f"{_REBUILD}parameter_with_state", "torch.nn.parameter.Parameter"}
_MOST_WRAPPERS = 4
_FROM_NUMPY = (f"{_REBUILD}device_tensor_from_numpy", f"{_REBUILD}xla_tensor")
# torch has no 4-bit elements. It counts pairs of them along the last axis, packed as ours are.
_FLOAT4_PAIRS = "torch.float4_e2m1fn_x2"
_DTYPES = {f"torch.{dtype}": dtype for dtype in DType if not dtype.is_packed} | {_FLOAT4_PAIRS: DType.UINT8}
_SEVERAL_TO_A_BYTE = ("QUInt4x2Storage", "QUInt2x4Storage")
_FLAGS = {"conj": np.conj, "neg": np.negative}


def unwrapped(call: Call) -> Call:
    """The tensor inside a parameter or a subclass. Any other call stays as it is."""
    for _ in range(_MOST_WRAPPERS):
        function, arguments = call.function, call.arguments
        if type(function) is not Name or function in _VIEWS or type(arguments) is not tuple:
            break
        if function in _WRAPPERS and arguments and type(arguments[0]) is Call:
            call = arguments[0]
        elif function in _FROM_TYPE and len(arguments) == 4:
            call = Call(arguments[0], arguments[2])
        elif function == "torch.Tensor" and not arguments:
            call = Call(Name(f"{_REBUILD}tensor"), call.state)
        else:
            break
    return call


def from_numpy(call: Call, spend: Spend) -> NDArray[Any] | None:
    """XLA and its like saved a tensor inside the pickle, as an array that may be of a wider type."""
    if type(call.function) is Name and call.function in _FROM_NUMPY and type(call.arguments) is tuple:
        saved, stated, *_ = (*call.arguments, None, None)
        if type(array := plain(saved, spend)) is np.ndarray and (dtype := _dtype(stated)):
            with np.errstate(all="ignore"):
                return array.astype(dtype.numpy, copy=False)
    return None


class Tensors:
    def __init__(self, source: InputFile, storages: Storages, limits: Limits) -> None:
        self._source, self._storages, self._limits = source, storages, limits
        # A model repeats a few shapes many times.
        self._geometries: dict[object, tuple[TensorInfo, int, Layout]] = {}
        self._derived: dict[object, LazyTensor] = {}

    def record(self, name: str, call: Call) -> Record | None:
        """None unless an `unwrapped` call is a tensor of a kind that we can hold."""
        function, arguments = call.function, call.arguments
        if type(function) is not Name or type(arguments) is not tuple:
            return None
        if function in _VIEWS and len(arguments) >= 4:
            return self._view(name, function, arguments)
        if function is PERSISTENT and (storage := Storage.of(call)):
            return self._located(name, storage, storage.dtype, 0, (storage.length - storage.first,), (1,))
        match function, arguments:
            # Some devices save a tensor in a wider type than it has.
            case "torch._utils._rebuild_device_tensor_from_cpu_tensor", [Call() as saved, stated, *_]:
                record = None if saved.function == function else self.record(name, saved)
                if isinstance(record, tuple) and (dtype := _dtype(stated)):
                    if dtype is record[0].dtype:
                        return record
                    return self._computed(record, dtype, record[0].shape, lambda v: v.astype(dtype.numpy))
        return None

    def _view(self, name: str, function: str, arguments: tuple[Any, ...]) -> Record | None:
        storage = Storage.of(arguments[0])
        if storage is None or storage.kind.endswith(_SEVERAL_TO_A_BYTE):
            return None
        stated = arguments[6] if function == _WITH_DTYPE and len(arguments) > 6 else None
        if (dtype := _dtype(stated) if function == _WITH_DTYPE else storage.dtype) is None:
            return None
        located = self._located(name, storage, dtype, *arguments[1:4])
        shape = located[0].shape
        if stated == _FLOAT4_PAIRS:
            return self._unpaired(name, located)
        if len(arguments) > _VIEWS[function] and type(flags := arguments[_VIEWS[function]]) is Pairs:
            pairs = zip(flags[:4:2], flags[1:4:2], strict=True)
            if changes := tuple(
                _FLAGS[f] for f, is_set in pairs if type(f) is str and f in _FLAGS and is_set
            ):
                if dtype is DType.BOOL:
                    return None
                return self._computed(located, dtype, shape, functools.partial(_changed, changes), changes)
        return located

    def _located(
        self, name: str, storage: Storage, dtype: DType, offset: Any, shape: Any, strides: Any
    ) -> Located:
        if type(shape) is Call and shape.function == "torch.Size" and type(shape.arguments) is tuple:
            shape = shape.arguments[0] if shape.arguments else None
        is_paired = type(shape) is tuple and type(strides) is tuple and len(shape) == len(strides)
        if is_paired and len(shape) > self._limits.max_rank:
            self._limits.check("max_rank", len(shape), f"{self._source.name}: the rank of tensor {name!r}")
        if not is_paired or {type(offset), *map(type, shape + strides)} != {int} or offset < 0:
            raise self._bad_geometry(name)
        if (geometry := self._geometries.get(key := (dtype, shape, strides))) is None:
            geometry = self._geometries[key] = self._geometry(name, dtype, shape, strides)
        info, length, layout = geometry
        try:
            source, start, size, _, _ = self._storages.extent(storage.key)
        except KeyError:
            raise CorruptFileError(f"{self._source.name}: lacks the data of tensor {name!r}") from None
        offset = (storage.first + offset) * dtype._word_bytes if length else 0
        if offset + length > size:
            raise CorruptFileError(f"{self._source.name}: tensor {name!r} reaches past its storage")
        extent = Extent(source, start + offset, length, None, layout)
        return info, source.direct(extent) if isinstance(source, Member) else extent

    def _geometry(
        self, name: str, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> tuple[TensorInfo, int, Layout]:
        """Also how many bytes it spans."""
        if not all(0 <= number < 1 << 63 for number in shape + strides):
            raise self._bad_geometry(name)
        info, width = declared_info(self._source, name, dtype, shape, self._limits), dtype._word_bytes
        if not info.nbytes:
            return info, 0, PLAIN
        steps = tuple(step * width if size > 1 else 0 for size, step in zip(shape, strides, strict=True))
        length = width + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
        subject = f"{self._source.name}: what tensor {name!r} repeats of its own data, in bytes,"
        self._limits.check("max_index_bytes", info.nbytes - length, subject)
        packed = tuple(width * math.prod(shape[n + 1 :]) if size > 1 else 0 for n, size in enumerate(shape))
        is_swapped = self._storages.is_big_endian and width > 1
        return info, length, Layout(None if steps == packed else steps, is_swapped)

    def _bad_geometry(self, name: str) -> CorruptFileError:
        return CorruptFileError(f"{self._source.name}: tensor {name!r} has a bad offset, shape or stride")

    def _unpaired(self, name: str, pairs: Located) -> Record:
        *outer, last = pairs[0].shape or (1,)
        info = declared_info(self._source, name, DType.FLOAT4_E2M1FN, (*outer, 2 * last), self._limits)
        if pairs[1].layout.strides is None:
            return info, pairs[1]
        return self._computed(pairs, *info[:2], lambda values: PackedTensor(*info[:2], as_bytes(values)))

    def _computed(
        self,
        located: Located,
        dtype: DType,
        shape: tuple[int, ...],
        change: Callable[[NDArray[Any]], Any],
        key: object = None,
    ) -> LazyTensor:
        """One object for all that are tied."""
        stored = tensor_at(*located)
        lazy = LazyTensor(dtype, shape, lambda: change(to_array(stored)))
        return self._derived.setdefault((located, dtype, key), lazy)


def _dtype(name: Any) -> DType | None:
    return _DTYPES.get(name) if type(name) is Name and name != "torch.string" else None


def _changed(changes: tuple[Callable[[Any], Any], ...], values: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(functools.reduce(lambda array, change: change(array), changes, values), values.dtype)
