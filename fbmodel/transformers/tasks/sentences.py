"""Embedding, classifying and ranking texts."""

from fbmodel.errors import ValidationError
from fbmodel.ir.model import Model
from fbmodel.text.settings import Task
from fbmodel.transformers import describing, encoders, stages
from fbmodel.transformers.recipes import Recipe
from fbmodel.transformers.tasks.draft import Draft


def recipe(draft: Draft) -> Recipe:
    checkpoint, task, network, metadata, _ = draft
    if task is not Task.EMBEDDING:
        stages.refuse_stages(checkpoint)
        metadata["labels"] = describing.labels(network.config)
    if task is Task.RANKING and (count := network.config.num_labels) != 1:
        raise ValidationError(f"{checkpoint.name}: has {count} labels, and {task} needs one")
    tokenizer, tokens = draft.describe_text()
    if task is Task.EMBEDDING:
        return encoders.for_embedding(
            network, stages.load_stages(checkpoint), tokens, tokenizer.model_input_names
        )
    return encoders.for_classification(network, tokens, tokenizer.model_input_names)


def check(draft: Draft, model: Model) -> None:
    pass
