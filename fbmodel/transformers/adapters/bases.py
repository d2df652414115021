"""The model that an adapter goes onto: a built file, or one that is built for it now."""

import contextlib
import logging
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fbmodel.api import load
from fbmodel.errors import FbmodelError, UnsupportedFormatError, ValidationError
from fbmodel.formats.folder import PREFERRED
from fbmodel.ir.model import Model
from fbmodel.ir.tensors import AnyTensor
from fbmodel.passes.merging import ADAPTER
from fbmodel.storage.scratch import scratch_folder
from fbmodel.storage.urls import is_url, local_path, without_credentials
from fbmodel.text.settings import Task, built_task
from fbmodel.transformers.adapters.config import CONFIG, MERGE_IT
from fbmodel.transformers.adapters.folders import PIPELINE_FILES, copy_pipeline
from fbmodel.transformers.adapters.reading import Adapter, adapter_in
from fbmodel.transformers.checkpoint import SETTINGS_FILES, Checkpoint
from fbmodel.transformers.gguf_source import open_checkpoint
from fbmodel.transformers.loading import load_config, task_of
from fbmodel.transformers.sentence_files import listed_stages, network_folder
from fbmodel.transformers.sentence_settings import forget_activation
from fbmodel.transformers.sentence_stages import task_of_stages
from fbmodel.transformers.sources import BUILT, file_kind
from fbmodel.transformers.weights import stored_weights

# It builds a checkpoint for a task.
Builder = Callable[[Checkpoint, Task | None], Model]

_HEAD = re.compile(r"(^|\.)(score|classifier|pre_classifier|classification_head|pooler)\.")
_LAST_LAYERS = "score", "classifier", "classifier.out_proj", "classification_head.out_proj", "classifier.1"
# What a copy of a model adds to its name.
_AFFIXES = re.compile(r"^meta-|-(hf|gguf|unsloth|bnb|[48]bit|b?f(p?16|p?32)|i?q\d\w*|gptq|awq|int[48])\b")


def base_of(adapter: Adapter, base: str | None, task: Task | None, built: Builder) -> tuple[Model, str]:
    """Also its name, for messages."""
    base = base and local_path(base)
    if base is not None and file_kind(base) == BUILT:
        model, name = load(base).model, without_credentials(base)
    elif base is None and _lies_with_its_base(adapter):
        name = adapter.name
        if _bare_name(adapter.config.base) not in ("", _bare_name(name)):
            logging.getLogger("fbmodel").warning(
                "%s: the adapter goes onto the weights beside it, and not onto %.200s; if those have it "
                "merged in already, it counts twice, so give the base with base= (--base)",
                name,
                without_credentials(adapter.config.base),
            )
        model = _built_for(adapter, adapter.checkpoint, task, built)
    else:
        with contextlib.ExitStack() as stack:
            checkpoint = _opened_base(adapter, base, stack)
            if checkpoint.folder != adapter.checkpoint.folder and adapter_in(checkpoint):
                raise _second_adapter(adapter, checkpoint.name)
            model, name = _built_for(adapter, checkpoint, task, built), checkpoint.name
    _check_kind(adapter, model, name, task)
    if base is not None:
        _check_name(adapter, model, name)
    return model, name


def _lies_with_its_base(adapter: Adapter) -> bool:
    """On the hub the weights beside an adapter are often merged, and transformers passes over them too."""
    names_another = adapter.checkpoint.revision and adapter.config.base not in ("", adapter.name)
    return not names_another and any(adapter.weights.with_name(name).is_file() for name in PREFERRED)


def _opened_base(adapter: Adapter, base: str | None, stack: contextlib.ExitStack) -> Checkpoint:
    if base is not None:
        if base.endswith((".safetensors", ".index.json")):
            if os.path.basename(base).removesuffix(".index.json") != PREFERRED[0]:
                raise ValidationError(
                    f"{without_credentials(base)}: is not the {PREFERRED[0]} of a checkpoint, nor its "
                    "index; give the checkpoint's folder as the base"
                )
            base = os.path.dirname(base) or "."
        return stack.enter_context(open_checkpoint(base, None, file_kind(base)))
    if not (named := adapter.config.base):
        raise ValidationError(f"{adapter.name}: its {CONFIG} names no base; give one with base= (--base)")
    try:
        # A stranger's adapter must not bring a private model into the file, nor call a server. One that
        # was downloaded into a folder looks like the user's own, so no adapter may name a file.
        if is_url(named) or os.path.isfile(named) or (adapter.checkpoint.revision and not _is_on_hub(named)):
            raise ValidationError("an adapter may name only a model on the hub, or a local one a folder")
        revision = None if os.path.exists(named) else adapter.config.revision
        return stack.enter_context(open_checkpoint(named, revision, file_kind(named, revision)))
    except (FbmodelError, FileNotFoundError) as error:
        raise ValidationError(
            f"{adapter.name}: its base {without_credentials(named):.200} cannot be had ({error}); "
            "give it with base= (--base)"
        ) from error


