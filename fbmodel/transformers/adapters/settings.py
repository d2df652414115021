"""What an adapter changes besides weights: the config, the tokenizer, the template and the settings."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from fbmodel.api import compile
from fbmodel.errors import ExecutionError, ValidationError
from fbmodel.ir.model import Model
from fbmodel.passes.merging import ADAPTER
from fbmodel.storage.scratch import scratch_folder
from fbmodel.text.settings import CHAT_TEMPLATE, GENERATION, TOKENIZER, Task
from fbmodel.transformers import describing, stages
from fbmodel.transformers.adapters.applying import Applied
from fbmodel.transformers.adapters.methods import shape_of
from fbmodel.transformers.adapters.probing import are_close
from fbmodel.transformers.adapters.reading import Adapter
from fbmodel.transformers.checkpoint import Checkpoint
from fbmodel.transformers.loading import quiet
from fbmodel.transformers.tasks.generation.keys import KEYS

_VOCABULARIES = (
    TOKENIZER,
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
)
_OF_VOCABULARY = re.compile(r"token|vocab|merges|chat_template|\.(model|spm|codes)$")
_TOKENIZER_CONFIG, _PIPELINE_FILES = (
    "tokenizer_config.json",
    ("modules.json", "config_sentence_transformers.json"),
)
_OF_TOKENIZER = "text.special_tokens", "text.truncation_side"
_OF_HEAD = ("text.activation",)
_OF_PIPELINE = "text.max_length", "text.prompts", "text.default_prompt", "text.rank_activation"


def describe(adapter: Adapter, applied: Applied) -> None:
    """This changes the model's metadata and assets."""
    model, checkpoint = applied.model, adapter.checkpoint
    with checkpoint.failing_to("be described"), quiet():
        config = _config(adapter, applied)
        if Task(model.metadata["task"]).is_of_text:
            _describe_text(adapter, model, config)
    facts = checkpoint.provenance()
    model.metadata[ADAPTER] = facts.pop("source")
    model.metadata.update({f"{ADAPTER}.{key}": value for key, value in facts.items()})
    model.metadata.pop("drift", None)  # That was measured without the adapter.
    for name, content in checkpoint.papers().items():
        if name.endswith(".json"):
            model.assets[name] = content
        elif model.assets.get(name) != content:
            model.assets[f"{ADAPTER}/{name}"] = content


def _config(adapter: Adapter, applied: Applied) -> Any:
    """That of the model with the adapter merged in."""
    model, fields = applied.model, json.loads(applied.model.assets["config.json"])
    config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
    before, text = config.to_json_string(), config.get_text_config()
    if applied.unties:
        config.tie_word_embeddings = text.tie_word_embeddings = False
    if (size := getattr(text, "vocab_size", None)) in applied.resized:
        text.vocab_size = applied.resized[size]
    if labels := model.metadata.get("labels"):
        labels = _labels(adapter, applied.resized.get(len(labels), len(labels)), labels)
        own = _own_json(adapter, "config.json")
        if "problem_type" in own or len(labels) != config.num_labels:
            config.problem_type = own.get("problem_type")
        config.id2label, config.label2id = dict(enumerate(labels)), {n: i for i, n in enumerate(labels)}
        model.metadata["labels"] = labels
        if model.metadata["task"] == Task.RANKING and len(labels) > 1:
            model.metadata["task"] = Task.CLASSIFICATION.value
    if config.to_json_string() != before:
        model.assets["config.json"] = config.to_json_string().encode()
    return config


def _labels(adapter: Adapter, count: int, of_base: list[str]) -> list[str]:
    own = _own_json(adapter, "config.json").get("id2label") or {}
    if len(own) == count:
        return [str(own[str(index)]) for index in range(count)]
    return of_base if len(of_base) == count else [f"LABEL_{index}" for index in range(count)]


