"""Store a model's matrices as small integers, which are multiplied as they are."""

import difflib
import fnmatch
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from fbmodel.errors import ValidationError
from fbmodel.interop.engine import ENGINE_DOMAIN
from fbmodel.interop.external import is_large
from fbmodel.ir.builder import make_node
from fbmodel.ir.dtypes import DType
from fbmodel.ir.editor import GraphEditor, all_nodes, tensor_of, without_types
from fbmodel.ir.graph import Graph, onnx_opset
from fbmodel.ir.model import Model, graphs_with_modules, map_graphs
from fbmodel.ir.module import Module
from fbmodel.ir.names import without_shadowing
from fbmodel.ir.scaled_blocks import GROUP
from fbmodel.ir.tensors import AnyTensor, identity_of, info_of
from fbmodel.options import DEFAULT_LIMITS, QUANTIZED_BITS, Limits
from fbmodel.passes.bypass import bypass
from fbmodel.passes.calibrating import covariances_of, flat_methods
from fbmodel.passes.chunks import Rows
from fbmodel.passes.engine_products import reading_codes
from fbmodel.passes.error_feedback import Covariance, rounded_with_feedback
from fbmodel.passes.matrices import (
    FLOATS,
    WEIGHTS,
    is_lookup,
    is_widening,
    matrices_of,
    matrix_uses,
    scaled_operands,
)
from fbmodel.passes.merging import adapter_tensors
from fbmodel.passes.mixed_precision import dtypes_for
from fbmodel.passes.optimize import protected_modules
from fbmodel.passes.rounding import rounded
from fbmodel.passes.sample_text import sample_ids
from fbmodel.passes.spilling import fetched_once
from fbmodel.passes.validation import validate
from fbmodel.passes.weights import SCALES, report, scales_of, with_slots_read, with_tensors
from fbmodel.storage.in_use import using_files

# A matrix whose largest number lies between these can have scales in float16.
_LEAST_PEAK, _GREATEST_PEAK = 2.0**-10, 2.0**15


@using_files
def quantize(model: Model, dtype: str, *, keep: Sequence[str] = (), limits: Limits = DEFAULT_LIMITS) -> Model:
    """Store as "int8" or "int4" each matrix that graphs only multiply by or look rows up in, in float32.

    `keep` has shell patterns, such as "lm_head*", for the whole names of matrices to leave. Any name of a
    tied matrix keeps it, and a pattern that matches none is an error. Modules with `optimize=False` are left
    too. So are matrices that are under 1 KiB, have rows of under 16 numbers, are not finite, or are quantized
    already. Only a model whose blocks are all Q8_0 can be quantized again, to int4. Raises `ValidationError`
    if nothing changes.

    A row of a new matrix is what one output is made from. For int8, the slot holds `uint8[rows, groups,
    bytes]` and `NAME_scales` holds `float32[rows, groups]`. A number is its code less 128, times the scale of
    its group of 32. For int4, the slot holds a `PackedTensor` of q4_k, q5_k or q8_0, with q4_0 and q5_0 for
    rows that are no multiple of 256. Rows that are no multiple of 32, constants of a graph, and matrices
    whose largest number is under 2**-10 or over 2**15 get int8's form instead, with two codes in a byte, the
    low bits first, each less 8.

    The new weights are computed when they are read or saved. What was changed and what was left is logged,
    and kept as the metadata "quantization". int4 needs the extra [onnx].
    """
    if (bits := QUANTIZED_BITS.get(str(dtype))) is None:
        raise ValidationError(f"weights can be quantized to int8 or int4, not to {dtype}")
    validate(model, limits=limits)
    kept = _kept(model, [keep] if isinstance(keep, str) else keep)
    model = map_graphs(model, lambda graph, _: without_shadowing(graph))
    left = {identity_of(tensor): _reason_to_leave(tensor) for _, tensor in model.tensors.entries()}
    left |= dict.fromkeys(scales_of(model), "are scales") | dict.fromkeys(kept, "were to be kept")
    found = {
        key: rows for key, rows in _matrices(model, _source_dtypes(model, bits)).items() if key not in kept
    }
    in_blocks, in_two_parts, inline = {}, {}, _constants(model)
    for key, tensor in fetched_once({key: rows.tensor for key, rows in found.items()}).items():
        matrix = Rows(tensor, found[key].axis)
        peak = np.max([np.abs(slab).max() for slab in matrix.slabs()])
        if not np.isfinite(peak):
            left[key] = "are not finite"
        elif matrix.columns < GROUP // 2:
            left[key] = "are too narrow"
        elif (
            bits == 8 or matrix.columns % GROUP or key in inline or not _LEAST_PEAK <= peak <= _GREATEST_PEAK
        ):
            in_two_parts[key] = rounded(matrix, bits)
        else:
            in_blocks[key] = matrix
    blocks = _as_blocks(model, in_blocks, limits)
    text = report(model, blocks | in_two_parts, left, f"quantize to {dtype}", _mix(blocks.values()))
    opset = onnx_opset(model.opset_imports)

    def rewritten(graph: Graph, module: Module | None) -> Graph:
        return reading_codes(_reading_blocks(graph, module, in_blocks), module, in_two_parts, opset)

    parts = {key: {"": q.codes, SCALES: q.scales} for key, q in in_two_parts.items()}
    result = with_tensors(map_graphs(model, rewritten), parts | {key: {"": t} for key, t in blocks.items()})
    if in_two_parts:
        result = result.replace(opset_imports={**model.opset_imports, ENGINE_DOMAIN: 1})
    result.metadata["quantization"] = text
    return result


