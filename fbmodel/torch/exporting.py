"""Run PyTorch's ONNX exporter, and gather what it knows about the flat graph that it makes."""

import functools
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple
from unittest import mock

import onnx_ir as ir
import sympy
import torch
from onnx_ir.passes.common import InlinePass, LiftConstantsToInitializersPass, RemoveUnusedNodesPass
from onnxscript import TracedOnnxFunction
from torch.export import ExportedProgram
from torch.export._patches import (
    register_gru_while_loop_decomposition,
    register_lstm_while_loop_decomposition,
)
from torch.export.graph_signature import OutputKind
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fbmodel.errors import ValidationError
from fbmodel.ir.builder import relative_location
from fbmodel.torch import dimensions, interpolation, size_arithmetic, squeezing
from fbmodel.torch.assumptions import Assumption, given_facts, recording_assumptions
from fbmodel.torch.preparation import distinct_tensors, ready_for_tracing
from fbmodel.torch.retracing import retracing
from fbmodel.torch.signatures import root_signature
from fbmodel.torch.snapshots import SNAPSHOTS, CallRecorder, Event
from fbmodel.torch.structure import Path, leaves, map_leaves, named_arguments, result_name

_FRAME = re.compile(r'File "(?!<eval_with_key)([^"]+)", line (\d+)')
# Each export would parse the source of the exporter's hundreds of functions again, which takes half a second.
_PARSED_ONCE = property(functools.cache(vars(TracedOnnxFunction)["function_ir"].__get__))


class FlatExport(NamedTuple):
    """One graph for the whole module. A node's `doc_string` is its source location.

    `arguments` and `results` nest as the root's do, with values as leaves. `events` is empty where the trace
    could not be watched. `sizes` has the formula of each value that is a symbolic size, and `size_names` the
    caller's name for each symbol. `given_facts` are the conditions that an `ExportedProgram` came with.
    """

    model: ir.Model
    program: ExportedProgram
    arguments: dict[str, Any]
    results: Any
    events: list[Event]
    sizes: dict[ir.Value, str]
    size_names: dict[str, str]
    assumptions: list[Assumption]
    given_facts: list[sympy.Basic]


def export(
    module: torch.nn.Module | ExportedProgram,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic_shapes: Any,
    opset: int | None,
) -> FlatExport:
    recorder = None if isinstance(module, ExportedProgram) else CallRecorder(module)
    facts = given_facts(module) if isinstance(module, ExportedProgram) else []
    with (
        _quiet_exporter(),
        mock.patch.object(TracedOnnxFunction, "function_ir", _PARSED_ONCE),
        recording_assumptions(recorder) as assumptions,
        _keeping_checked(facts, assumptions.made),
    ):
        if isinstance(module, ExportedProgram):
            if args or kwargs:
                raise ValidationError("an ExportedProgram has its example arguments already; leave them out")
            model, program = _run_exporter(module, (), {}, None, opset)
        else:
            assert recorder is not None
            args, kwargs = distinct_tensors((args, kwargs))
            with ready_for_tracing(module, args, kwargs), recorder.watching():
                named = named_arguments(module, args, kwargs)
                # The graph's inputs follow the order of the keywords.
                kwargs = {name: kwargs[name] for name in named if name in kwargs}
                shapes = dimensions.completed(dynamic_shapes, named)
                is_checked = any(isinstance(name, dimensions.CheckedSize) for _, name in leaves(shapes))
                with nullcontext() if is_checked else retracing(assumptions, recorder):
                    model, program = _run_exporter(module, args, kwargs, shapes, opset)
    if changed := sorted(_changed_state(program)):
        raise ValidationError(
            f"forward changes {', '.join(changed)}, and a saved model keeps no state between runs; "
            "pass the state in and return it, or change it only in training mode"
        )

    graph = model.graph
    arguments, results = root_signature(program, graph)
    events: list[Event] = []
    if recorder and isinstance(results, dict) and SNAPSHOTS in results:
        events = recorder.events
        results = snapshot_values(events[-1], graph)
        for path, kind in recorder.dropped:
            message = f"the result {result_name(path)!r} is left out: its type, {kind.__name__}, is no tensor"
            warnings.warn(message, stacklevel=3)
    if not any(value is not None for _, value in leaves(results)):
        raise ValidationError("forward returns no tensor, so there is nothing to capture")

    names = dimensions.size_names(arguments, dynamic_shapes)
    sizes = dimensions.name_sizes(graph, program, names)
    for node in graph.all_nodes():
        frames = _FRAME.findall(node.metadata_props.get("pkg.torch.onnx.stack_trace") or "")
        node.doc_string = relative_location(*frames[-1]) if frames else None
    return FlatExport(model, program, arguments, results, events, sizes, names, assumptions.made, facts)


