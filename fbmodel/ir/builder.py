"""Build a graph by hand, one operator call at a time."""

import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fbmodel.errors import ValidationError
from fbmodel.ir.attributes import LIST_KINDS, Attribute, AttributeKind, Attributes
from fbmodel.ir.dtypes import DType
from fbmodel.ir.graph import (
    CALL_FUNCTION,
    CALL_METHOD,
    OWN_DOMAIN,
    Function,
    Graph,
    Initializer,
    Node,
    Value,
)
from fbmodel.ir.model import DEFAULT_OPSET, Model
from fbmodel.ir.module import Module, copy_tree
from fbmodel.ir.names import NameSource, rename
from fbmodel.ir.narrowing import narrowed
from fbmodel.ir.tensors import SparseTensor, as_tensor, constant_tensor, info_of, is_tensor
from fbmodel.ir.types import Dim, TensorType, ValueType


class GraphBuilder:
    """Collects nodes, and notes the line that made each. ONNX operators are methods: `g.Relu(x)`.

    Parameters become slots of `module`, which is a new one unless given.
    """

    module: Module

    def __init__(self, module: Module | None = None, *, name: str = "main") -> None:
        self.module = module or Module()
        self._name = name
        self._inputs: list[Value] = []
        self._outputs: list[Value] = []
        self._nodes: list[Node] = []
        self._initializers: list[Initializer] = []
        self._output_names: dict[str, str] = {}
        self._node_results: set[str] = set()
        self._names = NameSource()
        self._ids = itertools.count()

    def input(self, name: str, dtype: Any, shape: Sequence[Dim] | None = None) -> Value:
        """Declare an input by dtype and shape, or by a whole type. A string in `shape` is a symbolic size."""
        value = Value(self._claim(name), _value_type(dtype, shape), next(self._ids))
        self._inputs.append(value)
        return value

    def parameter(self, name: str, tensor: Any) -> Value:
        """Add a weight to the module, and read it."""
        self.module.add_parameter(name, tensor)
        return self.slot(name)

    def slot(self, path: str) -> Value:
        """Read a tensor that the module, or one below it, holds already."""
        tensor = self.module.slot(path).tensor
        if tensor is None:
            raise ValidationError(f"slot {path!r} holds no tensor")
        return self._bind(Initializer(self._names.fresh(path), slot=path), tensor)

    def constant(self, value: Any) -> Value:
        """A tensor that is part of the graph and has no name. Python floats become float32."""
        tensor = constant_tensor(value)
        return self._bind(Initializer(self._names.fresh("constant"), tensor), tensor)

    def op(
        self,
        op_type: str,
        /,
        *inputs: Any,
        outputs: int = 1,
        domain: str = "",
        name: str = "",
        **attributes: Any,
    ) -> Any:
        """Add a node. Returns its one `Value`, or a tuple for any other number of `outputs`.

        An input that is None is absent, and one that is not a `Value` becomes a constant. `domain` is the
        operator's, `name` labels the node, and other keywords are its attributes.
        """
        values = [x if x is None or isinstance(x, Value) else self.constant(x) for x in inputs]
        results = [Value(self._names.fresh(op_type.lower()), None, next(self._ids)) for _ in range(outputs)]
        self._node_results.update(result.name for result in results)
        node = Node(
            op_type,
            tuple(None if value is None else value.name for value in values),
            tuple(result.name for result in results),
            as_attributes(attributes),
            domain,
            name,
            source_location=_caller_location(),
        )
        self._nodes.append(node)
        return results[0] if outputs == 1 else tuple(results)

    def call(self, module: str, /, *inputs: Any, method: str = "forward", outputs: int = 1) -> Any:
        """Call a method of the module at a slot path. The path "" is this builder's own module."""
        return self.op(CALL_METHOD, *inputs, outputs=outputs, domain=OWN_DOMAIN, module=module, method=method)

    def call_function(self, function: str, /, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """Call one of the model's functions, or one that a substitution table replaces."""
        return self.op(
            CALL_FUNCTION, *inputs, outputs=outputs, domain=OWN_DOMAIN, function=function, **attributes
        )

    def subgraph(self, name: str = "body") -> "GraphBuilder":
        """A builder for a branch or loop body, which may use this graph's values."""
        nested = GraphBuilder(self.module, name=name)
        nested._names, nested._ids = self._names, self._ids
        return nested

    def output(
        self, value: Value, name: str | None = None, dtype: Any = None, shape: Sequence[Dim] | None = None
    ) -> Value:
        """Declare an output. Its type may be left out, to be inferred on export."""
        if value.name not in self._node_results or value.name in self._output_names:
            # Only a node's result can be renamed, and only once.
            value = self.op("Identity", value)._replace(type=value.type)
        self._output_names[value.name] = value.name if name in (None, value.name) else self._claim(str(name))
        declared = value if dtype is None else value._replace(type=_value_type(dtype, shape))
        self._outputs.append(declared)
        return declared._replace(name=self._output_names[value.name])

    def graph(self) -> Graph:
        """The graph as it stands. Pass it to `module.add_method`, or use `model` instead."""
        graph = Graph(
            self._inputs, self._outputs, self._nodes, initializers=self._initializers, name=self._name
        )
        return rename(graph, self._output_names)

    def model(
        self, *, functions: Iterable[Function] = (), opset_imports: Mapping[str, int] | None = None
    ) -> Model:
        """A model whose root is a copy of `module`, with this graph as its `forward`.

        `opset_imports` maps domains to versions. The standard operators are those of opset 21 unless it says
        otherwise.
        """
        root = copy_tree(self.module)
        root.add_method("forward", self.graph())
        return Model(
            module=root, functions=functions, opset_imports={"": DEFAULT_OPSET, **(opset_imports or {})}
        )

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[:1].isupper():
            raise AttributeError(f"GraphBuilder has no attribute {op_type!r}; operators begin with a capital")
        return functools.partial(self.op, op_type)

    def _bind(self, initializer: Initializer, tensor: Any) -> Value:
        self._initializers.append(initializer)
        info = info_of(tensor)
        return Value(initializer.name, TensorType(info.dtype, info.shape), next(self._ids))

    def _claim(self, name: str) -> str:
        if self._names.fresh(name) != name:
            raise ValidationError(f"the graph already has a value named {name!r}")
        return name


def make_node(op_type: str, inputs: Iterable[str], output: str, domain: str = "", **attributes: Any) -> Node:
    """For passes, which choose their own names."""
    return Node(op_type, tuple(inputs), (output,), as_attributes(attributes), domain)


def as_attributes(values: Mapping[str, Any]) -> Attributes:
    return Attributes({name: as_attribute(value) for name, value in values.items()})


def as_attribute(value: Any) -> Attribute:
    """Infer an attribute's kind from a Python value. An empty list is taken to hold ints."""
    if isinstance(value, Attribute):
        return value
    if isinstance(value, list | tuple) and not isinstance(value, SparseTensor):
        elements = [as_attribute(element) for element in value]
        kinds = {element.kind for element in elements} or {AttributeKind.INT}
        if kinds == {AttributeKind.INT, AttributeKind.FLOAT}:
            return as_attribute(narrowed(value, DType.FLOAT32).tolist())
        if len(kinds) > 1 or not kinds <= LIST_KINDS.keys():
            raise ValidationError(f"an attribute's list must be flat and of one kind, and {value!r} is not")
        return Attribute(LIST_KINDS[kinds.pop()], tuple(element.value for element in elements))
    if isinstance(value, int | np.integer | np.bool_):
        return Attribute(AttributeKind.INT, int(value))
    if isinstance(value, float | np.floating):
        return Attribute(AttributeKind.FLOAT, float(narrowed(value, DType.FLOAT32)))
    if isinstance(value, str | bytes):
        return Attribute(AttributeKind.STRING, value)
    if isinstance(value, Graph | GraphBuilder):
        return Attribute(AttributeKind.GRAPH, value if isinstance(value, Graph) else value.graph())
    if isinstance(value, SparseTensor):
        return Attribute(AttributeKind.SPARSE_TENSOR, value)
    if isinstance(value, ValueType):
        return Attribute(AttributeKind.TYPE, value)
    if is_tensor(value):
        return Attribute(AttributeKind.TENSOR, as_tensor(value))
    raise ValidationError(f"a {type(value).__name__} cannot be an attribute")


def relative_location(filename: str, line: int) -> str:
    """A `path:line` that reveals nothing outside the working folder, and is the same on any machine."""
    try:
        path = os.path.relpath(filename)
    except ValueError:  # It is on another drive.
        path = os.path.join(os.pardir, os.path.splitdrive(filename)[1].lstrip(os.sep))
    if "site-packages" + os.sep in path:
        path = path.rpartition("site-packages" + os.sep)[2]
    elif path.startswith(os.pardir):
        path = os.path.basename(path)
    return f"{path.replace(os.sep, '/')}:{line}"


def _caller_location() -> str:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals is globals():
        frame = frame.f_back
    return relative_location(frame.f_code.co_filename, frame.f_lineno)


def _value_type(dtype: Any, shape: Sequence[Dim] | None) -> ValueType:
    return (
        dtype if isinstance(dtype, ValueType) else TensorType(dtype, None if shape is None else tuple(shape))
    )
