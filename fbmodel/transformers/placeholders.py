"""Parameters that hold no numbers, so that a network of any size can be loaded, traced and run.

Each is a float32 tensor over memory that nothing touches, and stands for a stored tensor. Tracing needs only
its shape. A run is given the stored numbers as each operator asks for them.
"""

import contextlib
import functools
import math
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fbmodel.interop.torch_tensors import from_torch, to_torch
from fbmodel.ir.dtypes import DType
from fbmodel.ir.slicing import TensorSlice
from fbmodel.ir.tensors import AnyTensor, LazyTensor, identity_of, info_of, resolve, to_array
from fbmodel.passes.matrices import FLOATS
from fbmodel.torch.structure import written_arguments

aten: Any = torch.ops.aten

# So many numbers of a matrix are widened at a time.
_CHUNK_NUMBERS = 4 << 20
# Placeholders overlap, and are told apart by where they start.
_STEP, _SPARE_BYTES = 64, 64 << 20
_SAME_MEMORY = aten.detach.default, aten.alias.default
_JOINING = aten.cat.default, aten.stack.default, aten.clone.default, aten._unsafe_view.default


@dataclass(frozen=True)
class _Stored:
    """What a placeholder stands for."""

    tensor: AnyTensor
    transposed: bool = False

    def values(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values = _as_torch(self.tensor, dtype)
        return values.t() if self.transposed else values


class Placeholders:
    """With `holding`, it gives real float32 copies instead, as it always does of vectors."""

    def __init__(self, *, holding: bool = False) -> None:
        self._holding = holding
        self._memory, self._used = np.empty(0, np.uint8), 0
        # By address. Each tensor is kept, so that no other gets its address.
        self._empty: dict[int, tuple[Tensor, AnyTensor]] = {}
        self._copies: dict[int, tuple[Tensor, AnyTensor]] = {}
        self._by_identity: dict[object, Tensor] = {}
        # Whether the loading tried to change a placeholder's numbers.
        self.were_written = False

    def of(self, stored: AnyTensor) -> Tensor:
        if (key := identity_of(stored)) not in self._by_identity:
            dtype, shape, nbytes = info_of(stored)
            is_float = dtype.block_size > 1 or "float" in str(dtype)
            if is_float and len(shape) > 1 and nbytes and not self._holding:
                self._by_identity[key] = self._new(stored)
            else:
                copy = _as_torch(stored, torch.float32) if is_float else to_torch(to_array(stored))
                copy = self._by_identity[key] = copy.clone(memory_format=torch.contiguous_format)
                self._copies[copy.data_ptr()] = copy, stored
        return self._by_identity[key]

    def stored_behind(self, array: AnyTensor) -> AnyTensor | None:
        """For a tensor of a captured model: the stored one that has its numbers, if there is one."""
        if not isinstance(array, np.ndarray) or not array.size:
            return None
        if found := self._empty.get(array.ctypes.data):
            return found[1] if array.flags.c_contiguous else to_array(found[1]).T
        stored = self._copies.get(array.ctypes.data, (None, None))[1]
        is_same = stored is not None and np.array_equal(array, to_array(stored).astype(array.dtype))
        return stored if is_same else None

    def loading(self) -> contextlib.AbstractContextManager[Any]:
        """Inside, joining or splitting placeholders gives placeholders, whose numbers are made on need."""
        return _Mode(self, self._while_loading)

    def running(self, count: Callable[[int], None] | None) -> contextlib.AbstractContextManager[Any]:
        """Inside, operators compute from the stored numbers. `count` is told how many bytes each has read.

        Without it only the shapes of the results matter, and products are not computed.
        """
        return _Mode(self, functools.partial(self._while_running, count))

    def _new(self, stored: AnyTensor) -> Tensor:
        nbytes = 4 * math.prod(stored.shape)
        if self._used + nbytes > self._memory.size:
            self._memory, self._used = np.frombuffer(mmap.mmap(-1, nbytes + _SPARE_BYTES), np.uint8), 0
        memory = self._memory[self._used : self._used + nbytes]
        self._used += _STEP
        tensor = torch.from_numpy(memory.view(np.float32).reshape(stored.shape))
        self._empty[tensor.data_ptr()] = tensor, stored
        return tensor

    def _stored(self, value: Any) -> Any:
        """A placeholder's `_Stored`. Anything else stays as it is."""
        if type(value) not in (Tensor, torch.nn.Parameter) or value.is_meta:
            return value
        found = self._empty.get(value.data_ptr())
        return _Stored(found[1], value.stride() != found[0].stride()) if found else value

    def _while_loading(self, operator: Any, args: Any, kwargs: Any, given: Any) -> Any:
        if _writes_to_stored(operator, *given):
            self.were_written = True
            return args[0]
        if operator is aten.equal.default and all(isinstance(side, _Stored) for side in given[0]):
            first, second = (side.tensor for side in given[0])
            pairs = zip(float32_chunks(first), float32_chunks(second), strict=True)
            return first is second or (first.shape == second.shape and all(torch.equal(*p) for p in pairs))
        if not (operator.is_view or operator in _JOINING) or operator is aten.view.dtype:
            return _computed(operator, given)
        parts = [leaf for leaf in pytree.tree_leaves(given) if isinstance(leaf, _Stored | Tensor)]
        dtypes = {info_of(part.tensor).dtype if isinstance(part, _Stored) else None for part in parts}
        [dtype] = dtypes if len(dtypes) == 1 and dtypes <= {*FLOATS} else [DType.FLOAT32]
        args, kwargs = pytree.tree_map_only(
            Tensor, lambda t: torch.empty_like(t, device="meta"), (args, kwargs)
        )
        results, nesting = pytree.tree_flatten(operator(*args, **kwargs))

        def read(position: int) -> AnyTensor:
            made = _computed(operator, given, getattr(torch, str(dtype)))
            return from_torch(pytree.tree_leaves(made)[position].contiguous())

        lazy = (LazyTensor(dtype, r.shape, functools.partial(read, n)) for n, r in enumerate(results))
        return pytree.tree_unflatten(list(map(self._new, lazy)), nesting)

    def _while_running(
        self, count: Callable[[int], None] | None, operator: Any, args: Any, kwargs: Any, given: Any
    ) -> Any:
        if operator is aten.t.default and min(args[0].shape) > 1:
            return args[0].t()
        if _writes_to_stored(operator, *given):
            raise NotImplementedError("it changes its weights as it runs")
        match given[0]:
            case [_Stored(table, False), Tensor() as ids, *_] if operator is aten.embedding.default:
                return _looked_up(table, ids)
            case [*term, Tensor() as x, _Stored(matrix, True)] if (
                operator in (aten.mm.default, aten.addmm.default)
                and not kwargs
                and not any(isinstance(part, _Stored) for part in term)
            ):
                if count is None:
                    return x.new_zeros(len(x), matrix.shape[0])
                result = torch.cat([x @ rows.t() for rows in float32_chunks(matrix)], dim=1)
                result = result + term[0] if term else result
            case _:
                result = _computed(operator, given)
        if count:
            read = (leaf.tensor for leaf in pytree.tree_leaves(given) if isinstance(leaf, _Stored))
            count(sum(info_of(tensor).nbytes for tensor in read))
        return result


class _Mode(TorchDispatchMode):
    """Calls `handle` for each operator on a placeholder: with its arguments, and again as `_Stored`."""

    def __init__(self, placeholders: Placeholders, handle: Callable[[Any, Any, Any, Any], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._placeholders, self._handle = placeholders, handle

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = pytree.tree_map(self._placeholders._stored, (args, kwargs := kwargs or {}))
        if func in _SAME_MEMORY or not any(isinstance(leaf, _Stored) for leaf in pytree.tree_leaves(given)):
            return func(*args, **kwargs)
        return self._handle(func, args, kwargs, given)


def _writes_to_stored(operator: Any, args: Any, kwargs: Any) -> bool:
    written = pytree.tree_leaves(written_arguments(operator, args, kwargs))
    return any(isinstance(leaf, _Stored) for leaf in written)


def _computed(operator: Any, given: Any, dtype: torch.dtype = torch.float32) -> Any:
    args, kwargs = pytree.tree_map_only(_Stored, lambda stored: stored.values(dtype), given)
    return operator(*args, **kwargs)


def _as_torch(tensor: AnyTensor, dtype: torch.dtype) -> Tensor:
    values: Tensor = to_torch(to_array(tensor)).to(dtype).contiguous()
    return values


def float32_chunks(tensor: AnyTensor) -> Iterator[Tensor]:
    """Some rows at a time."""
    rows, step = TensorSlice(resolve(tensor)), max(_CHUNK_NUMBERS // math.prod(tensor.shape[1:]), 1)
    for start in range(0, len(rows), step):
        yield _as_torch(rows[start : start + step], torch.float32)


def _looked_up(table: AnyTensor, ids: Tensor) -> Tensor:
    rows, (wanted, places) = TensorSlice(resolve(table)), np.unique(ids.numpy(), return_inverse=True)
    if wanted[0] < 0 or wanted[-1] >= len(rows):
        raise IndexError(f"a table of {len(rows):,} rows is asked for the rows {wanted[0]} to {wanted[-1]}")
    found = torch.cat([_as_torch(rows[row : row + 1], torch.float32) for row in wanted.tolist()])
    return found[torch.from_numpy(places).reshape(ids.shape)]
