"""Hold a file's answers against a search of every span, on the windows of transformers' tokenizer.

transformers has had no pipeline for questions since its version 5, so this follows that of version 4.
"""

import math
from collections.abc import Iterator

from fbmodel.ir.model import Model
from fbmodel.text.questions import CANDIDATES, LONGEST_ANSWER
from fbmodel.text.spans import Answer
from fbmodel.transformers.tasks.draft import ModelDraft
from fbmodel.transformers.tasks.spans.comparison import TOLERANCE, Comparison

# Short, since a window may have few tokens, and a token may be one byte.
_QUESTION = "Who?"


def check_questions(draft: ModelDraft, model: Model) -> None:
    comparison = Comparison(draft, model)
    for context in comparison.texts():
        ours, found = comparison.ours.answer(_QUESTION, context), dict[str, Answer]()
        for start, end, score in _candidates(comparison, context):
            text = context[start:end]
            earlier = found.setdefault(text.lower(), Answer(text, start, end, 0))
            found[text.lower()] = earlier._replace(score=earlier.score + score)
        best, same = max(found.values(), key=lambda answer: answer.score), found.get(ours.text.lower())
        # Any that ties with the best will do.
        if not (
            same
            and ours[:3] == same[:3]
            and all(math.isclose(ours.score, other.score, rel_tol=TOLERANCE) for other in (same, best))
        ):
            raise draft.differs("a search with transformers' tokenizer", (_QUESTION, context), ours, best)


def _candidates(comparison: Comparison, context: str) -> Iterator[tuple[int, int, float]]:
    """The likeliest spans of each window, widened to whole words."""
    tokenizer, limit = comparison.tokenizer, comparison.limit
    part = int(tokenizer.padding_side == "right")
    room = limit - len(tokenizer.tokenize(_QUESTION)) - tokenizer.num_special_tokens_to_add(pair=True)
    windows = tokenizer(
        *((_QUESTION, context) if part else (context, _QUESTION)),
        truncation="only_second" if part else "only_first",
        max_length=limit,
        stride=min(limit // 2, room * 7 // 8),
        return_overflowing_tokens=True,
    )
    for number, window in enumerate(windows.encodings):
        outputs = comparison.forward(
            **{name: [windows[name][number]] for name in tokenizer.model_input_names}
        )
        inside = [place for place, sequence in enumerate(window.sequence_ids) if sequence == part]
        allowed = {*inside, *(place for place, n in enumerate(window.ids) if n == tokenizer.cls_token_id)}
        starts, ends = (
            dict(zip(allowed, outputs[name][0, list(allowed)].double().softmax(0).tolist(), strict=True))
            for name in ("start_logits", "end_logits")
        )
        spans = [(first, last) for first in inside for last in inside if 0 <= last - first < LONGEST_ANSWER]
        spans.sort(key=lambda span: -starts[span[0]] * ends[span[1]])
        offsets, words = comparison.offsets_in_whole_text(context, window.offsets), window.word_ids
        for first, last in spans[:CANDIDATES]:
            covered = [place for place in inside if words[first] <= words[place] <= words[last]]
            yield offsets[covered[0]][0], offsets[covered[-1]][1], starts[first] * ends[last]