def _built_for(adapter: Adapter, checkpoint: Checkpoint, asked: Task | None, built: Builder) -> Model:
    """An adapter often brings what its base lacks for the task: a classifier's head, or a pooling."""
    config, labels = load_config(checkpoint), _label_count(adapter)
    task = asked or task_of_stages(adapter.checkpoint) or _task_for(adapter, checkpoint, config, labels)
    classifies = task in (Task.CLASSIFICATION, Task.RANKING, Task.ENTITIES, Task.IMAGE_CLASSIFICATION)
    has_stages = listed_stages(adapter.checkpoint) and adapter.checkpoint.folder != checkpoint.folder
    if not (classifies and labels) and not has_stages:
        return built(checkpoint, task)
    weights = dict(stored_weights(checkpoint, config))
    with scratch_folder() as name:
        folder = Path(name)
        copy_pipeline(adapter.checkpoint, amended := checkpoint._replace(folder=folder))
        inner = network_folder(amended)
        for path in filter(Path.is_file, network_folder(checkpoint).iterdir()):
            if any(map(path.match, SETTINGS_FILES)) and not any(map(path.match, PIPELINE_FILES)):
                shutil.copyfile(path, inner / path.name)
        for file, content in checkpoint.kept_files().items():
            (folder / file).write_bytes(content)
        if classifies and labels:
            weights |= _head_of(adapter)
            if config.num_labels != labels:
                config.num_labels, config.problem_type = labels, None
                forget_activation(config)
            config.to_json_file(inner / "config.json")
        return built(amended._replace(weights=weights), task)


def _head_of(adapter: Adapter) -> dict[str, AnyTensor]:
    changes = adapter.changes.items()
    saved = {
        f"{path}.{slot}": t for path, change in changes for slot, t in (change.shared | change.own).items()
    }
    return {name: tensor for name, tensor in saved.items() if _HEAD.search(name)}


def _label_count(adapter: Adapter) -> int:
    """0 unless it has a classifier's head."""
    head = _head_of(adapter)
    last = next((head[key] for path in _LAST_LAYERS if (key := f"{path}.weight") in head), None)
    return last.shape[0] if last is not None and len(last.shape) == 2 else 0


def _task_for(adapter: Adapter, checkpoint: Checkpoint, config: Any, labels: int) -> Task:
    own, tasks = None, adapter.config.tasks
    with contextlib.suppress(UnsupportedFormatError):
        own = task_of(checkpoint, config)
    if own in (Task.ENTITIES, Task.QUESTIONS, Task.SPEECH) and own in tasks:
        return own
    if labels and Task.CLASSIFICATION in tasks:
        if own and not own.is_of_text:
            return Task.IMAGE_CLASSIFICATION
        is_regression = config.num_labels == 1 and config.problem_type == "regression"
        return Task.RANKING if labels == 1 and not is_regression else Task.CLASSIFICATION
    if own in tasks or not adapter.config.task_type:
        return task_of(checkpoint, config)
    return tasks[0]


def _check_kind(adapter: Adapter, model: Model, name: str, asked: Task | None) -> None:
    if (task := built_task(model)) is None or model.module is None or "config.json" not in model.assets:
        raise ValidationError(f"{name}: is no built model; make the base with `fbmodel build`")
    if ADAPTER in model.metadata:
        raise _second_adapter(adapter, name)
    wanted = asked or task_of_stages(adapter.checkpoint)
    tasks = (wanted,) if wanted else adapter.config.tasks
    if task not in tasks:
        raise ValidationError(
            f"{adapter.name}: is for {tasks[0]}, and {name} was built for {task}; "
            "give a base that was built for that task, or its checkpoint's folder"
        )


def _second_adapter(adapter: Adapter, base: str) -> ValidationError:
    return ValidationError(
        f"{adapter.name}: its base {base} has an adapter already; give the model under that one as the base, "
        f"or if one was trained on top of the other, take the first and {MERGE_IT}"
    )


def _check_name(adapter: Adapter, model: Model, name: str) -> None:
    """A model and its instruct version have the same shapes, and only their names tell them apart."""
    named, source = adapter.config.base, str(model.metadata.get("source", ""))
    if _bare_name(named) in ("", _bare_name(source), _bare_name(name)):
        return
    problem = f"{adapter.name}: was trained on {without_credentials(named):.200}, and {name} is {source:.200}"
    # Anyone may give a folder any name, but on the hub another name is another model.
    if "revision" in model.metadata and "/" in named and _is_on_hub(named):
        raise ValidationError(
            f"{problem}; give that base, or if this one is meant, "
            f"make it the base_model_name_or_path in a copy of the adapter's {CONFIG}"
        )
    logging.getLogger("fbmodel").warning("%s; if those are two models, its answers will be wrong", problem)


def _is_on_hub(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)) and not os.path.exists(name)


def _bare_name(name: str) -> str:
    if cached := re.search(r"models--[^/\\]+--([^/\\]+)[/\\]snapshots", name):
        name = cached[1]
    last = re.split(r"[/\\]", name.rstrip("/\\"))[-1].lower().removesuffix(".gguf")
    return re.sub(r"[\W_]", "", _AFFIXES.sub("", re.sub(r"\.(?=i?q\d|b?f\d)", "-", last)))
