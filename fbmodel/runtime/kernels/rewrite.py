"""Give our operators the products with a graph's constant matrices, and the lookups in them."""

import itertools

import numpy as np

from fbmodel.interop.engine import ENGINE_DOMAIN
from fbmodel.ir.dtypes import DType
from fbmodel.ir.editor import (
    GraphEditor,
    all_nodes,
    attribute,
    constants_of,
    is_plain,
    reader_counts,
    remove_dead_nodes,
)
from fbmodel.ir.graph import Graph, Node
from fbmodel.ir.scaled_blocks import GROUP
from fbmodel.ir.stored import RawBytes
from fbmodel.ir.tensors import AnyTensor, identity_of, info_of
from fbmodel.passes.folding import nodes_over
from fbmodel.passes.matrices import FLOATS, INT8_ARITHMETIC, Matrix, is_product, is_widening, matrices_of
from fbmodel.runtime.kernels.fallback import without_gguf_types
from fbmodel.runtime.kernels.operators import (
    DOMAIN,
    ENCODING_OF,
    LINEAR,
    LOOKUP,
    MAX_SIDE,
    Encoding,
    MatrixLayout,
    attributes_of,
    width_of,
)

_AXES_AS_INPUT_SINCE = 13
_BY_BITS = {8: Encoding.INT8, 4: Encoding.INT4}


def with_our_operators(graph: Graph, opset: int, rounds: bool = True) -> Graph:
    """The same object if there is nothing for them to do. No name may be shadowed."""
    # We read the one float32 copy of any other GGUF type. The engine would transpose it and pack it too.
    rewriter = _Rewriter(without_gguf_types(graph, kept=ENCODING_OF), opset, rounds)
    rewritten = rewriter.rewrite(rewriter.replaced)
    return remove_dead_nodes(rewritten) if rewriter.initializers else graph


