"""Record what the traced code assumes of a size, as in `if x.shape[0] > 8`.

PyTorch keeps such facts too, but not who asked, and not those that it thinks it knows: that no size is 0, or
that a batch is not 1 because some operator has asked before, only to choose a layout.
"""

import functools
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

from fbmodel.ir.builder import relative_location
from fbmodel.torch.snapshots import CallRecorder

_TORCH = os.path.dirname(torch.__file__) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TRACED_PROGRAM = "<eval_with_key>"
_PASSED_THROUGH = {__name__, "torch", "typing_extensions", "warnings"} | {
    f"torch.fx.experimental.{name}" for name in ("sym_node", "symbolic_shapes", "recording")
}
# The strict tracer does not run the model's code. These take its branches, and do its arithmetic.
_STRICT_BRANCH, _STRICT_CALL = "evaluate_expr", "run_node"
_COMPARISONS = {name: getattr(sympy, name.title()) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


class Assumption(NamedTuple):
    """`moment` is the number of calls' starts and ends before it."""

    fact: sympy.Basic
    env: ShapeEnv
    moment: int
    location: str


@dataclass
class Assumptions:
    """The model's code is told the opposite of each fact in `denied`, at its location."""

    made: list[Assumption] = field(default_factory=list)
    denied: set[tuple[sympy.Basic, str]] = field(default_factory=set)


def with_zero(expression: sympy.Basic) -> sympy.Basic:
    """The same over sizes that may be 0. PyTorch's are positive, so that sympy simplifies more."""
    positive = (symbol for symbol in expression.free_symbols if symbol.is_positive and symbol.is_integer)
    return expression.xreplace({symbol: size_symbol(symbol.name) for symbol in positive})


def size_symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, nonnegative=True)


def shape_env(program: ExportedProgram) -> ShapeEnv | None:
    mode = torch._guards.detect_fake_mode([node.meta.get("val") for node in program.graph.nodes])
    return mode.shape_env if mode else None


def recorded_facts(env: ShapeEnv) -> list[sympy.Basic]:
    """What PyTorch has noted, other than each size's range."""
    deferred = (entry for entries in env.deferred_runtime_asserts.values() for entry in entries)
    return [with_zero(guard.expr) for guard in env.guards] + [with_zero(entry.expr) for entry in deferred]


def example_inputs(program: ExportedProgram) -> list[Any]:
    """The leaves of the arguments, with symbolic sizes."""
    pairs = zip(program.graph_signature.input_specs, program.graph.nodes, strict=False)
    return [node.meta.get("val") for spec, node in pairs if spec.kind is InputKind.USER_INPUT]


def given_facts(program: ExportedProgram) -> list[sympy.Basic]:
    """What a program relies on. One that was loaded from a file has some of that only as code."""
    if (env := shape_env(program)) is None:
        return []
    if program._guards_code and not env.guards and (check := getattr(program.module(), "_guards_fn", None)):
        check(*example_inputs(program))
    return recorded_facts(env)


@contextmanager
def recording_assumptions(recorder: CallRecorder | None) -> Iterator[Assumptions]:
    """Those of the model's own code, and each size that an operator turns into a plain number."""
    assumptions = Assumptions()

    def note(env: ShapeEnv, fact: sympy.Basic, location: str | None) -> None:
        if location is not None and fact.free_symbols:
            assumptions.made.append(Assumption(fact, env, len(recorder.events) if recorder else 0, location))

    def evaluate(original: Any, env: ShapeEnv, question: Any, *args: Any, **kwargs: Any) -> Any:
        answer = original(env, question, *args, **kwargs)
        if getattr(question, "free_symbols", None) and not free_unbacked_symbols(question):
            if answer not in (sympy.true, sympy.false):
                note(env, sympy.Eq(with_zero(question), answer), _asking_line(_STRICT_BRANCH) or "")
            elif (location := _asking_line(_STRICT_BRANCH)) is not None:
                note(env, fact := with_zero(question if answer else sympy.Not(question)), location)
                if (fact, location) in assumptions.denied:
                    return sympy.Not(answer)
        return answer

    def check(original: Any, env: ShapeEnv, fact: Any, *args: Any, **kwargs: Any) -> Any:
        if (location := _asking_line(_STRICT_CALL)) is not None:
            note(env, fact_checked := with_zero(sympy.sympify(fact)), location)
            if (fact_checked, location) in assumptions.denied:
                return False
        return original(env, fact, *args, **kwargs)

    def compare(relation: Any, original: Any, left: Any, right: Any) -> Any:
        result = original(left, right)
        if (answer := result.expr) in (sympy.true, sympy.false) and (
            location := _asking_line(_STRICT_CALL)
        ) is not None:
            question = relation(with_zero(left.expr), with_zero(right.expr))
            note(left.shape_env, question if answer else sympy.Not(question), location)
        elif assumptions.denied and assumptions.denied & {
            (with_zero(fact), _asking_line(_STRICT_CALL)) for fact in (answer, sympy.Not(answer))
        }:
            return left.wrap_bool(result.bool_())  # A plain False, which `and` may hand to an operator.
        return result

    wrappers: list[tuple[type, str, Any]] = [
        (ShapeEnv, "evaluate_expr", evaluate),
        (ShapeEnv, "guard_or_defer_runtime_assert", check),
        *((SymNode, name, functools.partial(compare, relation)) for name, relation in _COMPARISONS.items()),
    ]
    with ExitStack() as stack:
        for owner, name, wrapper in wrappers:
            stack.enter_context(mock.patch.object(owner, name, _around(getattr(owner, name), wrapper)))
        yield assumptions


def _around(original: Any, wrapper: Any) -> Any:
    return lambda *args, **kwargs: wrapper(original, *args, **kwargs)


def _asking_line(strict_function: str) -> str | None:
    """The line of the model that asks, or None if one of PyTorch's operators or layers does."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in _PASSED_THROUGH:
        frame = frame.f_back
    code = frame.f_code
    is_own = not code.co_filename.startswith((_TORCH, _PACKAGE, _TRACED_PROGRAM))
    if not (is_own or code.co_name == strict_function):
        return None
    if any(caller.f_globals.get("__name__") == "torch._ops" for caller, _ in traceback.walk_stack(frame)):
        return None
    return relative_location(code.co_filename, frame.f_lineno) if is_own else ""
