"""Make a method's graph fail, in any engine, on sizes that break one of its rules.

ONNX has no assertion. So each rule reshapes one number to the length 1 if it holds and 0 if not, in a node
whose name states the rule. The inputs then pass through a Reshape that waits for those and copies nothing,
which keeps the rules in any part of the graph that is cut out.
"""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import sympy

from fbmodel.errors import ValidationError
from fbmodel.ir.builder import make_node
from fbmodel.ir.dtypes import DType
from fbmodel.ir.editor import GraphEditor
from fbmodel.ir.graph import Graph, Node, Value
from fbmodel.ir.names import rename, rename_node, used_names
from fbmodel.runtime.signature import guard_name

ALL_EQUAL = sympy.Function("AllEqual")

# By the names of sympy's classes and PyTorch's.
_LOGIC = {"And": "And", "Or": "Or", "Xor": "Xor"}
_RELATIONS = {"==": "Equal", "<": "Less", "<=": "LessOrEqual", ">": "Greater", ">=": "GreaterOrEqual"}
_ARITHMETIC = {name: name for name in ("Add", "Mul", "Min", "Max", "Pow")} | {"PowByNatural": "Pow"}
_OF_FLOATS = {
    "IntTrueDiv": "Div",
    "FloatTrueDiv": "Div",
    "FloatPow": "Pow",
    "OpaqueUnaryFn_sqrt": "Sqrt",
    "FloorToInt": "Floor",
    "CeilToInt": "Ceil",
    "RoundToInt": "Round",
    "TruncToInt": "Identity",
    "ToFloat": "Identity",
    "Abs": "Abs",
}


class Source(NamedTuple):
    """An axis of a value, or with no `axis` a value that is itself a number."""

    value: ir.Value
    axis: int | None


class Rule(NamedTuple):
    text: str
    condition: sympy.Basic
    sources: Mapping[sympy.Symbol, Source]
    location: str = ""

    def reading(self, copies: Mapping[ir.Value, ir.Value]) -> "Rule":
        moved = {key: Source(copies.get(value, value), axis) for key, (value, axis) in self.sources.items()}
        return self._replace(sources=moved)


def with_guards(graph: Graph, rules: Sequence[Rule], names: Mapping[ir.Value, str], results: int) -> Graph:
    """`names` has the graph's name for each source. Outputs after the first `results` are only sources."""
    given = {value.name for value in graph.inputs}
    early = [rule for rule in rules if all(names[s.value] in given for s in rule.sources.values())]
    late = [rule for rule in rules if rule not in early]
    writer, outputs = _Writer(graph, names), graph.outputs[:results]
    passed = writer.check(early, writer.number(0))

    used = set().union(*map(used_names, graph.nodes))
    opened = [value for value in graph.inputs if early and value.name in used and _open_sizes([value])]
    checked = {value.name: writer.after(passed, "Reshape", value) for value in opened}
    # An output with none of the inputs' sizes may not depend on them at all, so it waits by itself.
    loose = [value for value in outputs if late or not _open_sizes([value]) & _open_sizes(opened)]
    unchecked = {value.name: writer.fresh("unchecked") for value in loose}
    body = rename(graph, unchecked)
    writer.nodes += (rename_node(node, checked) for node in body.nodes)
    passed = writer.check(late, passed)
    for value in loose:
        # The engine would merge a Reshape to a fixed shape with one before it. Some types lack Expand.
        op_type = "Expand" if value.type.dtype.is_native else "Reshape"  # type: ignore[union-attr]
        writer.after(passed, op_type, value._replace(name=unchecked[value.name]), value.name)

    typed = [Value(checked[value.name], value.type) for value in opened]
    typed += [Value(unchecked[value.name], value.type) for value in loose]
    typed += [Value(value.name, value.type) for value in graph.outputs[results:]]
    return graph.replace(
        nodes=writer.nodes,
        outputs=outputs,
        initializers=[*body.initializers, *writer.initializers],
        value_info=[*body.value_info, *typed],
    )


def _open_sizes(values: Iterable[Value]) -> set[str]:
    dims = (dim for value in values for dim in getattr(value.type, "shape", None) or ())
    return {name for dim in dims if isinstance(dim, str) for name in re.findall(r"[^\W\d]\w*", dim) or [dim]}