class _Rewriter(GraphEditor):
    """Each of the `_RULES` gives None for a node that it leaves."""

    def __init__(self, graph: Graph, opset: int, rounds: bool) -> None:
        super().__init__(graph)
        self._opset, self._rounds = opset, rounds
        self._constants, self._readers = constants_of(graph), reader_counts(graph)
        self._matrices = {
            name: matrix
            for name, matrix in matrices_of(graph, ENCODING_OF).items()
            if max(matrix.tensor.shape) <= MAX_SIDE
        }
        # By name, the length of each constant vector.
        self._lengths: dict[str | None, int] = {
            name: tensor.shape[0] for name, tensor in self._constants.items() if len(tensor.shape) == 1
        }
        for node in all_nodes(graph):
            if node.op_type == "Cast" and is_widening(node) and node.inputs[0] in self._lengths:
                self._lengths[node.outputs[0]] = self._lengths[node.inputs[0]]
        # The engine computes once what follows from constants alone, but only with its own operators.
        self._fixed = {*self._constants, *(name for node in nodes_over(graph) for name in node.outputs)}
        # The float32 from which each 16-bit result was narrowed. The engine goes on from that, too.
        self._wide: dict[str | None, str] = {}
        self._numbers = itertools.count()
        # By its result, each product of the current graph that could still take a bias.
        self._unbiased: dict[str | None, Node] = {}

    def fresh(self, wanted: str) -> str:
        """Short names keep a plan small."""
        return super().fresh("w" if wanted == "constant" else "v")

    def replaced(self, node: Node) -> Node:
        if node.pinned:
            return node
        if (rule := _RULES.get(node.op_type)) and len(node.outputs) == 1 and (new := rule(self, node)):
            return new
        return node.map_subgraphs(self._nested) if node.attributes else node

    def _nested(self, graph: Graph) -> Graph:
        outer, self._unbiased = self._unbiased, {}
        graph = self.rewrite_nodes(self.replaced, graph)
        self._unbiased = outer
        return graph

    def product(self, node: Node) -> Node | None:
        if not is_product(node) or len(node.inputs) > (3 if node.op_type == "Gemm" else 2):
            return None
        x, weight, term = (*node.inputs, None)[:3]
        if x is None or (matrix := self._matrices.get(weight or "")) is None:
            return None
        if x in self._fixed and matrix.dtype is DType.FLOAT32 and info_of(matrix.tensor).dtype in FLOATS:
            return None
        form = _form(matrix, flipped=bool(attribute(node, "transB", 0)))
        form = form._replace(rounded=self._rounds and form.transposed and form.encoding >= Encoding.INT8)
        alpha, beta = attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)
        if matrix.dtype is not DType.FLOAT32:
            x = self._wide.get(x) or self._cast(x, DType.FLOAT32)
            term = term and self._cast(term, DType.FLOAT32)
        if attribute(node, "transA", 0):
            x = self.add("Transpose", x, perm=[1, 0])
        bias = term if term and alpha == beta == 1 and self._lengths.get(term) == form.width else None
        y = self._scaled(self._linear(node, x, form, self._bytes(matrix.tensor), bias=bias), alpha)
        if term and beta and not bias:
            y = self.add("Add", y, self._scaled(term, beta))
        return self._finish(node, y, matrix.dtype)

    def quantized_product(self, node: Node) -> Node | None:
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
            return None
        groups = rows * -(-columns // GROUP)
        found = [info_of(tensor)[::2] for tensor in tensors if tensor is not None]
        if found != [(DType.UINT8, groups * GROUP * bits // 8), (DType.FLOAT32, groups * 4)]:
            return None
        form = MatrixLayout(
            _BY_BITS[bits], rows, columns, True, attribute(node, "accuracy_level", 0) == INT8_ARITHMETIC
        )
        stored = [self._bytes(tensor) for tensor in tensors if tensor is not None]
        return self._finish(node, self._linear(node, x, form, *stored, bias=bias), DType.FLOAT32)

    def lookup(self, node: Node) -> Node | None:
        if not is_plain(node, "Gather") or len(node.inputs) != 2 or attribute(node, "axis", 0) not in (0, -2):
            return None
        table, ids = node.inputs
        if ids is None or (matrix := self._matrices.get(table or "")) is None:
            return None
        if ids in self._fixed and info_of(matrix.tensor).dtype in FLOATS:
            return None
        # With a further axis, the operator can tell one id from ids of an unknown rank.
        ids = self._on_first_axis("Unsqueeze", self._cast(ids, DType.INT64))
        rows = self._ours(
            node, LOOKUP, (ids, self._bytes(matrix.tensor), self._nothing(np.uint8)), _form(matrix)
        )
        return self._finish(node, self._on_first_axis("Squeeze", rows), matrix.dtype)

    def added_bias(self, node: Node) -> Node | None:
        """If all that happens to a product is that a constant row is added, the product adds it."""
        if len(node.inputs) != 2 or not is_plain(node, "Add"):
            return None
        for result, bias in (node.inputs, node.inputs[::-1]):
            product = self._unbiased.get(result)
            if product and self._readers[result] == 1 and self._lengths.get(bias) == width_of(product):
                # Its old self is dead, and goes with the other dead nodes.
                return product._replace(inputs=(*product.inputs[:3], bias), outputs=node.outputs)
        return None

    def _linear(
        self,
        origin: Node,
        x: str,
        form: MatrixLayout,
        weight: str,
        scales: str | None = None,
        *,
        bias: str | None,
    ) -> str:
        inputs = x, weight, scales or self._nothing(np.uint8), bias or self._nothing(np.float32)
        return self._ours(origin, LINEAR, inputs, form)

    def _ours(self, origin: Node, op_type: str, inputs: tuple[str, ...], form: MatrixLayout) -> str:
        result = self.fresh("v")
        attributes = attributes_of(form, op_type, next(self._numbers))
        self.append(Node(op_type, inputs, (result,), attributes, DOMAIN, origin.name))
        return result

    def _finish(self, origin: Node, result: str, dtype: DType) -> Node:
        """The newest node, which made `result`, gives what `origin` gave."""
        if dtype is not DType.FLOAT32:
            self._cast(result, dtype)
            self._wide[origin.outputs[0]] = result
        last = self.newest_as(origin.outputs)
        if last.op_type == LINEAR and last.inputs[3] == self._nothing(np.float32):
            self._unbiased[last.outputs[0]] = last
        return last

    def _cast(self, name: str, dtype: DType) -> str:
        return self.add("Cast", name, to=dtype.value)

    def _on_first_axis(self, op_type: str, name: str) -> str:
        if self._opset < _AXES_AS_INPUT_SINCE:
            return self.add(op_type, name, axes=[0])
        return self.add(op_type, name, (0,))

    def _scaled(self, name: str, factor: float) -> str:
        if factor == 1:
            return name
        return self.add("Mul", name, self.constant(np.array(factor, np.float32), repr(factor)))

    def _bytes(self, tensor: AnyTensor) -> str:
        return self.constant(RawBytes(tensor), identity_of(tensor))

    def _nothing(self, dtype: type) -> str:
        return self.constant(np.empty(0, dtype), dtype)


_RULES = {
    "MatMul": _Rewriter.product,
    "Gemm": _Rewriter.product,
    "MatMulNBits": _Rewriter.quantized_product,
    "Gather": _Rewriter.lookup,
    "Add": _Rewriter.added_bias,
}


def _form(matrix: Matrix, *, flipped: bool = False) -> MatrixLayout:
    dtype, (rows, columns), _ = info_of(matrix.tensor)
    return MatrixLayout(ENCODING_OF[dtype], rows, columns, matrix.transposed != flipped)
