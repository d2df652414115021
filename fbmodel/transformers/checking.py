"""Hold a built model against PyTorch."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fbmodel.errors import ValidationError
from fbmodel.ir.model import Model
from fbmodel.ir.tensors import identity_of
from fbmodel.options import DEFAULT_LIMITS
from fbmodel.passes.prune import needed_graph
from fbmodel.transformers.recipes import Recipe
from fbmodel.wording import listed

# Of the largest output. Another order of summing stays well within it.
_TOLERANCE = 2e-4


class Reference:
    """What PyTorch answers in float32, and the weights that it needs for that."""

    def __init__(self, network: torch.nn.Module, recipe: Recipe) -> None:
        self._recipe = recipe
        # Nothing is differentiated, so nothing needs to be saved for that.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda _: None, torch.empty):
            first = recipe.expected(recipe.trials[0])
        used = set(map(id, _leaves_behind(first)))
        self.used = [name for name, p in network.named_parameters(remove_duplicate=False) if id(p) in used]
        with torch.no_grad():
            answers = first.detach(), *map(recipe.expected, recipe.trials[1:])
        self._expected = [answer.numpy() for answer in answers]
        if not all(np.isfinite(answer).all() for answer in self._expected):
            raise ValidationError("PyTorch itself gives numbers that are not finite")

    def check_weights(self, model: Model) -> None:
        assert model.module is not None
        graphs = (needed_graph(model, method, None, DEFAULT_LIMITS) for method in model.module.methods)
        slots = {bound.slot for graph in graphs for nested in graph.walk() for bound in nested.initializers}
        read = {identity_of(model.tensors.entry(slot)) for slot in slots if slot}
        if left_out := [name for name in self.used if identity_of(model.tensors.entry(name)) not in read]:
            raise ValidationError(f"the graph leaves out {listed(sorted(left_out))}, which PyTorch uses")

    def check_answers(self, model: Model, fused: bool) -> None:
        pairs = zip(self._recipe.answers(model, fused), self._expected, strict=True)
        for number, (ours, theirs) in enumerate(pairs, start=1):
            if found := difference(ours, theirs, _TOLERANCE, 0):
                gap = ", and PyTorch ".join(found)
                raise ValidationError(f"in trial {number} the graph differs from PyTorch: it gives {gap}")


def _leaves_behind(result: torch.Tensor) -> Iterator[torch.Tensor]:
    seen, pending = set(), [result.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def are_close(ours: NDArray[Any], theirs: NDArray[Any], rtol: float = _TOLERANCE, atol: float = 0) -> bool:
    """`rtol` is relative to the largest of their numbers."""
    allowed = max(rtol * np.abs(theirs).max(), atol)
    return ours.shape == theirs.shape and bool(np.abs(ours - theirs).max() <= allowed)


def difference(ours: NDArray[Any], theirs: NDArray[Any], rtol: float, atol: float) -> tuple[str, str] | None:
    """What each side has where the two differ most, unless they are close."""
    if are_close(ours, theirs, rtol, atol):
        return None
    if ours.shape != theirs.shape:
        return f"the shape {ours.shape}", str(theirs.shape)
    worst = np.abs(ours - theirs).argmax()
    return f"{ours.flat[worst]:.5g} at place {worst}", f"{theirs.flat[worst]:.5g}"