def _kept(model: Model, patterns: Sequence[str]) -> set[object]:
    """Any one of a tied matrix's names keeps it."""
    named = {name: tensor for name, tensor in model.tensors.entries() if len(tensor.shape) == 2}
    kept = set[object]()
    for pattern in patterns:
        if not (names := [name for name in named if name == pattern or fnmatch.fnmatchcase(name, pattern)]):
            nearest = difflib.get_close_matches(pattern, list(named), n=3, cutoff=0)
            raise ValidationError(f"no matrix to keep is named like {pattern!r}; the nearest are {nearest}")
        kept.update(identity_of(named[name]) for name in names)
    return kept


def _source_dtypes(model: Model, bits: int) -> tuple[DType, ...]:
    """Q8_0 is as good a source as floats, unless it is what an earlier choice of fewer bits spared."""
    dtypes = {info_of(tensor).dtype for _, tensor in model.tensors.entries()}
    blocks = {dtype for dtype in dtypes if dtype.block_size > 1}
    return (*FLOATS, DType.Q8_0) if bits < 8 and blocks == {DType.Q8_0} else FLOATS


def _matrices(model: Model, dtypes: Collection[DType]) -> dict[object, Rows]:
    """By identity, those that can be quantized. A row is what one output is made from."""
    protected = protected_modules(model.module) if model.module else set()
    graphs, barred = [], scales_of(model) | adapter_tensors(model).keys()
    for graph, module in graphs_with_modules(model):
        graphs.append(bound := with_slots_read(graph, module))
        # A function has opsets of its own, and a nested graph's weights are not followed.
        is_fixed = module is None or module in protected
        for nested in list(bound.walk())[0 if is_fixed else 1 :]:
            barred.update(identity_of(t) for b in nested.initializers if (t := tensor_of(b)) is not None)
        barred |= scaled_operands(bound)
    return {
        key: Rows(tensor, min(axes))
        for key, (tensor, output_axes, row_axes) in matrix_uses(graphs, dtypes).items()
        if len(axes := output_axes | row_axes) == 1 and key not in barred
    }


def _constants(model: Model) -> set[object]:
    """The identities of the tensors that are part of a graph, and so must have a dtype of ONNX."""
    bounds = (bound for graph, _ in graphs_with_modules(model) for bound in graph.initializers)
    return {identity_of(t) for bound in bounds if (t := tensor_of(bound)) is not None}


def _reason_to_leave(tensor: AnyTensor) -> str:
    dtype, shape, _ = info_of(tensor)
    if dtype not in FLOATS:
        return "are quantized already" if dtype in WEIGHTS else f"are {dtype}"
    if len(shape) != 2:
        return "are no matrices"
    if dtype is not DType.FLOAT32 and is_large(tensor):
        return f"are read as {dtype}, and need a cast to float32 first, or are read in another way"
    return "are small, unused, or read in another way"


def _as_blocks(model: Model, matrices: Mapping[object, Rows], limits: Limits) -> dict[object, AnyTensor]:
    if not matrices:
        return {}
    methods, covariances = list(flat_methods(model, limits)), dict[object, Covariance]()
    text = sample_ids(model)
    for flat, state in methods:
        covariances |= covariances_of(flat, state, matrices, text)
    dtypes = dtypes_for(matrices, (flat.graph for flat, _ in methods))
    return {
        key: rounded_with_feedback(matrix, dtypes[key], covariances.get(key))
        for key, matrix in matrices.items()
    }


def _mix(blocks: Collection[AnyTensor]) -> str:
    if not blocks:
        return ""
    infos = list(map(info_of, blocks))
    counts = sorted(Counter(str(info.dtype) for info in infos).items())
    bits = 8 * sum(info.nbytes for info in infos) / sum(math.prod(info.shape) for info in infos)
    return f", with {', '.join(f'{count:,} in {name}' for name, count in counts)} at {bits:.2f} bits a weight"


def _reading_blocks(graph: Graph, module: Module | None, matrices: Mapping[object, Rows]) -> Graph:
    """Blocks stand for float32, so nothing has to be widened. They lie along rows, so some are transposed."""
    stored = {
        bound.name: matrices[key]
        for bound in graph.initializers
        if (tensor := tensor_of(bound, module)) is not None and (key := identity_of(tensor)) in matrices
    }
    if not stored:
        return graph
    read = matrices_of(with_slots_read(graph, module), WEIGHTS)
    wide = {name for name, matrix in read.items() if identity_of(matrix.tensor) in matrices}
    for node in filter(is_lookup, all_nodes(graph)):
        if node.inputs[0] in wide:
            wide.add(str(node.outputs[0]))
    graph = bypass(without_types(graph, wide), lambda node: is_widening(node) and node.inputs[0] in wide)
    editor = GraphEditor(graph)
    turned = {name: editor.fresh(name) for name, matrix in stored.items() if matrix.axis}
    transposes = [make_node("Transpose", (new,), old, perm=[1, 0]) for old, new in turned.items()]
    initializers = [bound._replace(name=turned.get(bound.name, bound.name)) for bound in graph.initializers]
    return graph.replace(nodes=[*transposes, *graph.nodes], initializers=initializers)
