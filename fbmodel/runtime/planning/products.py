"""Rewrite the readers of blocked matrices, so that they take the blocks as they are.

A product becomes a convolution with a kernel of one pixel, whose weight needs no packing. Its rows become
the pixels of an image one pixel high. The engine refuses an image without pixels, and takes a batch
without images, so that is what no rows become.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fbmodel.ir.blocking import padded_shape, positions
from fbmodel.ir.builder import make_node
from fbmodel.ir.dtypes import DType
from fbmodel.ir.graph import Graph, Initializer, Node
from fbmodel.ir.names import NameSource, all_defined_names, used_names
from fbmodel.ir.plan import PlanWeight, Use
from fbmodel.ir.tensors import AnyTensor, identity_of, info_of
from fbmodel.passes.folding import constant_value, constants_of
from fbmodel.passes.matrices import Matrix, attribute, is_lookup, is_plain, is_product, matrices_of
from fbmodel.passes.prune import remove_dead_nodes
from fbmodel.runtime.planning.lent import Blocks
from fbmodel.runtime.planning.veils import UNKNOWN_SHAPE
from fbmodel.runtime.platform import BLOCKED_DOMAIN
from fbmodel.storage.extents import Blocking

# The first with the integer operators that the shapes are computed with.
OLDEST_OPSET = 9

_ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Sqrt", "Erf", "Exp", "Identity", "Clip", "Elu", "Gelu"),
    *("HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "Relu", "Sigmoid", "Softplus", "Swish", "Tanh"),
)
_CHANNEL_MULTIPLE = 4
_SCALAR_SHAPES = (), (1,)


class _Blocked(NamedTuple):
    """A value in blocks. It has the leading axes of the value `rows`, and then `width` elements."""

    name: str
    rows: str
    width: int


def with_blocked_products(graph: Graph, blockings: Mapping[object, Blocking], opset: int) -> Graph:
    """No name may be shadowed. The result has veils, for `unveiled` to remove."""
    shared = _Shared(graph, blockings, opset)
    rewritten = _Scope(shared, graph).rewritten()
    initializers = [*graph.initializers, *shared.added.values()]
    return remove_dead_nodes(
        rewritten.replace(inputs=[*graph.inputs, UNKNOWN_SHAPE], initializers=initializers)
    )


class _Shared:
    """What a graph and those nested in it have in common."""

    def __init__(self, graph: Graph, blockings: Mapping[object, Blocking], opset: int) -> None:
        self.opset, self.constants = opset, constants_of(graph)
        self.names = NameSource(all_defined_names(graph))
        self.matrices = {
            name: (matrix, blocking)
            for name, matrix in matrices_of(graph).items()
            if (blocking := blockings.get(identity_of(matrix.tensor)))
        }
        self.widths = {
            value.name: shape[-1]
            for value in (*graph.inputs, *graph.value_info)
            if (shape := getattr(value.type, "shape", None))
        }
        self.added: dict[object, Initializer] = {}

    def initializer(self, key: object, make: Callable[[], AnyTensor]) -> str:
        if key not in self.added:
            self.added[key] = Initializer(self.names.fresh("w"), make())
        return self.added[key].name

    def numbers(self, values: Any, dtype: type = np.int64) -> str:
        return self.initializer((repr(values), dtype), lambda: np.array(values, dtype))

    def blocks(self, matrix: Matrix, blocking: Blocking, use: Use) -> str:
        shape = padded_shape(matrix.tensor.shape, blocking)
        shape = (*shape, 1, 1) if use is Use.STREAMED else (math.prod(shape),)
        weight = PlanWeight(matrix.tensor, blocking, use)
        return self.initializer((identity_of(matrix.tensor), use), lambda: Blocks(weight, shape))


class _Scope:
    """Every value is still made in its plain form. Those that nothing then reads are removed at the end."""

    def __init__(self, shared: _Shared, graph: Graph) -> None:
        self._shared, self._graph = shared, graph
        self._nodes: list[Node] = []
        self._made: dict[object, str] = {}
        self._depths: dict[str, int] = {}
        self._blocked: dict[str | None, _Blocked] = {}
        self._readers: dict[str | None, list[Node | None]] = defaultdict(list)
        for node in graph.nodes:
            for name in used_names(node):
                self._readers[name].append(node)
        for value in graph.outputs:
            self._readers[value.name].append(None)
        self._scalars = {name for name, tensor in shared.constants.items() if tensor.shape in _SCALAR_SHAPES}
        self._scalars |= {str(node.outputs[0]) for node in graph.nodes if _is_scalar(node)}
        self._before_product = self._values_before_products()
        self._fused: set[str | None] = set()

    def rewritten(self) -> Graph:
        matrices = self._shared.matrices
        for node in self._graph.nodes:
            if is_product(node) and node.inputs[1] in matrices:
                self._product(node, *matrices[node.inputs[1]])
            elif is_lookup(node) and node.inputs[0] in matrices:
                self._lookup(node, *matrices[node.inputs[0]])
            elif self._fused.isdisjoint(node.outputs) and not self._stays_in_blocks(node):
                self._nodes.append(
                    node.map_subgraphs(lambda nested: _Scope(self._shared, nested).rewritten())
                )
        return self._graph.replace(nodes=self._nodes)

    def _values_before_products(self) -> set[str | None]:
        """Those from which only elementwise operators lead to a product."""
        found: set[str | None] = set()
        for node in reversed(self._graph.nodes):
            if is_product(node) and node.inputs[1] in self._shared.matrices:
                found.add(node.inputs[0])
            elif is_plain(node, *_ELEMENTWISE) and node.outputs[0] in found:
                found.update(node.inputs)
        return found

    def _product(self, node: Node, matrix: Matrix, blocking: Blocking) -> None:
        shared, x, result = self._shared, str(node.inputs[0]), str(node.outputs[0])
        width, depth = (
            matrix.tensor.shape[axis] for axis in (blocking.output_axis, 1 - blocking.output_axis)
        )
        if attribute(node, "transA", 0):
            x = self._make("Transpose", x)
        alpha, beta = attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)
        term = node.inputs[2] if len(node.inputs) > 2 and beta else None
        # Otherwise the padding would have to be kept from everything downstream.
        is_whole, bias = not width % blocking.output_block, None
        if is_whole and alpha == 1 and term is None:
            bias, result = self._added_bias(result, width)
        elif is_whole and alpha == beta == 1 and self._is_bias(term, width):
            bias, term = term, None
        source = self._blocked.get(x)
        if source is None or source.width != depth:
            source = _Blocked(self._in_blocks(x, depth), x, depth)
        product = source._replace(name=shared.names.fresh("b"), width=width)
        inputs = source.name, shared.blocks(matrix, blocking, Use.STREAMED), *filter(None, [bias])
        self._nodes.append(Node("Conv", inputs, (product.name,), domain=BLOCKED_DOMAIN, name=node.name))
        if alpha == 1 and term is None:
            self._make_plain(product, result)
            if is_whole:
                self._blocked[result] = product
            return
        self._make_plain(product, plain := shared.names.fresh("v"))
        terms = [self._scaled(name, factor) for name, factor in ((plain, alpha), (term, beta)) if name]
        self._nodes.append(Node("Add" if term else "Identity", tuple(terms), (result,)))

    def _scaled(self, name: str, factor: float) -> str:
        return name if factor == 1 else self._make("Mul", name, self._shared.numbers(factor, np.float32))

    def _is_bias(self, name: str | None, width: int) -> bool:
        tensor = self._shared.constants.get(name or "")
        return tensor is not None and info_of(tensor)[:2] == (DType.FLOAT32, (width,))

    def _added_bias(self, result: str, width: int) -> tuple[str | None, str]:
        """If all that happens to a product is that a bias is added: that bias, and the sum's name."""
        match self._readers[result]:
            case [Node() as reader] if is_plain(reader, "Add"):
                bias = next((name for name in reader.inputs if name != result), None)
                if self._is_bias(bias, width):
                    self._fused.add(reader.outputs[0])
                    return bias, str(reader.outputs[0])
        return None, result

    def _stays_in_blocks(self, node: Node) -> bool:
        """Between two products an activation can work on the blocks, which saves two reorders."""
        if not is_plain(node, *_ELEMENTWISE) or node.outputs[0] not in self._before_product:
            return False
        operands = [self._blocked.get(name) for name in node.inputs if name and name not in self._scalars]
        forms = {operand and operand[1:] for operand in operands}
        if len(forms) != 1 or operands[0] is None:
            return False
        result = self._blocked[node.outputs[0]] = operands[0]._replace(name=self._shared.names.fresh("b"))
        inputs = tuple(self._blocked[name].name if name in self._blocked else name for name in node.inputs)
        self._nodes.append(node._replace(inputs=inputs, outputs=(result.name,)))
        self._make_plain(result, str(node.outputs[0]))
        return True

    def _in_blocks(self, x: str, depth: int) -> str:
        numbers, self._depths[x] = self._shared.numbers, depth
        pixels = self._make("Reshape", self._veiled(x), numbers([-1, 1, 1, depth]))
        # From [rows, 1, 1, depth] to [-1, 1, rows, depth], where 0 rows stand for the 1 that is there.
        to_image = numbers([[0, 0, 1, 0], [-1, 1, 0, 0], [0, 0, 0, 0], [0, 0, 0, 1]])
        image = self._make("Reshape", pixels, self._make("MatMul", self._make("Shape", pixels), to_image))
        if missing := -depth % _CHANNEL_MULTIPLE:
            pads = [0] * 7 + [missing]
            is_input = self._shared.opset >= 11
            image = (
                self._make("Pad", image, numbers(pads)) if is_input else self._make("Pad", image, pads=pads)
            )
        return self._make("ReorderInput", image, domain=BLOCKED_DOMAIN, channels_last=1)

    def _make_plain(self, value: _Blocked, result: str) -> None:
        opset, numbers = self._shared.opset, self._shared.numbers
        # Every node costs time at each start, so the usual case takes the shape as it is. Where the width
        # is not known, this Reshape is what refuses a wrong one.
        is_as_wide = value.width == self._depths[value.rows] == self._shared.widths.get(value.rows)
        rows = self._veiled(value.rows)
        shape = self._make("Shape", rows) if is_as_wide else self._leading_shape(rows)
        if opset < 14:
            # Until then a 0 meant "as in the input", and an empty axis has to be left for Reshape to find.
            shape = self._make("Where", self._make("Cast", shape, to=DType.BOOL.onnx), shape, numbers([-1]))
        if not is_as_wide:
            shape = self._make("Concat", shape, numbers([value.width]), axis=0)
        image = self._make(
            "ReorderOutput", value.name, domain=BLOCKED_DOMAIN, channels=value.width, channels_last=1
        )
        literally: dict[str, Any] = {"allowzero": 1} if opset >= 14 else {}
        plain = self._make("Reshape", image, shape, **literally)
        self._nodes.append(make_node("Expand", (plain, UNKNOWN_SHAPE.name), result))

    def _veiled(self, name: str) -> str:
        return self._make("Expand", name, UNKNOWN_SHAPE.name)

    def _leading_shape(self, name: str) -> str:
        opset, numbers = self._shared.opset, self._shared.numbers
        if opset >= 15:
            return self._make("Shape", name, end=-1)
        if opset >= 10:
            return self._make("Slice", self._make("Shape", name), numbers([0]), numbers([-1]))
        return self._make("Slice", self._make("Shape", name), starts=[0], ends=[-1])

    def _lookup(self, node: Node, matrix: Matrix, blocking: Blocking) -> None:
        """For an embedding that is tied to a product. Each element of a row is fetched on its own."""
        shared, shape = self._shared, matrix.tensor.shape
        dtype = np.int32 if math.prod(padded_shape(shape, blocking)) < 1 << 31 else np.int64
        rows, columns = positions(shape, blocking)[:: -1 if matrix.transposed else 1]
        key = shape, blocking, matrix.transposed
        starts = shared.initializer((key, "rows"), lambda: rows.astype(dtype)[:, None])
        steps = shared.initializer((key, "columns"), lambda: columns.astype(dtype))
        places = self._make("Add", self._make("Gather", starts, str(node.inputs[1])), steps)
        self._nodes.append(node._replace(inputs=(shared.blocks(matrix, blocking, Use.LOOKED_UP), places)))

    def _make(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        key = op_type, inputs, repr(attributes)
        if key not in self._made:
            self._made[key] = self._shared.names.fresh("v")
            self._nodes.append(make_node(op_type, inputs, self._made[key], **attributes))
        return self._made[key]


def _is_scalar(node: Node) -> bool:
    if not is_plain(node, "Constant"):
        return False
    value = constant_value(node)
    return "value_float" in node.attributes or (value is not None and value.shape in _SCALAR_SHAPES)
