"""Run one module's method by itself, which shows its weights as the checkpoint had them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.api import compile
from fbmodel.ir.model import Model
from fbmodel.ir.module import Module, copy_tree
from fbmodel.ir.tensors import info_of
from fbmodel.passes.merging import floats, has_row_for_each_input, is_table
from fbmodel.transformers.adapters.methods import ends_of, shape_of, table_factor
from fbmodel.transformers.checking import are_close

_ROWS_AT_ONCE = 512


class ModuleRunner:
    """It runs the module as it is now, in `model`."""

    def __init__(self, model: Model, module: Module) -> None:
        name, self._method = next(iter(module.methods.items()))
        self._module = copy_tree(module)
        alone = Model(module=self._module, functions=model.functions, opset_imports=model.opset_imports)
        self._executable = compile(alone, method=name, threads=1)

    def __call__(self, rows: NDArray[Any]) -> NDArray[np.float32]:
        """A row for each row, or for each id."""
        given, result = ends_of(self._method)
        axes = shape_of(given)[: None if is_table(self._module) else -1]
        sizes = {
            value.name: np.ones([1] * len(shape_of(value)), np.int64) for value in self._method.arguments
        }
        shape = [size if isinstance(size, int) else 1 for size in axes]
        is_open = len(sizes) == 1 and shape == [1] * len(axes) and axes and not isinstance(axes[0], int)
        results = []
        for part in np.array_split(rows, -(-len(rows) // (_ROWS_AT_ONCE if is_open else 1))):
            if is_open:
                x = part.reshape(len(part), *shape[1:], *part.shape[1:])
            else:
                x = np.broadcast_to(part[0], (*shape, *part.shape[1:])).copy()
            y = self._executable.run(sizes | {given.name: x})[result.name]
            results.append(y.reshape(len(part), -1, y.shape[-1])[:, 0])
        return np.concatenate(results)

    def matrix(self, inputs: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The weight, with a row for each input, and the bias. Rounding spoils no ones and zeros."""
        module = self._module
        if is_table(module):
            table = self(np.arange(inputs)) / np.float32(table_factor(module))
            return table, np.zeros(table.shape[1], np.float32)
        bias, first = self(np.eye(2, inputs, -1, np.float32))
        stored = module.slot("weight").tensor
        if stored is not None and len(stored.shape) == 2 and "int" not in str(info_of(stored).dtype):
            # Reading is quicker than multiplying, but a GGUF file has some rows in another order.
            weight = stored_matrix(module)
            if weight.shape == (inputs, len(bias)) and are_close(weight[0] + bias, first):
                return weight, bias
        parts = (
            self(np.eye(min(_ROWS_AT_ONCE, inputs - start), inputs, start, np.float32)) - bias
            for start in range(0, inputs, _ROWS_AT_ONCE)
        )
        return np.concatenate(list(parts)), bias


def stored_matrix(module: Module) -> NDArray[np.float32]:
    """The weight as it is stored, with a row for each input."""
    weight = floats(module.contents["weight"].value)
    return weight if has_row_for_each_input(module) else weight.T
