"""Find the conditions on sizes under which a trace holds, and the call that can check each."""

import itertools
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import onnx_ir as ir
import sympy
import torch
from sympy.logic.boolalg import Boolean
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.functions import FloorDiv, IsNonOverlappingAndDenseIndicator, Mod
from torch.utils._sympy.printers import PythonPrinter

from fbmodel.torch.assumptions import recorded_facts, shape_env, size_symbol, with_zero
from fbmodel.torch.calls import Call
from fbmodel.torch.dimensions import CheckedSize
from fbmodel.torch.exporting import FlatExport
from fbmodel.torch.guards import ALL_EQUAL, Rule, Source
from fbmodel.torch.size_ranges import MAX_SIZE, MIN_USUAL, Ranges, always_holds


def add_rules(root: Call, flat: FlatExport) -> None:
    """The root gets all that its inputs can tell, and a submodule what its own code has relied on."""
    if (env := shape_env(flat.program)) is not None and env.var_to_range:
        _Conditions(flat, env).add_to(root)


class _Conditions:
    def __init__(self, flat: FlatExport, env: Any) -> None:
        self._flat, self._env = flat, env
        self._placed: dict[sympy.Basic, str] = {}
        self._examples: dict[Any, Any] = {
            node.name: node.meta.get("val") for node in flat.program.graph.nodes
        }
        # Sizes with one name become one symbol, as they do in the graph's types.
        named = {size_symbol(symbol): size_symbol(str(name)) for symbol, name in flat.size_names.items()}
        self._symbols = {with_zero(s): with_zero(env.replace(s)).xreplace(named) for s in env.var_to_range}
        checked = (name for name in flat.size_names.values() if isinstance(name, CheckedSize))
        self._checked = {size_symbol(str(name)): name.sizes for name in checked}

    def add_to(self, root: Call) -> None:
        left = self._add_own(root, root)
        # Checked at the root too, they fail before any work and hold for every output.
        left |= {fact: where for fact, where in self._placed.items() if not free_unbacked_symbols(fact)}
        if not self._checked:
            bounds, ranges = self._bounds()
            left = {fact: where for fact, where in left.items() if not always_holds(fact, ranges)} | {
                fact: left.get(fact, "") for fact in (*bounds, *self._operators_facts(ranges))
            }
            root.rules += self._agreements(root)
        self._add(root, {f: where for f, where in left.items() if not _is_weaker(f, left)})

    def _add_own(self, call: Call, root: Call) -> dict[sympy.Basic, str]:
        """Returns the facts that the caller has to check, with the line that each comes from."""
        own = dict(self._assumed(call, root))
        for item in call.body:
            if isinstance(item, Call):
                own = self._add_own(item, root) | own
        return own if call is root else self._add(call, own)

    def _assumed(self, call: Call, root: Call) -> Iterator[tuple[sympy.Basic, str]]:
        found = [
            (assumption.fact, assumption.location)
            for assumption in self._flat.assumptions
            if assumption.env is self._env and assumption.moment in call.moments
        ]
        for node in call.body:
            if isinstance(node, ir.Node):
                found += [(sympy.Ne(size, 1), node.doc_string or "") for size in _sizes_not_squeezed(node)]
        if call is root:
            # Who asked is not on record, and PyTorch itself lets such a program take 0 and 1.
            found += [(fact, "") for fact in self._flat.given_facts if not always_holds(fact, {}, MIN_USUAL)]
        for fact, location in found:
            for part in self._parts(fact):
                if not always_holds(part, {}, least=1 if self._checked else 0) and self._passes_trials(part):
                    yield part, location

    def _parts(self, fact: sympy.Basic) -> list[sympy.Basic]:
        parts = sympy.And.make_args(fact.xreplace(self._symbols))
        # A graph has no strides to ask about.
        parts = [p for p in parts if p.free_symbols and not p.has(IsNonOverlappingAndDenseIndicator)]
        return sorted((part.canonical if part.is_Relational else part for part in parts), key=str)

    def _passes_trials(self, fact: sympy.Basic) -> bool:
        """Where a trial breaks a condition, its answer shows whether that matters."""
        if not (symbols := list(fact.free_symbols & self._checked.keys())):
            return True
        trials = itertools.product(*(map(sympy.Integer, self._checked[symbol]) for symbol in symbols))
        return all(fact.xreplace(dict(zip(symbols, sizes, strict=True))) != sympy.false for sizes in trials)

    def _bounds(self) -> tuple[list[sympy.Basic], Ranges]:
        """The ranges that were declared or found, as conditions and by symbol."""
        facts, ranges = [], dict[sympy.Symbol, tuple[int, int]]()
        for symbol, known in self._env.var_to_range.items():
            size = self._symbols[with_zero(symbol)]
            if not known.is_int or not size.is_nonnegative or free_unbacked_symbols(symbol):
                continue
            least, most = int(known.lower) if known.lower > MIN_USUAL else 0, int(min(known.upper, MAX_SIZE))
            facts += [size >= least, size <= most] if most < MAX_SIZE else [size >= least]
            before = ranges.get(size, (0, MAX_SIZE))
            ranges[size] = max(least, before[0]), min(most, before[1])
        return [part for fact in facts for part in self._parts(fact)], ranges

    def _operators_facts(self, ranges: Ranges) -> Iterator[sympy.Basic]:
        """An operator that has ruled out a special case takes its general way, which covers that too."""
        for fact in recorded_facts(self._env):
            for part in self._parts(fact):
                is_needed = not isinstance(part, sympy.Ne) and not always_holds(part, ranges, MIN_USUAL)
                if is_needed and not free_unbacked_symbols(fact):
                    yield part

    def _sizes(self, values: Iterable[ir.Value], call: Call) -> Iterator[tuple[sympy.Expr, Any, Source]]:
        """Each open size of the values: its formula, a symbol named for the user, and where it is found."""
        for value in values:
            example, name = self._examples.get(value.name, ()), call.arguments.get(value)
            is_tensor = isinstance(example, torch.Tensor)
            for axis, size in enumerate(example.shape) if is_tensor else [(None, example)]:
                if isinstance(size, torch.SymInt | torch.SymFloat) and size.node.expr.free_symbols:
                    formula = with_zero(size.node.expr).xreplace(self._symbols)
                    label = f"{name or value.name}.shape[{axis}]" if is_tensor else name or value.name
                    kind = {"integer" if isinstance(size, torch.SymInt) else "real": True}
                    yield formula, sympy.Symbol(label, **kind), Source(value, axis)

    def _agreements(self, root: Call) -> Iterator[Rule]:
        """The graph reads a size from any axis that has it, so all those must agree."""
        sizes = list(self._sizes(root.arguments, root))
        sources = {symbol: source for _, symbol, source in sizes}
        alike: dict[sympy.Expr, list[sympy.Symbol]] = {}
        for formula, symbol, _ in sizes:
            alike.setdefault(formula, []).append(symbol)
        for formula, symbols in alike.items():
            if len(symbols) > 1:
                text = " == ".join(map(str, symbols[:4])) + (" == ..." if symbols[4:] else "")
                yield Rule(text, ALL_EQUAL(*symbols), {symbol: sources[symbol] for symbol in symbols})
            # A size such as `2 * n` follows from the others, or else is at least even.
            others = [size for size in sizes if size[0] != formula]
            if not formula.is_Symbol:
                if (told := _in_terms_of(formula, others)) is not None:
                    condition = sympy.Eq(symbols[0], told)
                else:
                    offset, scaled = formula.as_coeff_Add()
                    condition = sympy.Eq(Mod(symbols[0] - offset, abs(scaled.as_coeff_Mul()[0])), 0)
                if condition.free_symbols:
                    yield _rule(condition, sources, "")

    def _add(self, call: Call, facts: dict[sympy.Basic, str]) -> dict[sympy.Basic, str]:
        """Returns the facts that the call's own values do not tell."""
        if not facts:
            return facts
        made = (value for node in call.nodes() for value in node.outputs)
        sizes = list(self._sizes(call.arguments, call))
        sizes += [size for size in self._sizes(made, call) if _is_of_data(size[0])]
        sources = {symbol: source for _, symbol, source in sizes}
        left = {}
        for fact, location in facts.items():
            condition = _in_terms_of(fact, sizes)
            if condition is None:
                left[fact] = location
            elif condition.free_symbols:
                call.rules.append(_rule(condition, sources, location))
                self._placed.setdefault(fact, location)
        return left


