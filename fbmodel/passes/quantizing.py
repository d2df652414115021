"""Store a model's matrices as 8-bit or 4-bit integers, which are multiplied as they are."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fbmodel.errors import ValidationError
from fbmodel.interop.engine import ENGINE_DOMAIN
from fbmodel.interop.external import is_large
from fbmodel.ir.builder import as_attributes
from fbmodel.ir.dtypes import DType
from fbmodel.ir.graph import Graph, Initializer, Node, onnx_opset
from fbmodel.ir.model import Model, graphs_with_modules, map_graphs
from fbmodel.ir.module import Module
from fbmodel.ir.names import NameSource, all_defined_names, without_shadowing
from fbmodel.ir.tensors import AnyTensor, identity_of, info_of
from fbmodel.options import DEFAULT_LIMITS, QUANTIZED_BITS, Limits
from fbmodel.passes.matrices import (
    FLOATS,
    INT8_ARITHMETIC,
    attribute,
    is_alias,
    is_lookup,
    is_product,
    matrices_of,
    readings_of,
)
from fbmodel.passes.optimize import protected_modules
from fbmodel.passes.pieces import Rows
from fbmodel.passes.rounding import codes_and_scales
from fbmodel.passes.spilling import at_hand
from fbmodel.passes.validation import validate
from fbmodel.passes.weights import SCALES, map_nested, report, scales_of, tensor_of, with_tensors
from fbmodel.storage.using import using_files

# This many numbers of a row share a scale.
_BLOCK = 32


class _Quantized(NamedTuple):
    """`codes` is uint8 [rows, blocks, bytes of a block], and `scales` is float32 [rows, blocks]."""

    codes: AnyTensor
    scales: AnyTensor
    columns: int


@using_files
def quantize(model: Model, dtype: str, *, limits: Limits = DEFAULT_LIMITS) -> Model:
    """Store as "int8" or "int4" each matrix that graphs only multiply by or look rows up in, in float32.

    Its slot then holds the codes, and NAME_scales the scales. What was changed and what was left is logged,
    and kept as the metadata "quantization". Needs the extra [onnx].
    """
    if (bits := QUANTIZED_BITS.get(str(dtype))) is None:
        raise ValidationError(f"weights can be quantized to int8 or int4, not to {dtype}")
    validate(model, limits=limits)
    model = map_graphs(model, lambda graph, _: without_shadowing(graph))
    rows, left = _matrices_to_quantize(model)
    quantized = {}
    for key, tensor in at_hand({key: tensor for key, (tensor, _) in rows.items()}).items():
        matrix = Rows(tensor, rows[key][1])
        if not all(np.isfinite(slab).all() for slab in matrix.slabs()):
            left[key] = "are not finite"
        elif matrix.columns < _BLOCK // 2:
            left[key] = "are too narrow"
        else:
            quantized[key] = _Quantized(*codes_and_scales(matrix, bits), matrix.columns)
    text = report(model, quantized, left, f"quantize to {dtype}")
    opset = onnx_opset(model.opset_imports)
    result = map_graphs(model, lambda graph, module: _Rewriter(graph, module, quantized, bits, opset).graph())
    result = with_tensors(result, {key: {"": q.codes, SCALES: q.scales} for key, q in quantized.items()})
    result = result.replace(opset_imports={**model.opset_imports, ENGINE_DOMAIN: 1})
    result.metadata["quantization"] = text
    return result


def _matrices_to_quantize(model: Model) -> tuple[dict[object, tuple[AnyTensor, int]], dict[object, str]]:
    """By identity: each matrix with the axis of its rows, and why any other named tensor would be left."""
    protected = protected_modules(model.module) if model.module else set()
    graphs, barred = [], scales_of(model)

    for graph, module in graphs_with_modules(model):
        graphs.append(bound := _with_slots_read(graph, module))
        # A function has opsets of its own, and a nested graph's weights are not followed.
        is_fixed = module is None or module in protected
        for nested in list(bound.walk())[0 if is_fixed else 1 :]:
            barred.update(
                identity_of(t) for b in nested.initializers if (t := tensor_of(b, None)) is not None
            )
        matrices = matrices_of(bound)
        for node in (node for nested in bound.walk() for node in nested.nodes if is_product(node)):
            if node.inputs[1:2] and node.inputs[1] in matrices and not _is_plain_product(node):
                barred.add(identity_of(matrices[node.inputs[1]].tensor))
    rows = {
        key: (tensor, min(axes))
        for key, (tensor, output_axes, row_axes) in readings_of(graphs).items()
        if len(axes := output_axes | row_axes) == 1 and key not in barred
    }
    return rows, {identity_of(tensor): _reason_to_leave(tensor) for _, tensor in model.tensors.entries()}


def _reason_to_leave(tensor: AnyTensor) -> str:
    dtype, shape, _ = info_of(tensor)
    if dtype not in FLOATS:
        return f"are {dtype}"
    if len(shape) != 2:
        return "are no matrices"
    if dtype is not DType.FLOAT32 and is_large(tensor):
        return f"are read as {dtype}, and need a cast to float32 first, or are read in another way"
    return "are small, unused, or read in another way"


def _is_plain_product(node: Node) -> bool:
    return attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1 and not attribute(node, "transA", 0)


def _with_slots_read(graph: Graph, module: Module | None) -> Graph:
    def read(bound: Initializer) -> Initializer:
        return bound._replace(tensor=tensor_of(bound, module)) if bound.slot else bound

    return map_nested(graph, lambda nested: nested.replace(initializers=map(read, nested.initializers)))


class _Rewriter:
    def __init__(
        self, graph: Graph, module: Module | None, quantized: dict[object, _Quantized], bits: int, opset: int
    ) -> None:
        self._graph, self._bits, self._opset = graph, bits, opset
        self._names, self._initializers = NameSource(all_defined_names(graph)), list[Initializer]()
        matrices = matrices_of(_with_slots_read(graph, module))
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
                    self._initializers.append(Initializer(name, None if slot else tensor, slot))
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
        codes, _, columns = self._quantized[key]
        sizes = {"N": codes.shape[0], "K": columns, "bits": self._bits, "block_size": _BLOCK}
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

        # What each byte stands for: one number, or two with the low bits first.
        shifts = np.arange(0, 8, self._bits)
        numbers = (np.arange(256)[:, None] >> shifts) % (1 << self._bits) - (1 << self._bits - 1)
        values = add(
            "Gather", numbers.astype(np.float32), add("Cast", add("Gather", codes, ids), to=DType.INT32.value)
        )
        blocks = add("Reshape", values, np.array([-1, _BLOCK]))
        scaled = add("Mul", blocks, add("Reshape", add("Gather", scales, ids), np.array([-1, 1])))
        columns = self._quantized[key].columns
        shape = add("Concat", add("Shape", ids), np.array([columns + -columns % _BLOCK]), axis=0)
        padded = add("Reshape", scaled, shape, **{"allowzero": 1} if self._opset >= 14 else {})
        if columns % _BLOCK:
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
