"""Trace a second time where that may spare a graph a needless condition on the size 1."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from fbmodel.torch.aliasing import relied_on_copies
from fbmodel.torch.assumptions import Assumptions, example_inputs, recorded_facts, shape_env, with_zero
from fbmodel.torch.size_ranges import MIN_USUAL, always_holds
from fbmodel.torch.snapshots import CallRecorder

_VIEWS = {getattr(torch.ops.aten, name) for name in ("alias", "expand", "slice", "view")}


@contextlib.contextmanager
def retracing(assumptions: Assumptions, recorder: CallRecorder) -> Iterator[None]:
    """Inside the exporter, so that each trace has its settings and none is translated in vain."""
    export = torch.export.export

    def traced(module: Any, args: Any, kwargs: Any = None, **options: Any) -> ExportedProgram:
        def attempt(example: Any) -> ExportedProgram | None:
            with contextlib.suppress(Exception):  # The first trace then stands, with its conditions.
                return export(module, *example, **options)
            return None

        example = args, kwargs
        program, seen = export(module, *example, **options), (recorder.events, recorder.dropped)
        if (larger := _enlarged(example, program, assumptions)) and (again := attempt(larger)):
            example, program, seen = larger, again, (recorder.events, recorder.dropped)
        _drop_needless_assumptions(program, assumptions, lambda: attempt(example))
        assumptions.made += relied_on_copies(program)
        recorder.events, recorder.dropped = seen
        return program

    with mock.patch.object(torch.export, "export", traced):
        yield


def _enlarged(example: Any, program: ExportedProgram, assumptions: Assumptions) -> Any:
    """The example with 2 for each open size that only an operator has tied to 1. None if there is none."""
    if (env := shape_env(program)) is None:
        return None
    facts = (fact.canonical for fact in recorded_facts(env) if isinstance(fact, sympy.Eq))
    tied = {fact.lhs: sympy.Integer(2) for fact in facts if fact.lhs.is_Symbol and fact.rhs == 1}
    if not tied or any(d.fact.xreplace(tied) == sympy.false for d in assumptions.made if d.env is env):
        return None
    tied_sizes = {with_zero(env.replace(s)) for s in env.var_to_range if with_zero(s) in tied}
    given, nesting = pytree.tree_flatten(example)
    for index, traced in enumerate(example_inputs(program)):
        for axis, size in enumerate(getattr(traced, "shape", ())):
            if isinstance(size, torch.SymInt) and with_zero(size.node.expr) in tied_sizes:
                given[index] = torch.cat([given[index]] * 2, axis)
    return pytree.tree_unflatten(given, nesting)


def _drop_needless_assumptions(
    program: ExportedProgram, assumptions: Assumptions, attempt: Callable[[], ExportedProgram | None]
) -> None:
    """Code such as `length > 1 and mask is None` asks about 1, and may do the same whatever the answer."""
    env, by_size = shape_env(program), dict[sympy.Expr, set[tuple[sympy.Basic, str]]]()
    sizes = {with_zero(symbol): env.replace(symbol) for symbol in env.var_to_range} if env else {}
    for fact, _, _, location in (assumption for assumption in assumptions.made if assumption.env is env):
        symbol, *others = fact.free_symbols
        excludes_one = location and not others and fact.subs(symbol, 1) == sympy.false
        if excludes_one and always_holds(fact, {}, MIN_USUAL):
            by_size.setdefault(sizes.get(symbol, symbol), set()).add((fact, location))
    for size, questions in by_size.items():
        assumptions.denied = questions
        other, assumptions.denied = attempt(), set()
        if other is not None and _are_alike(program, other, size):
            assumptions.made[:] = (d for d in assumptions.made if (d.fact, d.location) not in questions)


def _are_alike(one: ExportedProgram, other: ExportedProgram, size: sympy.Expr) -> bool:
    """Whether the two do the same where `size` is 1."""

    def is_same(a: Any, b: Any) -> bool:
        return a is b or (type(a) is type(b) is torch.Tensor and a.dtype == b.dtype and torch.equal(a, b))

    return _steps(one.graph_module, size) == _steps(other.graph_module, size) and all(
        is_same(constant, other.constants.get(name)) for name, constant in one.constants.items()
    )


def _steps(module: torch.fx.GraphModule, size: sympy.Expr) -> list[object]:
    """The operations on tensors where `size` is 1, less the views that then change nothing."""

    def at_one(number: Any) -> Any:
        is_symbolic = isinstance(number, torch.types.py_sym_types)
        return number.node.expr.xreplace({size: sympy.Integer(1)}) if is_symbolic else number

    def shape(node: Any) -> list[Any]:
        return list(map(at_one, node.meta["val"].shape))

    steps: list[object] = []
    known: dict[torch.fx.Node, Any] = {}
    for node in module.graph.nodes:
        example, operator = node.meta.get("val"), getattr(node.target, "overloadpacket", None)
        if isinstance(example, torch.types.py_sym_types) and not free_unbacked_symbols(example):
            known[node] = at_one(example)
        elif operator in _VIEWS and shape(node) == shape(node.args[0]):
            known[node] = known[node.args[0]]
        elif operator is not torch.ops.aten._assert_scalar:
            known[node] = f"%{len(steps)}"
            nested = getattr(module, node.target, None) if node.op == "get_attr" else None
            arguments = torch.fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            parts = nested.modules() if isinstance(nested, torch.nn.Module) else ()
            steps.append((str(node.target), repr(arguments), [getattr(p, "code", None) for p in parts]))
    return steps
