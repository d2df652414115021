"""Calls of one method, each of which goes on from the state that the one before left."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ExecutionError
from fbmodel.ir.graph import Value
from fbmodel.ir.tensor_type import TensorType
from fbmodel.runtime.signature import Signature


class Sequence:
    """A series of calls with a state of its own. Use it from one thread at a time."""

    def __init__(self, run: Callable[[Mapping[str, Any]], dict[str, Any]], signature: Signature) -> None:
        self._run, self._signature = run, signature
        # The engine's own arrays, which it reads again where they lie.
        self._state: dict[str, Any] | None = None

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs that are not state. A state among `inputs` replaces the kept one.

        A state that the first call leaves out starts as its default, or else as zeros. There a named size is
        that of the other inputs, and any other open size is 0. A call that fails leaves the state as it was.
        With `outputs=` at compilation, only the state among those outputs is kept.
        """
        if not isinstance(inputs, Mapping):
            return self._run(inputs)  # This raises.
        state = initial_state(self._signature, inputs) if self._state is None else self._state
        outputs = self._run({**state, **inputs})
        self._state = {taken: outputs[given] for taken, given in self._signature.state}
        kept = {given for _, given in self._signature.state}
        return {name: value for name, value in outputs.items() if name not in kept}


def initial_state(
    signature: Signature, inputs: Mapping[str, Any], open_size: int = 0
) -> dict[str, NDArray[Any]]:
    """Zeros for each state that has no default. A named size is that of an input, or else `open_size`."""
    sizes = {
        dim: size
        for value in signature.inputs + signature.optional
        if value.name in inputs and isinstance(value.type, TensorType)
        for dim, size in zip(value.type.shape or (), np.shape(inputs[value.name]), strict=False)
        if isinstance(dim, str)
    }
    lacking = dict(signature.state).keys() - inputs.keys()
    return {
        value.name: _zeros(value, sizes, open_size) for value in signature.inputs if value.name in lacking
    }


def _zeros(value: Value, sizes: Mapping[Any, int], open_size: int) -> NDArray[Any]:
    of = value.type
    if not isinstance(of, TensorType) or of.dtype is None or of.shape is None:
        raise ExecutionError(
            f"the state {value.name!r} has no known shape to start from; give it in the first call"
        )
    shape = [dim if isinstance(dim, int) and dim >= 0 else sizes.get(dim, open_size) for dim in of.shape]
    return np.zeros(shape, of.dtype.numpy)
