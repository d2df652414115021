"""Tell whether a condition on sizes can ever fail."""

from collections.abc import Mapping

import sympy
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

# No size reaches this. Slices use larger numbers for "to the end".
MAX_SIZE = 2**48
# Operators ask about 0 and 1 to skip work or to choose a layout, and what they do otherwise is right for all.
MIN_USUAL = 2

Ranges = Mapping[sympy.Symbol, tuple[int, int]]


def always_holds(fact: sympy.Basic, ranges: Ranges, least: int = 0) -> bool:
    """Whether the fact is sure to hold for sizes that are within their `ranges`, and at least `least`."""
    known = {}
    for symbol in fact.free_symbols:
        lower, upper = ranges.get(symbol, (0, MAX_SIZE))
        if symbol.is_nonnegative:
            known[symbol] = ValueRanges(min(max(lower, least), upper), upper)
    shifted = fact.xreplace({symbol: symbol + bounds.lower for symbol, bounds in known.items()})
    if shifted.is_Relational:
        shifted = shifted.func(sympy.expand(shifted.lhs - shifted.rhs), 0)
    if shifted == sympy.true:
        return True
    try:
        return bool(bound_sympy(fact, known).lower == sympy.true)
    except (AssertionError, AttributeError, KeyError, NotImplementedError):  # It lacks some functions.
        return False