def _is_weaker(fact: sympy.Basic, others: Container[sympy.Basic]) -> bool:
    return isinstance(fact, sympy.Or) and any(
        getattr(part, "canonical", part) in others for part in fact.args
    )


def _is_of_data(formula: sympy.Expr) -> bool:
    return bool(formula.is_Symbol and free_unbacked_symbols(formula))


def _rule(condition: sympy.Basic, sources: Mapping[sympy.Symbol, Source], location: str) -> Rule:
    used = {symbol: source for symbol, source in sources.items() if symbol in condition.free_symbols}
    return Rule(PythonPrinter().doprint(condition), condition, used, location)


def _in_terms_of(fact: sympy.Basic, sizes: list[tuple[sympy.Expr, Any, Source]]) -> sympy.Basic | None:
    """None if these sizes do not tell. One such as `2 * n + 1` tells `n`."""
    unknown = fact.free_symbols
    for formula, symbol, _ in sorted(sizes, key=lambda size: (not size[0].is_Symbol, size[2].axis is None)):
        if not formula.free_symbols & fact.free_symbols:
            continue
        offset, scaled = formula.as_coeff_Add()
        factor, core = scaled.as_coeff_Mul()
        if factor == 1 or not formula.free_symbols & fact.subs(scaled, symbol).free_symbols:
            fact = fact.subs(scaled, symbol - offset)
        else:
            fact = fact.subs(core, FloorDiv(symbol - offset, factor))
            if isinstance(fact, Boolean):
                fact &= sympy.Eq(Mod(symbol - offset, abs(factor)), 0)
    return None if unknown & fact.free_symbols else fact


def _sizes_not_squeezed(node: ir.Node) -> list[sympy.Expr]:
    """What comes after a `squeeze` is traced as if no open size were 1, and PyTorch has no record of that."""
    origin: Any = node.meta.get("node")
    operator = getattr(getattr(origin, "target", None), "overloadpacket", None)
    if operator is not torch.ops.aten.squeeze or _is_only_returned(origin):
        return []
    tensor, chosen = origin.args[0], [*origin.args[1:], *origin.kwargs.values()]
    shape = tensor.meta["val"].shape
    axes = range(len(shape)) if not chosen else [chosen[0]] if isinstance(chosen[0], int) else chosen[0]
    return [with_zero(shape[a].node.expr) for a in axes if shape and isinstance(shape[a], torch.SymInt)]


def _is_only_returned(node: torch.fx.Node) -> bool:
    copy = torch.ops.aten.clone.default
    return all(
        user.op == "output" or (user.target is copy and _is_only_returned(user)) for user in node.users
    )
