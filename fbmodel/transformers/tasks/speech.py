"""speech."""

from fbmodel.ir.model import Model
from fbmodel.transformers.recipes import Recipe
from fbmodel.transformers.tasks.draft import Draft


def recipe(draft: Draft) -> Recipe:
    raise NotImplementedError


def check(draft: Draft, model: Model) -> None:
    pass