class _Writer(GraphEditor):
    """Every number is a vector of length 1."""

    def __init__(self, graph: Graph, sources: Mapping[ir.Value, str]) -> None:
        super().__init__(graph, merges=True)
        self._sources = sources
        self._location = next((node.source_location for node in graph.nodes if node.source_location), "")

    def check(self, rules: Sequence[Rule], passed: str) -> str:
        """A zero that exists only if the rules hold."""
        for rule in rules:
            self._rule, self._location = rule, rule.location or self._location
            length = self.add("Cast", self._truth(rule.condition), to=DType.INT64.onnx)
            count = len(self.nodes)
            passed = self.add("Reshape", passed, length, allowzero=1)
            self.nodes[count] = self.nodes[count]._replace(name=self.fresh(guard_name(rule.text)))
        return passed

    def after(self, passed: str, op_type: str, value: Value, name: str | None = None) -> str:
        """The value as it is: to Reshape a 0 keeps a size, and to Expand a 1 does."""
        shape = self.add("Tile", passed, self.number(len(value.type.shape or ())))  # type: ignore[union-attr]
        if op_type == "Expand":
            shape = self.add("Add", shape, self.number(1))
        name = name or self.fresh(f"checked_{value.name}")
        self.append(make_node(op_type, (value.name, shape), name))
        return name

    def number(self, number: float) -> str:
        array = np.array([number], np.int64 if isinstance(number, int) else np.float64)
        return self.constant(array, repr(number))

    def append(self, node: Node) -> None:
        self.nodes.append(node._replace(source_location=self._location))

    def _truth(self, fact: Any) -> str:
        if fact.func == ALL_EQUAL:
            sizes = list(map(self._integer, fact.args))
            ends = sizes if len(sizes) == 2 else (self.add("Min", *sizes), self.add("Max", *sizes))
            return self.add("Equal", *ends)
        if isinstance(fact, sympy.Ne):
            return self.add("Not", self._truth(sympy.Eq(*fact.args, evaluate=False)))
        if isinstance(fact, sympy.Not):
            return self.add("Not", self._truth(fact.args[0]))
        if fact.is_Relational:
            number = self._integer if fact.lhs.is_integer and fact.rhs.is_integer else self._float
            return self.add(_RELATIONS[fact.rel_op], *map(number, fact.args))
        return self._folded(_LOGIC, fact, self._truth)

    def _integer(self, number: Any) -> str:
        kind = type(number).__name__
        if number.is_Integer:
            return self.number(int(number))
        if number.is_Symbol:
            return self._read(number, DType.INT64)
        if kind in ("FloorDiv", "CleanDiv", "Mod", "PythonMod"):
            top, bottom = map(self._integer, number.args)
            if not number.args[1].is_Integer:  # A division by 0 might end the process.
                bottom = self.add("Where", self.add("Equal", bottom, self.number(0)), self.number(1), bottom)
            rest = self.add("Mod", top, bottom)
            return rest if "Mod" in kind else self.add("Div", self.add("Sub", top, rest), bottom)
        if kind in _ARITHMETIC and all(part.is_integer for part in number.args):
            return self._folded(_ARITHMETIC, number, self._integer)
        return self.add("Cast", self._computed_float(number), to=DType.INT64.onnx)

    def _float(self, number: Any) -> str:
        if number.is_number:
            return self.number(float(number))
        if number.is_integer:
            return self.add("Cast", self._integer(number), to=DType.FLOAT64.onnx)
        return self._read(number, DType.FLOAT64) if number.is_Symbol else self._computed_float(number)

    def _computed_float(self, number: Any) -> str:
        if op_type := _OF_FLOATS.get(type(number).__name__):
            return self.add(op_type, *map(self._float, number.args))
        return self._folded(_ARITHMETIC, number, self._float)

    def _folded(self, operators: Mapping[str, str], expression: Any, write: Callable[[Any], str]) -> str:
        if (op_type := operators.get(type(expression).__name__)) is None:
            raise ValidationError(
                f"the trace holds only if {self._rule.text}, and a graph cannot check that; "
                "leave the axis out of dynamic_shapes, or decide by plainer arithmetic"
            )
        return functools.reduce(functools.partial(self.add, op_type), map(write, expression.args))

    def _read(self, symbol: sympy.Symbol, dtype: DType) -> str:
        value, axis = self._rule.sources[symbol]
        if axis is not None:
            return self.add("Shape", self._sources[value], start=axis, end=axis + 1)
        return self.add("Reshape", self.add("Cast", self._sources[value], to=dtype.onnx), self.number(1))
