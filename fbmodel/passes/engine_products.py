"""Have a graph read quantized matrices with operators that ONNX Runtime has of its own."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fbmodel.interop.engine import ENGINE_DOMAIN
from fbmodel.interop.external import is_large
from fbmodel.ir.dtypes import DType
from fbmodel.ir.editor import GraphEditor, tensor_of, without_types
from fbmodel.ir.graph import Graph, Initializer, Node, onnx_opset
from fbmodel.ir.module import Module
from fbmodel.ir.names import without_shadowing
from fbmodel.ir.scaled_blocks import GROUP
from fbmodel.ir.tensors import identity_of, info_of, to_array
from fbmodel.passes.matrices import (
    INT8_ARITHMETIC,
    WEIGHTS,
    is_alias,
    is_lookup,
    is_product,
    matrices_of,
    matrix_uses,
    scaled_operands,
)
from fbmodel.passes.rounding import BLOCK_BITS, Quantized, of_blocks
from fbmodel.passes.weights import SCALES, with_slots_read

_OFFSETS = "_offsets"


def with_blocks_for_engine(graph: Graph, opsets: dict[str, int]) -> tuple[Graph, dict[str, int]]:
    """Where our kernel is not, a flat graph's matrices in the blocks of int4 still need not become floats."""
    graph = graph.replace(initializers=map(_unpacked_if_small, graph.initializers))
    if not matrices_of(graph, BLOCK_BITS):
        return graph, opsets
    graph = without_shadowing(graph)
    barred = scaled_operands(graph)
    quantized = {
        key: of_blocks(tensor)
        for key, (tensor, output_axes, row_axes) in matrix_uses([graph], BLOCK_BITS).items()
        if 1 not in output_axes | row_axes and key not in barred
    }
    return reading_codes(graph, None, quantized, onnx_opset(opsets)), {ENGINE_DOMAIN: 1} | opsets


def _unpacked_if_small(bound: Initializer) -> Initializer:
    """Quantizing can make a matrix, such as a ranker's head, too small to count as one."""
    if (tensor := tensor_of(bound)) is None or info_of(tensor).dtype not in BLOCK_BITS or is_large(tensor):
        return bound
    return bound._replace(tensor=to_array(tensor))


def reading_codes(
    graph: Graph, module: Module | None, quantized: Mapping[object, Quantized], opset: int
) -> Graph:
    """`quantized` is by the identity of each matrix that it replaces. No name may be shadowed."""
    return _Rewriter(graph, module, quantized, opset).rewritten()


class _Rewriter(GraphEditor):
    def __init__(
        self, graph: Graph, module: Module | None, quantized: Mapping[object, Quantized], opset: int
    ) -> None:
        super().__init__(graph)
        self._quantized, self._exactly = quantized, dict[str, Any](allowzero=1) if opset >= 14 else {}
        matrices = matrices_of(with_slots_read(graph, module), WEIGHTS)
        self._keys = {n: key for n, m in matrices.items() if (key := identity_of(m.tensor)) in quantized}
        self._narrow = {name for name, matrix in matrices.items() if matrix.dtype is not DType.FLOAT32}
        self._untyped = set[str | None](self._keys)
        # By identity: the names of the codes, the scales and any offsets.
        self._read: dict[object, list[str]] = {}

    def rewritten(self) -> Graph:
        if not self._keys:
            return self.graph
        for bound in self.graph.initializers:
            if bound.name not in self._keys:
                self.initializers.append(bound)
            elif (key := self._keys[bound.name]) not in self._read:
                codes, scales, _, _, offsets = self._quantized[key]
                for suffix, tensor in {"": codes, SCALES: scales, _OFFSETS: offsets}.items():
                    if tensor is not None:
                        name = self.fresh(bound.name + suffix) if suffix else bound.name
                        self._read.setdefault(key, []).append(name)
                        own = None if bound.tensor is None else tensor
                        self.initializers.append(Initializer(name, own, bound.slot and bound.slot + suffix))
        graph = self.rewrite(self._replaced, nested=True).replace(initializers=self.initializers)
        return without_types(graph, self._untyped)

    def _replaced(self, node: Node) -> Node | None:
        if is_product(node) and node.inputs[1] in self._keys:
            self._product(node, self._keys[node.inputs[1]])
        elif is_lookup(node) and node.inputs[0] in self._keys:
            self._lookup(node, self._keys[node.inputs[0]])
            # Rows of a 16-bit table are float32 from now on.
            self._untyped.update(node.outputs if node.inputs[0] in self._narrow else ())
        else:
            return None if is_alias(node) and node.inputs[0] in self._keys else node
        return self.newest_as(node.outputs)

    def _product(self, node: Node, key: object) -> None:
        (codes, scales, *offsets), x = self._read[key], node.inputs[0]
        add, (stored, _, columns, bits, _) = self.add, self._quantized[key]
        sizes = {"N": stored.shape[0], "K": columns, "bits": bits, "block_size": GROUP}
        y = add(
            "MatMulNBits", x, codes, scales, domain=ENGINE_DOMAIN, **sizes, accuracy_level=INT8_ARITHMETIC
        )
        if offsets:
            # The engine's own zero points are whole, or else slow. So each offset meets its group's sum.
            sums = add("MatMul", add("Reshape", x, np.array([-1, GROUP])), np.ones((GROUP, 1), np.float32))
            sums = add("Reshape", sums, np.array([-1, columns // GROUP]))
            shifts = add("Transpose", add("MatMul", *offsets, add("Transpose", sums)))
            y = add("Add", y, add("Reshape", shifts, add("Shape", y), **self._exactly))
        if any(bias := node.inputs[2:]):
            add("Add", y, *bias)

    def _lookup(self, node: Node, key: object) -> None:
        """The engine's own operator wants the codes in another shape, and a tied table has only one."""
        (codes, scales, *offsets), ids = self._read[key], node.inputs[1]
        add, (_, _, columns, bits, _) = self.add, self._quantized[key]
        # What each byte stands for: one number, or two with the low bits first.
        shifts = np.arange(0, 8, bits)
        numbers = (np.arange(256)[:, None] >> shifts) % (1 << bits) - (1 << bits - 1)
        values = add(
            "Gather", numbers.astype(np.float32), add("Cast", add("Gather", codes, ids), to=DType.INT32.value)
        )
        blocks = add("Reshape", values, np.array([-1, GROUP]))
        scaled = add("Mul", blocks, add("Reshape", add("Gather", scales, ids), np.array([-1, 1])))
        if offsets:
            scaled = add("Add", scaled, add("Reshape", add("Gather", *offsets, ids), np.array([-1, 1])))
        shape = add("Concat", add("Shape", ids), np.array([columns + -columns % GROUP]), axis=0)
        padded = add("Reshape", scaled, shape, **self._exactly)
        if columns % GROUP:
            add("Gather", padded, np.arange(columns), axis=-1)
