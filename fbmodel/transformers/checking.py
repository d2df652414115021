"""Hold a built model against PyTorch."""

from collections.abc import Collection, Iterator

import numpy as np
import torch

from fbmodel.errors import ValidationError
from fbmodel.ir.model import Model
from fbmodel.ir.tensors import identity_of
from fbmodel.options import DEFAULT_LIMITS
from fbmodel.passes.prune import needed_graph
from fbmodel.transformers.recipes import Recipe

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
            raise ValidationError(f"the graph leaves out {some(left_out)}, which PyTorch uses")

    def check_answers(self, model: Model, fused: bool) -> None:
        pairs = zip(self._recipe.answers(model, fused), self._expected, strict=True)
        for number, (ours, theirs) in enumerate(pairs, start=1):
            if ours.shape != theirs.shape:
                raise ValidationError(f"the graph gives the shape {ours.shape}, and PyTorch {theirs.shape}")
            gap, largest = np.abs(ours - theirs).max(), np.abs(theirs).max()
            if not gap <= _TOLERANCE * largest:
                raise ValidationError(
                    f"in trial {number} the graph differs from PyTorch by {gap:.3g}, "
                    f"in values up to {largest:.3g}"
                )


def some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:4]) + (f" and {len(names) - 4:,} more" if len(names) > 4 else "")


def _leaves_behind(result: torch.Tensor) -> Iterator[torch.Tensor]:
    seen, pending = set(), [result.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
