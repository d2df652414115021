"""Have a graph read quantized matrices with operators that ONNX Runtime has of its own."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from fbmodel.interop.engine import ENGINE_DOMAIN
from fbmodel.interop.external import is_large
from fbmodel.ir.builder import as_attributes
from fbmodel.ir.dtypes import DType
from fbmodel.ir.graph import Graph, Initializer, Node, onnx_opset
from fbmodel.ir.module import Module
from fbmodel.ir.names import NameSource, all_defined_names, without_shadowing
from fbmodel.ir.scaled_blocks import GROUP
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
from fbmodel.passes.rounding import BLOCK_BITS, Quantized, of_blocks
from fbmodel.passes.weights import SCALES, map_nested, with_slots_read

_OFFSETS = "_offsets"


def with_blocks_for_engine(graph: Graph, opsets: dict[str, int]) -> tuple[Graph, dict[str, int]]:
    """Where our kernel is not, a flat graph's matrices in the blocks of int4 still need not become floats."""
    graph = _with_small_blocks_unpacked(graph)
    if not matrices_of(graph, BLOCK_BITS):
        return graph, opsets
    graph = without_shadowing(graph)
    barred = scaled_operands(graph)
    quantized = {
        key: of_blocks(tensor)
        for key, (tensor, output_axes, row_axes) in readings_of([graph], BLOCK_BITS).items()
        if 1 not in output_axes | row_axes and key not in barred
    }
    return reading_codes(graph, None, quantized, onnx_opset(opsets)), {ENGINE_DOMAIN: 1} | opsets


def _with_small_blocks_unpacked(graph: Graph) -> Graph:
    """Quantizing can make a matrix, such as a ranker's head, too small to count as one."""
    small = {
        bound.name: to_array(tensor)
        for bound in graph.initializers
        if (tensor := bound.tensor) is not None and not isinstance(tensor, SparseTensor)
        if info_of(tensor).dtype in BLOCK_BITS and not is_large(tensor)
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
        self._graph, self._exactly = graph, {"allowzero": 1} if opset >= 14 else {}
        self._names, self._initializers = NameSource(all_defined_names(graph)), list[Initializer]()
        matrices = matrices_of(with_slots_read(graph, module), WEIGHTS)
        self._keys = {n: key for n, m in matrices.items() if (key := identity_of(m.tensor)) in quantized}
        self._narrow = {name for name, matrix in matrices.items() if matrix.dtype is not DType.FLOAT32}
        # By identity: the names of the codes, the scales and any offsets.
        self._read: dict[object, list[str]] = {}
        self._quantized = quantized

    def graph(self) -> Graph:
        if not self._keys:
            return self._graph
        for bound in self._graph.initializers:
            if bound.name not in self._keys:
                self._initializers.append(bound)
            elif (key := self._keys[bound.name]) not in self._read:
                codes, scales, _, _, offsets = self._quantized[key]
                for suffix, tensor in {"": codes, SCALES: scales, _OFFSETS: offsets}.items():
                    if tensor is not None:
                        name = self._names.fresh(bound.name + suffix) if suffix else bound.name
                        self._read.setdefault(key, []).append(name)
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
        (codes, scales, *offsets), x, nodes = self._read[key], node.inputs[0], list[Node]()
        add, (stored, _, columns, bits, _) = self._adder(node, nodes), self._quantized[key]
        sizes = {"N": stored.shape[0], "K": columns, "bits": bits, "block_size": GROUP}
        y = add("MatMulNBits", x, codes, scales, **sizes, accuracy_level=INT8_ARITHMETIC)
        nodes[-1] = nodes[-1]._replace(domain=ENGINE_DOMAIN)
        if offsets:
            # The engine's own zero points are whole, or else slow. So each offset meets its group's sum.
            sums = add("MatMul", add("Reshape", x, np.array([-1, GROUP])), np.ones((GROUP, 1), np.float32))
            sums = add("Reshape", sums, np.array([-1, columns // GROUP]))
            shifts = add("Transpose", add("MatMul", *offsets, add("Transpose", sums)))
            y = add("Add", y, add("Reshape", shifts, add("Shape", y), **self._exactly))
        if any(bias := node.inputs[2:]):
            add("Add", y, *bias)
        yield from (*nodes[:-1], nodes[-1]._replace(outputs=node.outputs))

    def _lookup(self, node: Node, key: object) -> Iterator[Node]:
        """The engine's own operator wants the codes in another shape, and a tied table has only one."""
        (codes, scales, *offsets), ids, nodes = self._read[key], node.inputs[1], list[Node]()
        add, (_, _, columns, bits, _) = self._adder(node, nodes), self._quantized[key]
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
        yield from (*nodes[:-1], nodes[-1]._replace(outputs=node.outputs))

    def _adder(self, origin: Node, nodes: list[Node]) -> Callable[..., str]:
        """It appends a node from the same place, and gives its output. An array becomes a constant."""

        def add(op_type: str, *inputs: Any, **attributes: Any) -> str:
            names = tuple(
                self._constant(given) if isinstance(given, np.ndarray) else given for given in inputs
            )
            output = self._names.fresh(op_type.lower())
            nodes.append(
                Node(
                    op_type,
                    names,
                    (output,),
                    as_attributes(attributes),
                    scope=origin.scope,
                    source_location=origin.source_location,
                )
            )
            return output

        return add

    def _constant(self, array: AnyTensor) -> str:
        self._initializers.append(Initializer(name := self._names.fresh("constant"), array))
        return name
