"""Hold a tagger's entities against those of transformers' pipeline."""

import math
from typing import Any

from fbmodel.ir.model import Model
from fbmodel.text.entities import MOST_OVERLAP
from fbmodel.transformers.tasks.draft import Draft
from fbmodel.transformers.tasks.spans.sides import TOLERANCE, Sides


def check_entities(draft: Draft, model: Model) -> None:
    # It takes a second to import, which other builds need not pay.
    from transformers import TokenClassificationPipeline

    sides = Sides(draft, model)
    tokenizer, texts = sides.tokenizer, sides.texts()
    marks_words = getattr(tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None)
    options = {
        "aggregation_strategy": "first" if marks_words else "simple",
        "stride": min(MOST_OVERLAP, (sides.limit - tokenizer.num_special_tokens_to_add()) // 2),
    }

    class Pipeline(TokenClassificationPipeline):
        def gather_pre_entities(self, text: str, ids: Any, scores: Any, offsets: Any, *rest: Any, **more: Any) -> Any:  # type: ignore[override]
            offsets = sides.as_in_the_whole(text, offsets)
            return super().gather_pre_entities(text, ids, scores, offsets, *rest, **more)

    with sides.pipeline(Pipeline) as pipeline:
        for text, entities in zip(texts, sides.ours.entities(texts), strict=True):
            ours = [entity[:4] for entity in entities]
            theirs = [
                (found["entity_group"], found["start"], found["end"], float(found["score"]))
                for found in pipeline(text, **options)
            ]
            for place in range(max(len(ours), len(theirs))):
                first, second = ours[place : place + 1], theirs[place : place + 1]
                if not (first and second and _is_same(*first, *second)):
                    raise draft.differs("transformers' pipeline", text, ours[place:], theirs[place:])


def _is_same(ours: tuple[Any, ...], theirs: tuple[Any, ...]) -> bool:
    return ours[:3] == theirs[:3] and math.isclose(ours[3], theirs[3], abs_tol=TOLERANCE)
