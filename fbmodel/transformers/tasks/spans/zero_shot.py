"""Hold an entailment model's zero-shot labels against those of transformers' pipeline."""

from typing import Any

from fbmodel.ir.model import Model
from fbmodel.text.zero_shot import entailment_of
from fbmodel.torch.preparation import replaced
from fbmodel.transformers.tasks.draft import ModelDraft
from fbmodel.transformers.tasks.spans.comparison import TOLERANCE, Comparison

# In lower case, since sentence-transformers' settings may ask for that, and the pipeline never reads them.
_LABELS, _TEMPLATE = ["food", "law"], "on {}."
_PIPELINE = "ZeroShotClassificationPipeline"


def check_zero_shot(draft: ModelDraft, model: Model) -> None:
    """Does nothing for a classifier that has no class for entailment."""
    classes, config = draft.metadata.get("labels", ()), draft.network.config
    if entailment_of(classes) is None or len(classes) < 2:
        return
    comparison, numbers = Comparison(draft, model), config.label2id or {}
    if entailment_of(list(numbers)) is None:
        # Many checkpoints name their classes only in id2label. The pipeline would guess the last one.
        numbers = {name: number for number, name in enumerate(classes)}
    # Some write the numbers as text, on which the pipeline would fail.
    numbers = {name: int(number) for name, number in numbers.items()}
    *_, spelled, long = (text.lower() for text in comparison.texts())
    with replaced(config, label2id=numbers), comparison.pipeline(_PIPELINE) as pipeline:
        for text in (spelled, long):
            for multi_label in (False, True):
                options: dict[str, Any] = {"hypothesis_template": _TEMPLATE, "multi_label": multi_label}
                [ours] = comparison.ours.classify([text], labels=_LABELS, **options)
                found = pipeline(text, candidate_labels=_LABELS, **options)
                theirs = dict(zip(found["labels"], found["scores"], strict=True))
                draft.compare_labels("transformers' zero-shot pipeline", text, ours, theirs, TOLERANCE)
