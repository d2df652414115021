"""Edit the method of a projection or an embedding. Only its input and result count, and not how it works."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fbmodel.ir.dtypes import DType
from fbmodel.ir.editor import GraphEditor, remove_dead_nodes, tensor_of
from fbmodel.ir.graph import Graph, Initializer, Value
from fbmodel.ir.module import Method, Module
from fbmodel.ir.names import rename
from fbmodel.ir.tensors import info_of, to_array
from fbmodel.ir.types import TensorType
from fbmodel.passes.merging import (
    DOWN,
    GAIN,
    SCALE,
    SHIFT,
    TOKEN_ORDER,
    TOKEN_ROWS,
    UP,
    has_row_for_each_input,
    is_table,
)


def is_projection(module: Module) -> bool:
    return module.class_name in ("Linear", "Conv1D", "FalconLinear")


def ends_of(method: Method) -> tuple[Value, Value]:
    """Its input and its result. Tracing may have added others, for sizes that its caller knows or needs."""
    graph = method.graph
    given = next((value for value in graph.inputs if shape_of(value)), graph.inputs[0])
    return given, next((v for v in graph.outputs if v.name == method.output_structure), graph.outputs[0])


def shape_of(value: Value) -> tuple[Any, ...]:
    return getattr(value.type, "shape", None) or ()


def with_width(value: Value, width: int) -> Value:
    assert isinstance(value.type, TensorType)
    return value._replace(type=TensorType(value.type.dtype, (*shape_of(value)[:-1], width)))


def table_factor(module: Module) -> float:
    """Gemma's embedding and its like multiply each row by a number, which holds for the adapter's too."""
    for method in module.methods.values() if module.class_name != "Embedding" else ():
        graph = method.graph
        tensors = {bound.name: tensor_of(bound, module) for bound in graph.initializers}
        makers = {node.outputs[0]: node for node in graph.nodes}
        if (last := makers[ends_of(method)[1].name]).op_type == "Mul":
            factor = last.inputs[1]
            while factor in makers and makers[factor].op_type in ("Cast", "Identity"):
                factor = makers[factor].inputs[0]
            if (tensor := tensors.get(factor or "")) is not None and not tensor.shape:
                return float(to_array(tensor))
    return 1.0


class MethodEditor(GraphEditor):
    """Nodes that follow those of a method. `x` is its input, and `y` the result so far."""

    def __init__(self, module: Module, method: Method, factor: float) -> None:
        super().__init__(method.graph)
        self._module, self._method, self._factor = module, method, factor
        given, self._result = ends_of(method)
        self.x, self.y = given.name, self.fresh("base")
        self.graph = rename(method.graph, {self._result.name: self.y})

    def use_own_weight(self) -> None:
        """Whatever form the old weight had, the new one is a matrix of floats."""
        if is_table(self._module):
            self.y = self._scaled(self._rows("weight", self.x))
        else:
            self.y = self._biased(self._product(self.x, "weight", has_row_for_each_input(self._module)))
        width = self._module["weight"].shape[int(has_row_for_each_input(self._module))]
        self._result = with_width(self._result, width)

    def use_trained_rows(self) -> None:
        order = self._slot(TOKEN_ORDER)
        if is_table(self._module):
            count = self.constant(np.array(len(self._module[TOKEN_ORDER]), np.int32))
            zero = self.constant(np.array(0, np.int32))
            row = self.add("Sub", self.add("Gather", order, self.x), count)
            trained = self._scaled(self._rows(TOKEN_ROWS, self.add("Max", row, zero)))
            is_old = self.add("Unsqueeze", self.add("Less", row, zero), self.constant(np.array([-1])))
            self.y = self.add("Where", is_old, self.y, trained)
        else:
            trained = self._product(self.x, TOKEN_ROWS, False)
            if "bias" in self._module:
                ids = np.argsort(self._module[TOKEN_ORDER])[-len(self._module[TOKEN_ROWS]) :]
                trained = self.add("Add", trained, self._rows("bias", self.constant(ids)))
            self.y = self.add("Gather", self.add("Concat", self.y, trained, axis=-1), order, axis=-1)

    def add_products(self) -> None:
        if is_table(self._module):
            columns = self._widened(self.add("Gather", self._slot(DOWN), self.x, axis=1), DOWN)
            axes = range(1, len(shape_of(self._result)))
            low = self._scaled(self.add("Transpose", columns, perm=[*axes, 0]))
        else:
            low = self._product(self.x, DOWN, False)
        if SCALE in self._module:
            low = self.add("Mul", low, self._slot(SCALE))
        self.y = self.add("Add", self.y, self._product(low, UP, True))
        for slot, op_type in ((GAIN, "Mul"), (SHIFT, "Add")):
            if slot in self._module:
                self.y = self.add(op_type, self.y, self._slot(slot))

    def finished(self) -> Graph:
        last = self.newest_as((self._result.name,))
        graph = self.graph.replace(
            outputs=[self._result if v.name == self._result.name else v for v in self._method.graph.outputs],
            nodes=[*self.graph.nodes, *self.nodes, last],
            initializers=[*self.graph.initializers, *self.initializers],
        )
        return remove_dead_nodes(graph)

    def _product(self, x: str, slot: str, has_row_for_input: bool) -> str:
        matrix = self._widened(self._slot(slot), slot)
        return self.add(
            "MatMul", x, matrix if has_row_for_input else self.add("Transpose", matrix, perm=[1, 0])
        )

    def _rows(self, slot: str, ids: str) -> str:
        return self._widened(self.add("Gather", self._slot(slot), ids), slot)

    def _biased(self, y: str) -> str:
        return self.add("Add", y, self._widened(self._slot("bias"), "bias")) if "bias" in self._module else y

    def _scaled(self, y: str) -> str:
        if self._factor == 1:
            return y
        return self.add("Mul", y, self.constant(np.array(self._factor, np.float32)))

    def _widened(self, name: str, slot: str) -> str:
        is_wide = info_of(self._module[slot]).dtype is DType.FLOAT32
        return name if is_wide else self.add("Cast", name, to=DType.FLOAT32.value)

    def _slot(self, slot: str) -> str:
        self.initializers.append(Initializer(name := self.fresh(slot), slot=slot))
        return name


class Editor:
    """Layers that share a graph, and whose adapters are alike, share the edited one."""

    def __init__(self) -> None:
        self._edited: dict[object, Graph] = {}

    def edit(self, module: Module, step: Callable[[MethodEditor], None], factor: float) -> None:
        slots = tuple((s.name, info_of(s.tensor)) for s in module.slots() if s.tensor is not None)
        for name, method in module.methods.items():
            # Which rows were trained is written into a graph.
            key = method.graph, step, slots, factor, TOKEN_ORDER in module and module
            if key not in self._edited:
                step(draft := MethodEditor(module, method, factor))
                self._edited[key] = draft.finished()
            module[name] = method._replace(graph=self._edited[key])
