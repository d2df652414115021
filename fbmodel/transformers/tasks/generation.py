"""Generating text."""

from fbmodel.ir.model import Model
from fbmodel.transformers.decoders import Generation
from fbmodel.transformers.recipes import Recipe
from fbmodel.transformers.tasks.draft import Draft


def recipe(draft: Draft) -> Recipe:
    return Generation(draft.network, draft.describe_text()[1])


def check(draft: Draft, model: Model) -> None:
    pass
