"""Named entities, extractive questions, and zero-shot labels."""

from fbmodel.ir.model import Model
from fbmodel.text.settings import Task
from fbmodel.transformers.tasks.draft import Draft
from fbmodel.transformers.tasks.spans.entities import check_entities
from fbmodel.transformers.tasks.spans.questions import check_questions
from fbmodel.transformers.tasks.spans.tracing import recipe
from fbmodel.transformers.tasks.spans.zero_shot import check_zero_shot

__all__ = ["check", "check_zero_shot", "recipe"]


def check(draft: Draft, model: Model) -> None:
    (check_entities if draft.task is Task.ENTITIES else check_questions)(draft, model)
