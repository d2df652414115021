"""Find where a trace relies on a copy that PyTorch would not make at the size 1.

`x.T.contiguous()` of one row is `x`'s own memory, so a change in place to either then shows in the other.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols
from torch.utils import _pytree as pytree

from fbmodel.torch.assumptions import Assumption, shape_env, with_zero
from fbmodel.torch.structure import written_arguments

_COPY_IF_NEEDED = {
    getattr(torch.ops.aten, name) for name in ("contiguous", "flatten", "ravel", "reshape", "reshape_as")
}


def relied_on_copies(program: ExportedProgram) -> Iterator[Assumption]:
    """The program must be as traced, with its changes in place."""
    nodes = list(program.graph.nodes)
    written = (written_arguments(node.target, node.args, node.kwargs) for node in nodes)
    changes = [(place, _memory(changed)) for place, changed in enumerate(written) if changed]
    if not changes or (env := shape_env(program)) is None:
        return
    last_read = {
        memory: place for place, node in enumerate(nodes) for memory in _memory(node.all_input_nodes)
    }
    for start, node in enumerate(nodes):
        if getattr(node.target, "overloadpacket", None) not in _COPY_IF_NEEDED:
            continue
        both = _memory([node, node.args[0]])
        if any(
            place > start and changed & both and last_read.get(other, 0) > place
            for place, changed in changes
            for other in both - changed
        ):
            for ones in _sizes_without_copy(node, env):
                yield Assumption(sympy.Or(*(sympy.Ne(with_zero(size), 1) for size in ones)), env, 0, "")


def _memory(nodes: list[Any]) -> set[torch.UntypedStorage]:
    examples = (node.meta.get("val") for node in pytree.tree_leaves(nodes) if isinstance(node, Node))
    tensors = (e for e in examples if isinstance(e, torch.Tensor) and e.layout is torch.strided)
    return {tensor.untyped_storage() for tensor in tensors}


def _sizes_without_copy(node: Node, env: Any) -> list[set[sympy.Symbol]]:
    """The least sets of open sizes that make the result a view when all in the set are 1."""
    given = torch.fx.node.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
    parts = [p for p in pytree.tree_leaves(given) if isinstance(p, torch.Tensor | torch.SymInt)]
    if free_unbacked_symbols(parts):
        return []
    symbols, found = sorted(free_symbols(parts), key=str), list[set[sympy.Symbol]]()
    for count in range(1, len(symbols) + 1):
        for ones in map(set, itertools.combinations(symbols, count)):
            sizes = env.backed_var_to_val | dict.fromkeys(ones, sympy.Integer(1))
            if not any(fewer <= ones for fewer in found) and _is_view(node.target, given, sizes):
                found.append(ones)
    return found


def _is_view(operator: Any, given: Any, sizes: dict[sympy.Symbol, sympy.Integer]) -> bool:
    def fixed(part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            return torch.empty_strided([*map(fixed, part.shape)], [*map(fixed, part.stride())], device="meta")
        return int(part.node.expr.xreplace(sizes)) if isinstance(part, torch.SymInt) else part

    try:
        args, kwargs = pytree.tree_map(fixed, given)
        result = operator(*args, **kwargs)
    except (RuntimeError, ZeroDivisionError):  # The model does not run at these sizes.
        return False
    return result.untyped_storage() is args[0].untyped_storage()
