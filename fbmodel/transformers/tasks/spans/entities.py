"""Hold a tagger's entities against those of transformers' pipeline."""

import itertools
import math
from typing import Any

from fbmodel.ir.model import Model
from fbmodel.text.entities import MOST_OVERLAP
from fbmodel.torch.preparation import replaced
from fbmodel.transformers.tasks.draft import ModelDraft
from fbmodel.transformers.tasks.spans.comparison import TOLERANCE, Comparison


def check_entities(draft: ModelDraft, model: Model) -> None:
    comparison = Comparison(draft, model)
    tokenizer, texts = comparison.tokenizer, comparison.texts()
    marks_words = getattr(tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None)
    options = {
        "aggregation_strategy": "first" if marks_words else "simple",
        "stride": min(MOST_OVERLAP, (comparison.limit - tokenizer.num_special_tokens_to_add()) // 2),
    }

    def gather(text: str, ids: Any, scores: Any, offsets: Any, *rest: Any, **more: Any) -> Any:
        offsets = comparison.offsets_in_whole_text(text, offsets)
        return type(pipeline).gather_pre_entities(pipeline, text, ids, scores, offsets, *rest, **more)

    with (
        comparison.pipeline("TokenClassificationPipeline") as pipeline,
        replaced(pipeline, gather_pre_entities=gather),
    ):
        for text, entities in zip(texts, comparison.ours.entities(texts), strict=True):
            ours = [entity[:4] for entity in entities]
            theirs = [
                (found["entity_group"], found["start"], found["end"], float(found["score"]))
                for found in pipeline(text, **options)
            ]
            for place, (a, b) in enumerate(itertools.zip_longest(ours, theirs)):
                if not (a and b and a[:3] == b[:3] and math.isclose(a[3], b[3], abs_tol=TOLERANCE)):
                    raise draft.differs("transformers' pipeline", text, ours[place:], theirs[place:])
