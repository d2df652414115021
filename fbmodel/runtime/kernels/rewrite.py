"""Give our operators the products with a graph's constant matrices, and the lookups in them."""

import itertools
from collections import Counter
from typing import Any

import numpy as np

from fbmodel.interop.engine import ENGINE_DOMAIN
from fbmodel.ir.builder import make_node
from fbmodel.ir.dtypes import DType
from fbmodel.ir.graph import Graph, Initializer, Node
from fbmodel.ir.names import NameSource, all_defined_names
from fbmodel.ir.scaled_blocks import GROUP
from fbmodel.ir.stored import RawBytes
from fbmodel.ir.tensors import AnyTensor, identity_of, info_of
from fbmodel.passes.folding import constants_of, nodes_over
from fbmodel.passes.matrices import (
    FLOATS,
    INT8_ARITHMETIC,
    Matrix,
    attribute,
    is_plain,
    is_product,
    is_widening,
    matrices_of,
)
from fbmodel.passes.prune import remove_dead_nodes
from fbmodel.runtime.kernels.fallback import without_gguf_types
from fbmodel.runtime.kernels.operators import (
    DOMAIN,
    ENCODING_OF,
    LINEAR,
    LOOKUP,
    MAX_SIDE,
    Encoding,
    Form,
    attributes_of,
    width_of,
)

_AXES_AS_INPUT_SINCE = 13
_BY_BITS = {8: Encoding.INT8, 4: Encoding.INT4}


def with_our_operators(graph: Graph, opset: int, rounds: bool = True) -> Graph:
    """The same object if there is nothing for them to do. No name may be shadowed."""
    # We read the one float32 copy of any other GGUF type. The engine would transpose it and pack it too.
    readable = without_gguf_types(graph, kept=ENCODING_OF)
    rewriter = _Rewriter(readable, opset, rounds)
    rewritten = rewriter.rewritten(readable)
    if not rewriter.added:
        return graph
    initializers = [*readable.initializers, *rewriter.added.values()]
    return remove_dead_nodes(rewritten.replace(initializers=initializers))


