"""Named entities and extractive questions: models that give numbers for each token."""

from fbmodel.errors import UnsupportedFormatError
from fbmodel.ir.model import Model
from fbmodel.text.questions import OUTPUTS
from fbmodel.text.settings import Task
from fbmodel.transformers import encoders, sentence_stages, text_metadata
from fbmodel.transformers.recipes import Recipe
from fbmodel.transformers.tasks.draft import ModelDraft
from fbmodel.transformers.tasks.spans.entities import check_entities
from fbmodel.transformers.tasks.spans.questions import check_questions


def recipe(draft: ModelDraft) -> Recipe:
    checkpoint, network = draft.checkpoint, draft.network
    sentence_stages.refuse_stages(checkpoint)
    if draft.task in (getattr(network.config, "custom_pipelines", None) or ()):
        raise UnsupportedFormatError(
            f"{checkpoint.name}: config.json has 'custom_pipelines' for {draft.task}, and no code of a "
            "checkpoint is ever run; to answer as transformers' own pipeline, remove it from a copy"
        )
    tokenizer, tokens = draft.describe_text()
    if not tokenizer.is_fast:
        raise UnsupportedFormatError(
            f"{checkpoint.name}: its {type(tokenizer).__name__} cannot tell where in a text a token is, "
            f"which {draft.task} needs; save a tokenizer.json into its folder"
        )
    if draft.task is Task.ENTITIES:
        draft.metadata["labels"] = text_metadata.labels(network.config)
    else:
        draft.metadata["text.context_first"] = tokenizer.padding_side == "left"
        if tokenizer.cls_token_id is not None:
            draft.metadata["text.no_answer_id"] = tokenizer.cls_token_id
    outputs = ("logits",) if draft.task is Task.ENTITIES else OUTPUTS
    return encoders.for_each_token(network, outputs, tokens)


def check(draft: ModelDraft, model: Model) -> None:
    (check_entities if draft.task is Task.ENTITIES else check_questions)(draft, model)
