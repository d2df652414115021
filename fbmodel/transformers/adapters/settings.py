"""What an adapter changes besides weights: the config, the tokenizer, the template and the settings."""

import json
from typing import Any

import transformers

from fbmodel.formats.safetensors.built.settings import as_json, json_asset
from fbmodel.formats.safetensors.built.stages import NETWORK, PIPELINE
from fbmodel.ir.model import Model
from fbmodel.passes.merging import ADAPTER
from fbmodel.text.settings import Task
from fbmodel.transformers.adapters.applying import Applied
from fbmodel.transformers.adapters.folders import TEMPLATES, own_files
from fbmodel.transformers.adapters.reading import Adapter
from fbmodel.transformers.checkpoint import Checkpoint
from fbmodel.transformers.loading import weightless_network
from fbmodel.transformers.sentence_files import SentenceFiles, listed_stages, network_json
from fbmodel.transformers.sentence_settings import activation_settings, forget_activation
from fbmodel.transformers.tasks.draft import ModelDraft
from fbmodel.transformers.tasks.families import FAMILIES
from fbmodel.transformers.timm_config import TIMM_TYPE

# A family leaves these out where they do not apply.
_OPTIONAL = "text.messages", "text.role_lengths", "text.control_tokens", "text.no_answer_id"


def described(adapter: Adapter, applied: Applied, checkpoint: Checkpoint) -> ModelDraft:
    """The model gets the settings of `checkpoint`, as a build of that would, if the adapter brings any."""
    model, task = applied.model, Task(applied.model.metadata["task"])
    network, placeholders = weightless_network(checkpoint, task)
    draft = ModelDraft(checkpoint, task, network, {}, {})
    if own_files(adapter) or listed_stages(adapter.checkpoint):
        with placeholders.running(None):
            FAMILIES[task].recipe(draft)
        _adopt(draft, model)
    return draft._replace(metadata=dict(model.metadata))


def _adopt(draft: ModelDraft, model: Model) -> None:
    # A classifier's graph knows its padding, and a decoder's limit is its network's, or its user's.
    of_base = "text.max_length" if draft.task in (Task.GENERATION, Task.SPEECH) else "text.pad_id"
    for key in _OPTIONAL:
        model.metadata.pop(key, None)
    model.metadata.update({key: value for key, value in draft.metadata.items() if key != of_base})
    for name in list(model.assets):
        # The base's would outlast one that the adapter does without.
        if name in (NETWORK, PIPELINE) or name.startswith(f"{TEMPLATES}/"):
            del model.assets[name]
    model.assets.update(draft.checkpoint.kept_files() | draft.assets)


def note_origin(adapter: Adapter, model: Model) -> None:
    checkpoint = adapter.checkpoint
    facts = checkpoint.provenance()
    model.metadata[ADAPTER] = facts.pop("source")
    model.metadata.update({f"{ADAPTER}.{key}": value for key, value in facts.items()})
    model.metadata.pop("drift", None)  # That was measured without the adapter.
    for name, content in checkpoint.kept_files().items():
        if not name.endswith(".json") and model.assets.get(name) != content:
            model.assets[f"{ADAPTER}/{name}"] = content


def tuned_config(adapter: Adapter, applied: Applied) -> Any:
    """That of the model with the adapter merged in. The model gets it, with its labels."""
    model, fields = applied.model, json.loads(applied.model.assets["config.json"])
    config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
    before, text = config.to_json_string(), config.get_text_config()
    if applied.unties:
        config.tie_word_embeddings = text.tie_word_embeddings = False
    if (size := getattr(text, "vocab_size", None)) in applied.resized:
        text.vocab_size = applied.resized[size]
    if labels := model.metadata.get("labels"):
        own = network_json(adapter.checkpoint, "config.json")
        labels = _labels(own, applied.resized.get(len(labels), len(labels)), labels)
        is_new_head = "problem_type" in own or len(labels) != config.num_labels
        config.id2label, config.label2id = dict(enumerate(labels)), {n: i for i, n in enumerate(labels)}
        if config.model_type == TIMM_TYPE:
            config.label_names = labels
        model.metadata["labels"] = labels
        if model.metadata["task"] == Task.RANKING and len(labels) > 1:
            model.metadata["task"] = Task.CLASSIFICATION.value
        if is_new_head:
            config.problem_type = own.get("problem_type")
        if is_new_head and "text.activation" in model.metadata:
            _choose_activations(adapter, model, config)
    if config.to_json_string() != before:
        model.assets["config.json"] = config.to_json_string().encode()
    return config


def _choose_activations(adapter: Adapter, model: Model, config: Any) -> None:
    """For a new head. Those of the base were for its own, but a ranker that stays one keeps its scale."""
    forget_activation(config)
    if (pipeline := json_asset(model, PIPELINE)).pop("activation_fn", None):
        model.assets[PIPELINE] = as_json(pipeline)
    of_ranking = model.metadata.pop("text.rank_activation", None)
    files = SentenceFiles(adapter.checkpoint, Task(model.metadata["task"]))
    model.metadata.update(activation_settings(files, config))
    if of_ranking and config.num_labels == 1:
        model.metadata["text.rank_activation"] = of_ranking


def _labels(config: dict[str, Any], count: int, of_base: list[str]) -> list[str]:
    own = config.get("id2label") or {str(n): name for n, name in enumerate(config.get("label_names") or ())}
    if len(own) == count:
        return [str(own[str(index)]) for index in range(count)]
    return of_base if len(of_base) == count else [f"LABEL_{index}" for index in range(count)]