def _describe_text(adapter: Adapter, model: Model, config: Any) -> None:
    checkpoint, task = adapter.checkpoint, Task(model.metadata["task"])
    has_pipeline = any((checkpoint.folder / name).exists() for name in _PIPELINE_FILES)
    has_vocabulary = adapter.has(*_VOCABULARIES)
    if adapter.has(CHAT_TEMPLATE):
        model.assets[CHAT_TEMPLATE] = (adapter.weights.parent / CHAT_TEMPLATE).read_bytes()
    if adapter.has(GENERATION):
        KEYS.check(own := _own_json(adapter, GENERATION), adapter.name, GENERATION)
        settings = transformers.GenerationConfig.from_dict(own)
        model.assets[GENERATION] = settings.to_json_string().encode()
    if stages.has_pooling(checkpoint):
        _check_stages(adapter, model)
    else:
        stages.refuse_stages(checkpoint)
    keys = _OF_PIPELINE * has_pipeline + _OF_HEAD * ("labels" in model.metadata)
    if not (keys or has_vocabulary or adapter.has(_TOKENIZER_CONFIG)):
        return
    with torch.device("meta"):
        network = getattr(transformers, model.module.class_name)(config)  # type: ignore[union-attr]
    tokenizer = _tokenizer(adapter, model, has_vocabulary)
    settings = describing.text_settings(checkpoint, task, network, tokenizer)
    if has_vocabulary or adapter.has(_TOKENIZER_CONFIG):
        keys += _OF_TOKENIZER
    if has_vocabulary or adapter.has(_TOKENIZER_CONFIG) or has_pipeline:
        for name, content in describing.text_assets(checkpoint, task, network, tokenizer).items():
            is_of_pipeline = "sentence" in name or name in _PIPELINE_FILES or name[0].isdigit()
            if name != GENERATION and (has_pipeline or not is_of_pipeline):
                model.assets[name] = content
        if task is Task.GENERATION and not adapter.has(GENERATION):
            _end_at(model, tokenizer)
    model.metadata.update({key: settings[key] for key in keys if key in settings})


def _tokenizer(adapter: Adapter, model: Model, has_vocabulary: bool) -> Any:
    """From the adapter's files, and the base's where it has none."""
    with scratch_folder() as name:
        folder = Path(name)
        for asset in ("config.json", *(() if has_vocabulary else (TOKENIZER, _TOKENIZER_CONFIG))):
            if asset in model.assets:
                (folder / asset).write_bytes(model.assets[asset])
        for path in adapter.weights.parent.iterdir():
            if _OF_VOCABULARY.search(path.name) and path.is_file():
                shutil.copyfile(path, folder / path.name)
        return describing.load_tokenizer(Checkpoint(adapter.name, folder, None))


def _end_at(model: Model, tokenizer: Any) -> None:
    """A base that was tuned to chat ends its turns with another token, which only the tokenizer names."""
    old = model.metadata.get("text.special_tokens", {}).get("eos_token")
    if tokenizer.eos_token not in (None, old):
        settings = json.loads(model.assets.get(GENERATION, b"{}"))
        ends = ends if isinstance(ends := settings.get("eos_token_id"), list) else [ends]
        settings["eos_token_id"] = sorted({*ends, tokenizer.eos_token_id} - {None})
        model.assets[GENERATION] = json.dumps(settings, indent=2).encode()


def _check_stages(adapter: Adapter, model: Model) -> None:
    """sentence-transformers saves its pooling and later stages beside an adapter, perhaps trained."""
    assert model.module is not None
    theirs = stages.load_stages(adapter.checkpoint)
    ours = [name for name in model.module if name[0].isdigit()]
    (pooling, *later), takes = theirs.values(), {value.name for value in model.graph.inputs}  # type: ignore[union-attr]
    try:
        if len(ours) == len(theirs) and pooling.includes_prompt == ("pooling_mask" not in takes):
            first, *others = (compile(model, method=f"{name}.forward", threads=1) for name in ours)
            width, random = shape_of(first.inputs[0])[-1], np.random.default_rng(0)
            tokens, mask = random.standard_normal((2, 5, width), np.float32), np.tri(2, 5, 3, np.int64)
            given = first.run({v.name: x for v, x in zip(first.inputs, (tokens, mask), strict=False)})
            with torch.no_grad():
                expected = pooling(torch.from_numpy(tokens), torch.from_numpy(mask))
                for stage, executable in zip(later, others, strict=True):
                    expected = stage.eval()(expected)
                    given = executable.run({executable.inputs[0].name: given["output"]})
            if are_close(given["output"], expected.numpy()):
                return
    except (ExecutionError, ValidationError):
        pass  # Then they are not the same.
    raise ValidationError(
        f"{adapter.name}: its pooling or later stages ({', '.join(theirs)}) are not those of its base; "
        "give the base's checkpoint folder as the base, and not a built file"
    )


def _own_json(adapter: Adapter, name: str) -> Any:
    checkpoint = adapter.checkpoint
    return checkpoint.json(str(adapter.weights.parent.relative_to(checkpoint.folder)), name)
