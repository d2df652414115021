"""A compiled method."""

import ctypes
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ExecutionError, FbmodelError
from fbmodel.interop.engine import engine
from fbmodel.interop.engine_types import is_numeric_tensor, is_plain_tensor, type_from_engine
from fbmodel.ir.dtypes import DType
from fbmodel.ir.graph import Value
from fbmodel.ir.tensors import from_bytes, info_of, stored_bytes, to_array
from fbmodel.runtime.sequence import Sequence
from fbmodel.runtime.signature import Signature, failure
from fbmodel.runtime.stopping import run_options
from fbmodel.storage.checking import Check
from fbmodel.storage.in_use import FilesInUse

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

# A server's way to make a run once it is that model's turn at the cores.
in_turn: ContextVar[Callable[[Callable[[], dict[str, Any]]], dict[str, Any]] | None] = ContextVar(
    "in_turn", default=None
)


class Executable:
    """Runs one method. Many threads may call `run` at once. Get one from `fbmodel.compile`.

    It reads its weights where they lie, so do not write to an array or a `mode="cow"` tensor that it uses.
    """

    def __init__(
        self,
        session: "InferenceSession",
        signature: Signature,
        keep_alive: object,
        check: Check,
        *,
        runs_in_place: bool,
    ) -> None:
        self._check = check
        self._session, self._runs_in_place = session, runs_in_place
        self._signature = with_inferred_types(signature, session)
        outputs = self._signature.outputs
        # The engine reads the weights through bare pointers.
        self._keep_alive = keep_alive
        self._output_names = list(dict.fromkeys(value.name for value in outputs))
        inputs = signature.inputs + signature.optional
        self._unusual_inputs = [value.name for value in inputs if _is_unusual(value)]
        self._unusual_outputs = any(map(_is_unusual, outputs))
        self._can_bind = all(is_numeric_tensor(value.type) for value in inputs + outputs)

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The inputs that a call must give."""
        return self._signature.inputs

    @property
    def outputs(self) -> tuple[Value, ...]:
        """The outputs that a call returns, in order."""
        return self._signature.outputs

    def run(self, inputs: Mapping[str, Any], out: Mapping[str, NDArray[Any]] | None = None) -> dict[str, Any]:
        """The outputs by name, in order. Those named in `out` are written to the arrays given there.

        An array in `inputs` must have the declared dtype and shape. Python numbers and lists are converted,
        and a float may be rounded, but a number that the dtype lacks is refused, such as 300 for uint8. Text
        must be `str` or UTF-8 `bytes`. Sparse inputs and outputs cannot be run. Raises `ExecutionError`.
        """
        feed = self._signature.checked_inputs(inputs)
        if out:
            self._signature.check_buffers(out)
            self._check.finish()
        return self._checked(self._run, feed, out)

    def _checked(self, run: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
        """The first run goes on beside the check of the weights. Only its answer waits."""
        with FilesInUse(self._check.watches):
            try:
                when_due = in_turn.get()
                return when_due(lambda: run(*arguments)) if when_due else run(*arguments)
            finally:
                self._check.finish()

    def _run(self, feed: dict[str, Any], out: Mapping[str, NDArray[Any]] | None) -> dict[str, Any]:
        try:
            for name in self._unusual_inputs:
                if name in feed:
                    feed[name] = _to_engine(feed[name])
            if self._unusual_outputs or (out and self._can_bind):
                results = self._run_bound(feed, out or {})
            else:
                values = self._session.run(self._output_names, feed, run_options.get())
                results = dict(zip(self._output_names, values, strict=True))
        except FbmodelError:
            raise
        except Exception as error:  # The engine's errors share no base class.
            raise failure(error, feed) from error
        for name, buffer in (out or {}).items():
            if results[name] is not buffer:
                if results[name].shape != buffer.shape:
                    raise ExecutionError(
                        f"out[{name!r}] must have shape {results[name].shape}, not {buffer.shape}"
                    )
                buffer[...] = results[name]
                results[name] = buffer
        return results

    def start(self) -> Sequence:
        """Begin a series of calls that passes the method's state from each to the next."""
        return Sequence(self.run, self._signature)

    def _run_bound(self, feed: dict[str, Any], out: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
        """The engine's way to write into given memory, and to return types that numpy lacks."""
        binding = self._session.io_binding()
        arrays = {name: np.asarray(v, order="C") for name, v in feed.items() if isinstance(v, np.ndarray)}
        for name, value in feed.items():
            if name in arrays:
                binding.bind_cpu_input(name, arrays[name])
            else:
                binding.bind_ortvalue_input(name, value)
        direct: dict[str, NDArray[Any]] = {}
        for value in {value.name: value for value in self.outputs}.values():
            buffer, in_use = out.get(value.name), (*arrays.values(), *direct.values())
            if buffer is not None and _is_bindable(buffer, value, in_use):
                direct[value.name] = buffer
                binding.bind_output(value.name, "cpu", 0, buffer.dtype, buffer.shape, buffer.ctypes.data)
            else:
                binding.bind_output(value.name)
        self._session.run_with_iobinding(binding, run_options.get())
        return {
            name: direct[name] if name in direct else _from_engine(result)
            for name, result in zip(self._output_names, binding.get_outputs(), strict=True)
        }

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, values)) for values in (self.inputs, self.outputs))
        return f"<Executable ({inputs}) -> ({outputs})>"


def with_inferred_types(signature: Signature, session: "InferenceSession") -> Signature:
    """For the outputs that were declared without one."""
    if all(value.type for value in signature.outputs):
        return signature
    inferred = {output.name: type_from_engine(output) for output in session.get_outputs()}
    outputs = tuple(v if v.type else v._replace(type=inferred.get(v.name)) for v in signature.outputs)
    return signature._replace(outputs=outputs)


def _is_unusual(value: Value) -> bool:
    return is_numeric_tensor(value.type) and not is_plain_tensor(value.type)


def _is_bindable(buffer: NDArray[Any], value: Value, in_use: tuple[NDArray[Any], ...]) -> bool:
    """Any other buffer is filled by a copy afterwards."""
    usable = (
        is_plain_tensor(value.type) and buffer.size > 0 and buffer.flags.aligned and buffer.dtype.isnative
    )
    return usable and not any(np.may_share_memory(buffer, other) for other in in_use)


def _to_engine(tensor: Any) -> Any:
    info, data = info_of(tensor), stored_bytes(tensor)
    value = engine().OrtValue.ortvalue_from_shape_and_type(list(info.shape), info.dtype.onnx)
    if data.size:
        ctypes.memmove(value.data_ptr(), data.ctypes.data, data.size)
    return value


def _from_engine(value: Any) -> NDArray[Any]:
    dtype = DType(value.element_type())
    if dtype.is_native:
        array: NDArray[Any] = value.numpy()
        return array
    data = np.empty(dtype.nbytes(value.shape()), np.uint8)
    if data.size:
        ctypes.memmove(data.ctypes.data, value.data_ptr(), data.size)
    return to_array(from_bytes(dtype, value.shape(), data))