def snapshot_values(event: Event, graph: ir.Graph) -> Any:
    """What the event saw, with values as leaves."""

    def value_behind(_: Path, snapshot: int | None) -> ir.Value | None:
        if snapshot is None:
            return None
        copy = graph.outputs[snapshot]
        node = copy.producer()
        source = node.inputs[0] if node and node.op_type in ("Identity", "Cast") else None
        return source if source is not None and source.dtype == copy.dtype else copy

    return map_leaves(event.seen, value_behind)


@contextmanager
def _keeping_checked(facts: list[sympy.Basic], assumptions: list[Assumption]) -> Iterator[None]:
    """The exporter drops assertions, and then a number from the data that nothing else reads."""
    remove = RemoveUnusedNodesPass.call

    def call(self: RemoveUnusedNodesPass, model: ir.Model) -> ir.passes.PassResult:
        is_checked = any(map(free_unbacked_symbols, (*facts, *(each.fact for each in assumptions))))
        return ir.passes.PassResult(model, modified=False) if is_checked else remove(self, model)

    with mock.patch.object(RemoveUnusedNodesPass, "call", call):
        yield


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Hide the exporter's remarks on torchvision, on its own deprecations and on what is redone here."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "# (ONNX model has different number|The axis name)")
            warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
            warnings.filterwarnings("ignore", ".*(LeafSpec|_check_is_size)", FutureWarning)
            yield
    finally:
        logger.setLevel(level)


@contextmanager
def _open_recurrence() -> Iterator[None]:
    """Give LSTM and GRU an open length. The exporter does for its first trace, and fixes it in the second."""
    with register_lstm_while_loop_decomposition(), register_gru_while_loop_decomposition():
        for recurrent in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
            recurrent._dispatch_cache.clear()
        yield


def _run_exporter(
    module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any, opset: int | None
) -> tuple[ir.Model, ExportedProgram]:
    is_open = module.range_constraints if isinstance(module, ExportedProgram) else dynamic_shapes
    table = interpolation.translations() | size_arithmetic.translations() | squeezing.translations()
    try:
        with _open_recurrence() if is_open else nullcontext():
            exported: Any = torch.onnx.export(
                module,
                # Without keywords, the exporter takes a last argument that is a dict to be them.
                args if kwargs else (*args, {}),
                kwargs=kwargs,
                dynamic_shapes=dynamic_shapes,
                opset_version=opset,
                custom_translation_table=table,
                dynamo=True,
                optimize=False,
                verbose=False,
            )
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, ValidationError):
            raise cause from None
        raise ValidationError(
            f"PyTorch cannot export this {type(module).__name__}: {type(cause).__name__}: {cause}"
        ) from error
    model: ir.Model = exported.model
    if opset not in (None, model.opset_imports.get("", opset)):
        raise ValidationError(f"PyTorch cannot export this module at opset {opset}; leave `opset` out")
    InlinePass()(model)
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    return model, exported.exported_program


def _changed_state(program: ExportedProgram) -> set[str]:
    kinds = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
    return {repr(spec.target) for spec in program.graph_signature.output_specs if spec.kind in kinds}