class _Rewriter:
    def __init__(self, graph: Graph, opset: int, rounds: bool) -> None:
        self._opset, self._rounds = opset, rounds
        self.added: dict[object, Initializer] = {}
        self._constants, self._names = constants_of(graph), NameSource(all_defined_names(graph))
        self._matrices = {
            name: matrix
            for name, matrix in matrices_of(graph, ENCODING_OF).items()
            if max(matrix.tensor.shape) <= MAX_SIDE
        }
        nodes = [node for nested in graph.walk() for node in nested.nodes]
        self._readers = Counter[str | None](name for node in nodes for name in node.inputs)
        self._readers.update(value.name for nested in graph.walk() for value in nested.outputs)
        # By name, the length of each constant vector.
        self._lengths: dict[str | None, int] = {
            name: tensor.shape[0] for name, tensor in self._constants.items() if len(tensor.shape) == 1
        }
        for node in nodes:
            if node.op_type == "Cast" and is_widening(node) and node.inputs[0] in self._lengths:
                self._lengths[node.outputs[0]] = self._lengths[node.inputs[0]]
        # The engine computes once what follows from constants alone, but only with its own operators.
        self._fixed = {*self._constants, *(name for node in nodes_over(graph) for name in node.outputs)}
        # The float32 from which each 16-bit result was narrowed. The engine goes on from that, too.
        self._wide: dict[str | None, str] = {}
        self._nodes: list[Node] = []
        self._numbers = itertools.count()
        # By its result, each product in `_nodes` that could still take a bias.
        self._unbiased: dict[str | None, Node] = {}

    def rewritten(self, graph: Graph) -> Graph:
        outer = self._nodes, self._unbiased
        nodes: list[Node] = []
        self._nodes, self._unbiased = nodes, {}
        for node in graph.nodes:
            replace = _REPLACERS.get(node.op_type)
            if node.pinned or not (replace and len(node.outputs) == 1 and replace(self, node)):
                nodes.append(node if node.pinned else node.map_subgraphs(self.rewritten))
        self._nodes, self._unbiased = outer
        return graph.replace(nodes=nodes)

    def product(self, node: Node) -> bool:
        if not is_product(node) or len(node.inputs) > (3 if node.op_type == "Gemm" else 2):
            return False
        x, weight, term = (*node.inputs, None)[:3]
        if x is None or (matrix := self._matrices.get(weight or "")) is None:
            return False
        if x in self._fixed and matrix.dtype is DType.FLOAT32 and info_of(matrix.tensor).dtype in FLOATS:
            return False
        form = _form(matrix, flipped=bool(attribute(node, "transB", 0)))
        form = form._replace(rounded=self._rounds and form.transposed and form.encoding >= Encoding.INT8)
        alpha, beta = attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)
        if matrix.dtype is not DType.FLOAT32:
            x, term = (
                self._wide.get(x) or self._cast(x, DType.FLOAT32),
                term and self._cast(term, DType.FLOAT32),
            )
        if attribute(node, "transA", 0):
            x = self._add("Transpose", x, perm=[1, 0])
        bias = term if term and alpha == beta == 1 and self._lengths.get(term) == form.width else None
        y = self._scaled(self._linear(node, x, form, self._bytes(matrix.tensor), bias=bias), alpha)
        if term and beta and not bias:
            y = self._add("Add", y, self._scaled(term, beta))
        self._finish(node, y, matrix.dtype)
        return True

    def quantized_product(self, node: Node) -> bool:
        """The engine's operator, in the form that `quantize` writes: symmetric, with groups of 32."""
        x, codes, scales, zero_points, order, bias = (*node.inputs, *[None] * 6)[:6]
        rows, columns, bits = (attribute(node, name, None) for name in ("N", "K", "bits"))
        tensors = [self._constants.get(name or "") for name in (codes, scales)]
        if (
            node.domain != ENGINE_DOMAIN
            or not (x and node.outputs[0])
            or zero_points
            or order
            or attribute(node, "block_size", None) != GROUP
            or not all(isinstance(size, int) and 0 < size <= MAX_SIDE for size in (rows, columns, bits))
            or bits not in _BY_BITS
        ):
            return False
        groups = rows * -(-columns // GROUP)
        found = [info_of(tensor)[::2] for tensor in tensors if tensor is not None]
        if found != [(DType.UINT8, groups * GROUP * bits // 8), (DType.FLOAT32, groups * 4)]:
            return False
        form = Form(
            _BY_BITS[bits], rows, columns, True, attribute(node, "accuracy_level", 0) == INT8_ARITHMETIC
        )
        stored = [self._bytes(tensor) for tensor in tensors if tensor is not None]
        self._finish(node, self._linear(node, x, form, *stored, bias=bias), DType.FLOAT32)
        return True

    def lookup(self, node: Node) -> bool:
        if not is_plain(node, "Gather") or len(node.inputs) != 2 or attribute(node, "axis", 0) not in (0, -2):
            return False
        table, ids = node.inputs
        if ids is None or (matrix := self._matrices.get(table or "")) is None:
            return False
        if ids in self._fixed and info_of(matrix.tensor).dtype in FLOATS:
            return False
        # With a further axis, the operator can tell one id from ids of an unknown rank.
        ids = self._on_first_axis("Unsqueeze", self._cast(ids, DType.INT64))
        rows = self._ours(
            node, LOOKUP, (ids, self._bytes(matrix.tensor), self._nothing(np.uint8)), _form(matrix)
        )
        self._finish(node, self._on_first_axis("Squeeze", rows), matrix.dtype)
        return True

    def added_bias(self, node: Node) -> bool:
        """If all that happens to a product is that a constant row is added, the product adds it."""
        if len(node.inputs) != 2 or not is_plain(node, "Add"):
            return False
        for result, bias in (node.inputs, node.inputs[::-1]):
            product = self._unbiased.get(result)
            if product and self._readers[result] == 1 and self._lengths.get(bias) == width_of(product):
                # Its old self is dead, and goes with the other dead nodes.
                self._nodes.append(product._replace(inputs=(*product.inputs[:3], bias), outputs=node.outputs))
                return True
        return False

    def _linear(
        self, origin: Node, x: str, form: Form, weight: str, scales: str | None = None, *, bias: str | None
    ) -> str:
        inputs = x, weight, scales or self._nothing(np.uint8), bias or self._nothing(np.float32)
        return self._ours(origin, LINEAR, inputs, form)

    def _ours(self, origin: Node, op_type: str, inputs: tuple[str, ...], form: Form) -> str:
        result = self._names.fresh("v")
        attributes = attributes_of(form, op_type, next(self._numbers))
        self._nodes.append(Node(op_type, inputs, (result,), attributes, DOMAIN, origin.name))
        return result

    def _finish(self, origin: Node, result: str, dtype: DType) -> None:
        """The newest node, which made `result`, gives what `origin` gave."""
        if dtype is not DType.FLOAT32:
            self._cast(result, dtype)
            self._wide[origin.outputs[0]] = result
        last = self._nodes[-1] = self._nodes[-1]._replace(outputs=origin.outputs)
        if last.op_type == LINEAR and last.inputs[3] == self._nothing(np.float32):
            self._unbiased[last.outputs[0]] = last

    def _cast(self, name: str, dtype: DType) -> str:
        return self._add("Cast", name, to=dtype.value)

    def _on_first_axis(self, op_type: str, name: str) -> str:
        if self._opset < _AXES_AS_INPUT_SINCE:
            return self._add(op_type, name, axes=[0])
        return self._add(op_type, name, self._constant("axes", np.zeros(1, np.int64)))

    def _scaled(self, name: str, factor: float) -> str:
        if factor == 1:
            return name
        return self._add("Mul", name, self._constant(repr(factor), np.array(factor, np.float32)))

    def _add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        self._nodes.append(make_node(op_type, inputs, result := self._names.fresh("v"), **attributes))
        return result

    def _bytes(self, tensor: AnyTensor) -> str:
        return self._constant(identity_of(tensor), RawBytes(tensor))

    def _nothing(self, dtype: type) -> str:
        return self._constant(dtype, np.empty(0, dtype))

    def _constant(self, key: object, tensor: AnyTensor) -> str:
        if key not in self.added:
            self.added[key] = Initializer(self._names.fresh("w"), tensor)
        return self.added[key].name


_REPLACERS = {
    "MatMul": _Rewriter.product,
    "Gemm": _Rewriter.product,
    "MatMulNBits": _Rewriter.quantized_product,
    "Gather": _Rewriter.lookup,
    "Add": _Rewriter.added_bias,
}


def _form(matrix: Matrix, *, flipped: bool = False) -> Form:
    dtype, (rows, columns), _ = info_of(matrix.tensor)
    return Form(ENCODING_OF[dtype], rows, columns, matrix.transposed != flipped)
