"""Each task's family, and the check that ends every build."""

from collections.abc import Callable

from fbmodel.ir.model import Model
from fbmodel.text.settings import Task
from fbmodel.transformers.loading import quiet
from fbmodel.transformers.tasks import generation, images, sentences, spans, speech
from fbmodel.transformers.tasks.draft import Family, ModelDraft

FAMILIES: dict[Task, Family] = {
    Task.EMBEDDING: sentences,
    Task.CLASSIFICATION: sentences,
    Task.RANKING: sentences,
    Task.GENERATION: generation,
    Task.ENTITIES: spans,
    Task.QUESTIONS: spans,
    Task.IMAGE_CLASSIFICATION: images,
    Task.IMAGE_FEATURES: images,
    Task.SPEECH: speech,
}


def check_answers(draft: ModelDraft, model: Model, report: Callable[[str], None]) -> None:
    report("Checking its answers against the reference's")
    with quiet(), draft.checkpoint.failing_to("be checked against its reference"):
        FAMILIES[draft.task].check(draft, model)
