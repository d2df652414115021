"""A sequence whose state has room to grow, and is updated where it lies."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ExecutionError
from fbmodel.interop.engine import engine
from fbmodel.runtime.executable import Executable
from fbmodel.runtime.sequence import initial_state
from fbmodel.runtime.stopping import run_options

_LEAST_ROOM, _ALIGNMENT = 256, 64


class PreallocatedSequence:
    """Each state's output is its input's own memory. Only a graph that was made for that is right here.

    A state's one open size, other than those of the inputs, is its room. Told the `longest` that it
    will be, the sequence takes just that room, at once.
    """

    def __init__(self, executable: Executable, longest: int | None = None) -> None:
        self._executable, self._signature = executable, executable._signature
        self._binding = executable._session.io_binding()
        kept = dict(self._signature.state).values()
        self._results = [value.name for value in self._signature.outputs if value.name not in kept]
        self._state: dict[str, NDArray[Any]] = {}
        self._shapes = {value.name: getattr(value.type, "shape", ()) for value in self._signature.inputs}
        self._room, self._longest = 0, longest

    def run(self, inputs: Mapping[str, NDArray[Any]], length: int) -> dict[str, NDArray[Any]]:
        """`length` is how much of the room is in use after this call."""
        return self._executable._checked(self._run, inputs, length)

    def _run(self, inputs: Mapping[str, NDArray[Any]], length: int) -> dict[str, NDArray[Any]]:
        binding = self._binding
        try:
            for name in self._results:
                binding.bind_output(name)
            if length > self._room:
                self._grow(inputs, max(length, self._longest or max(2 * length, _LEAST_ROOM)))
            for name, array in inputs.items():
                binding.bind_cpu_input(name, array)
            self._executable._session.run_with_iobinding(binding, run_options.get())
        except Exception as error:  # The engine's errors share no base class.
            raise ExecutionError(f"the model failed on these inputs: {error}") from error
        return {
            name: value.numpy() for name, value in zip(self._results, binding.get_outputs(), strict=False)
        }

    def select(self, rows: NDArray[np.intp], length: int) -> None:
        """Row n goes on from where row `rows[n]` is. A state of one axis is not by row."""
        by_row = {name: array for name, array in self._state.items() if array.ndim > 1}
        if any(len(array) != len(rows) for array in by_row.values()):
            shapes = {name: (len(rows), *array.shape[1:]) for name, array in by_row.items()}
            state = _in_one_buffer(
                {name: np.empty(shapes.get(name, old.shape), old.dtype) for name, old in self._state.items()}
            )
            for name in state.keys() - by_row.keys():
                state[name][...] = self._state[name]
            self._bind(state)
            moved = np.arange(len(rows))
        else:
            moved = np.flatnonzero(rows != np.arange(len(rows)))
        for name, old in by_row.items():
            used = [slice(None if isinstance(dim, int) else length) for dim in self._shapes[name][1:]]
            self._state[name][moved, *used] = old[rows[moved], *used]

    def _grow(self, inputs: Mapping[str, NDArray[Any]], room: int) -> None:
        state = _in_one_buffer(initial_state(self._signature, inputs, room))
        for name, old in self._state.items():
            state[name][tuple(map(slice, old.shape))] = old
        self._bind(state)
        self._room = room

    def _bind(self, state: dict[str, NDArray[Any]]) -> None:
        for taken, given in self._signature.state:
            value = engine().OrtValue.ortvalue_from_numpy(state[taken])
            self._binding.bind_ortvalue_input(taken, value)
            self._binding.bind_ortvalue_output(given, value)
        self._state = state


def _in_one_buffer(zeros: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """numpy asks for huge pages only for a large buffer, and every step reads all of the state."""
    ends = np.cumsum([-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in zeros.values()], dtype=int)
    buffer = np.zeros(ends.max(initial=0), np.uint8)
    starts = zip(zeros.items(), [0, *ends], strict=False)
    return {name: np.ndarray(array.shape, array.dtype, buffer, start) for (name, array), start in starts}
