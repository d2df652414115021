"""Have a graph read quantized matrices with operators that ONNX Runtime has of its own."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fbmodel.interop.engine import ENGINE_DOMAIN
from fbmodel.interop.external import is_large
from fbmodel.ir import scaled_blocks
from fbmodel.ir.builder import as_attributes
from fbmodel.ir.dtypes import DType
from fbmodel.ir.graph import Graph, Initializer, Node, onnx_opset
from fbmodel.ir.module import Module
from fbmodel.ir.names import NameSource, all_defined_names, without_shadowing
from fbmodel.ir.tensors import AnyTensor, SparseTensor, identity_of, info_of, to_array
from fbmodel.passes.matrices import (
    INT8_ARITHMETIC,
    WEIGHTS,
    is_alias,
    is_lookup,
    is_product,
    matrices_of,
    readings_of,
    scaled_operands,
)
from fbmodel.passes.rounding import GROUP, Quantized, of_blocks
from fbmodel.passes.weights import SCALES, map_nested, with_slots_read


def with_blocks_for_engine(graph: Graph, opsets: dict[str, int]) -> tuple[Graph, dict[str, int]]:
    """Where our kernel is not, a flat graph's Q4_0, Q5_0 and Q8_0 matrices still need not become floats."""
    graph = _with_small_blocks_unpacked(graph)
    if not matrices_of(graph, scaled_blocks.BITS):
        return graph, opsets
    graph = without_shadowing(graph)
    barred = scaled_operands(graph)
    quantized = {
        key: of_blocks(tensor)
        for key, (tensor, output_axes, row_axes) in readings_of([graph], scaled_blocks.BITS).items()
        if 1 not in output_axes | row_axes and key not in barred
    }
    return reading_codes(graph, None, quantized, onnx_opset(opsets)), {ENGINE_DOMAIN: 1} | opsets


def _with_small_blocks_unpacked(graph: Graph) -> Graph:
    """Quantizing can make a matrix, such as a ranker's head, too small to count as one."""
    small = {
        bound.name: to_array(tensor)
        for bound in graph.initializers
        if (tensor := bound.tensor) is not None and not isinstance(tensor, SparseTensor)
        if info_of(tensor).dtype in scaled_blocks.BITS and not is_large(tensor)
    }
    if not small:
        return graph
    return graph.replace(
        initializers=[b._replace(tensor=small.get(b.name, b.tensor)) for b in graph.initializers]
    )


def reading_codes(
    graph: Graph, module: Module | None, quantized: Mapping[object, Quantized], opset: int
) -> Graph:
    """`quantized` is by the identity of each matrix that it replaces. No name may be shadowed."""
    return _Rewriter(graph, module, quantized, opset).graph()


class _Rewriter:
    def __init__(
        self, graph: Graph, module: Module | None, quantized: Mapping[object, Quantized], opset: int
    ) -> None:
        self._graph, self._opset = graph, opset
        self._names, self._initializers = NameSource(all_defined_names(graph)), list[Initializer]()
        matrices = matrices_of(with_slots_read(graph, module), WEIGHTS)
        self._keys = {n: key for n, m in matrices.items() if (key := identity_of(m.tensor)) in quantized}
        self._narrow = {name for name, matrix in matrices.items() if matrix.dtype is not DType.FLOAT32}
        # By identity: the names of the codes and the scales.
        self._read: dict[object, tuple[str, str]] = {}
        self._quantized = quantized

    def graph(self) -> Graph:
        if not self._keys:
            return self._graph
        for bound in self._graph.initializers:
            if bound.name not in self._keys:
                self._initializers.append(bound)
            elif (key := self._keys[bound.name]) not in self._read:
                self._read[key] = names = bound.name, self._names.fresh(bound.name + SCALES)
                for name, tensor, suffix in zip(names, self._quantized[key][:2], ("", SCALES), strict=True):
                    slot = bound.slot and bound.slot + suffix
                    self._initializers.append(
                        Initializer(name, None if bound.tensor is None else tensor, slot)
                    )
        return map_nested(self._graph, self._rewritten).replace(initializers=self._initializers)

    def _rewritten(self, graph: Graph) -> Graph:
        # Rows of a 16-bit table are float32 from now on.
        nodes, untyped = list[Node](), set[str | None](self._keys)
        for node in graph.nodes:
            if is_product(node) and node.inputs[1] in self._keys:
                nodes += self._product(node, self._keys[node.inputs[1]])
            elif is_lookup(node) and node.inputs[0] in self._keys:
                nodes += self._lookup(node, self._keys[node.inputs[0]])
                untyped.update(node.outputs if node.inputs[0] in self._narrow else ())
            elif not (is_alias(node) and node.inputs[0] in self._keys):
                nodes.append(node)
        return graph.replace(nodes=nodes, value_info=[v for v in graph.value_info if v.name not in untyped])

    def _product(self, node: Node, key: object) -> Iterator[Node]:
        codes, _, columns, bits = self._quantized[key]
        sizes = {"N": codes.shape[0], "K": columns, "bits": bits, "block_size": GROUP}
        inputs = node.inputs[0], *self._read[key]
        product = self._like(node, "MatMulNBits", *inputs, **sizes, accuracy_level=INT8_ARITHMETIC)
        nodes = [product._replace(domain=ENGINE_DOMAIN)]
        if any(bias := node.inputs[2:]):
            nodes.append(self._like(node, "Add", *product.outputs, *bias))
        yield from (*nodes[:-1], nodes[-1]._replace(outputs=node.outputs))

    def _lookup(self, node: Node, key: object) -> Iterator[Node]:
        """The engine's own operator wants the codes in another shape, and a tied table has only one."""
        (codes, scales), ids, nodes = self._read[key], node.inputs[1], list[Node]()

        def add(op_type: str, *inputs: Any, **attributes: Any) -> str | None:
            nodes.append(self._like(node, op_type, *inputs, **attributes))
            return nodes[-1].outputs[0]

        _, _, columns, bits = self._quantized[key]
        # What each byte stands for: one number, or two with the low bits first.
        shifts = np.arange(0, 8, bits)
        numbers = (np.arange(256)[:, None] >> shifts) % (1 << bits) - (1 << bits - 1)
        values = add(
            "Gather", numbers.astype(np.float32), add("Cast", add("Gather", codes, ids), to=DType.INT32.value)
        )
        blocks = add("Reshape", values, np.array([-1, GROUP]))
        scaled = add("Mul", blocks, add("Reshape", add("Gather", scales, ids), np.array([-1, 1])))
        shape = add("Concat", add("Shape", ids), np.array([columns + -columns % GROUP]), axis=0)
        padded = add("Reshape", scaled, shape, **{"allowzero": 1} if self._opset >= 14 else {})
        if columns % GROUP:
            add("Gather", padded, np.arange(columns), axis=-1)
        yield from (*nodes[:-1], nodes[-1]._replace(outputs=node.outputs))

    def _like(self, origin: Node, op_type: str, *inputs: Any, **attributes: Any) -> Node:
        """A new node from the same place. An input that is an array becomes a constant."""
        names = tuple(self._constant(given) if isinstance(given, np.ndarray) else given for given in inputs)
        converted = as_attributes(attributes)
        outputs = (self._names.fresh(op_type.lower()),)
        return Node(
            op_type, names, outputs, converted, scope=origin.scope, source_location=origin.source_location
        )

    def _constant(self, array: AnyTensor) -> str:
        self._initializers.append(Initializer(name := self._names.fresh("constant"), array))
        return name
