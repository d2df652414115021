"""Embedding, classifying and ranking texts."""

from fbmodel.errors import ValidationError
from fbmodel.ir.model import Model
from fbmodel.text.settings import Task
from fbmodel.transformers import encoders, sentence_keys, sentence_stages, text_metadata
from fbmodel.transformers.keys import KnownKeys
from fbmodel.transformers.recipes import Recipe
from fbmodel.transformers.sentence_files import SentenceFiles
from fbmodel.transformers.tasks.draft import ModelDraft
from fbmodel.transformers.tasks.sentences import checking
from fbmodel.transformers.tasks.spans.zero_shot import check_zero_shot


def recipe(draft: ModelDraft) -> Recipe:
    checkpoint, task, config = draft.checkpoint, draft.task, draft.network.config
    (files := SentenceFiles(checkpoint, task)).check()
    later = sentence_stages.load_stages(checkpoint, task)
    if task is not Task.EMBEDDING:
        _check_config(draft)
        if later and config.num_labels != (count := sentence_stages.score_count(later)):
            config.num_labels = count
            draft.assets["config.json"] = config.to_json_string().encode()
        draft.metadata["labels"] = text_metadata.labels(config)
    if task is Task.RANKING and config.num_labels != 1:
        raise ValidationError(f"{checkpoint.name}: has {config.num_labels} labels, and {task} needs one")
    _, tokens = draft.describe_text()
    if task is not Task.EMBEDDING and not later:
        return encoders.for_classification(draft.network, tokens)
    result = "embeddings" if task is Task.EMBEDDING else "logits"
    return encoders.for_stages(draft.network, files.output, later, result, tokens)


def check(draft: ModelDraft, model: Model) -> None:
    checking.check(draft, model)
    check_zero_shot(draft, model)


def _check_config(draft: ModelDraft) -> None:
    config, name = draft.network.config.to_dict(), draft.checkpoint.name
    sentence_keys.CONFIG.check(
        {key: config.get(key) for key in sentence_keys.CONFIG.neutral}, name, "config.json"
    )
    place = "config.json, under sentence_transformers,"
    sentence_keys.CONFIG_OF_RANKER.check(config.get("sentence_transformers") or {}, name, place)
    for key in sentence_keys.BY_PIPELINE:
        for pipeline in sentence_keys.PIPELINES:
            own = (config.get(key) or {}).get(pipeline) or {}
            KnownKeys().check(own, name, f"config.json, under {key} for {pipeline},")
