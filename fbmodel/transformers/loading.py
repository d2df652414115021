"""A checkpoint's task, and its PyTorch model over placeholders. No code from it is run."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto as auto
from transformers.models.auto.auto_factory import _get_model_class

from fbmodel.errors import UnsupportedFormatError, ValidationError
from fbmodel.formats.safetensors.built.weights import COMPUTED
from fbmodel.ir.tensors import AnyTensor
from fbmodel.text.settings import GENERATION, Medium, Task
from fbmodel.transformers.checkpoint import Checkpoint
from fbmodel.transformers.placeholders import Placeholders
from fbmodel.transformers.sentence_files import SentenceFiles, config_arguments, network_folder
from fbmodel.transformers.sentence_stages import task_of_stages
from fbmodel.transformers.timm_config import TIMM_TYPE, check_timm_config, timm_task
from fbmodel.transformers.weights import stored_weights
from fbmodel.wording import listed

# A config can name code on the hub for these, which transformers would fetch and run. Ours can be traced.
KERNEL_CHOICES = {"attn_implementation": "eager", "experts_implementation": "batched_mm"}

_log = logging.getLogger("fbmodel")

_BY_ARCHITECTURE = (
    (Task.CLASSIFICATION, auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES),
    (Task.ENTITIES, auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES),
    (Task.QUESTIONS, auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES),
    (Task.SPEECH, auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES),
    (Task.IMAGE_CLASSIFICATION, auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES),
    (Task.GENERATION, auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    (Task.GENERATION, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    (Task.IMAGE_FEATURES, auto.MODEL_FOR_IMAGE_MAPPING_NAMES),
    (Task.EMBEDDING, auto.MODEL_MAPPING_NAMES),
)
_INPUTS = {Medium.TEXT: "input_ids", Medium.IMAGE: "pixel_values", Medium.SPEECH: "input_features"}
_AUTO_CLASSES = {
    Task.CLASSIFICATION: "AutoModelForSequenceClassification",
    Task.RANKING: "AutoModelForSequenceClassification",
    Task.ENTITIES: "AutoModelForTokenClassification",
    Task.QUESTIONS: "AutoModelForQuestionAnswering",
    Task.IMAGE_CLASSIFICATION: "AutoModelForImageClassification",
    Task.SPEECH: "AutoModelForSpeechSeq2Seq",
}
_LOOKALIKE_HEADS = {"SequenceClassification", "TokenClassification", "QuestionAnswering", "MultipleChoice"}


class Loaded(NamedTuple):
    """`missing` names the weights that the checkpoint lacks, and that are therefore random."""

    network: Any
    placeholders: Placeholders
    weights: Mapping[str, AnyTensor]
    missing: set[str]


def as_task(name: str) -> Task:
    if name not in list(Task):
        raise ValidationError(f"there is no task {name!r}; there are {', '.join(Task)}")
    return Task(name)


def load_config(checkpoint: Checkpoint) -> Any:
    if not ((folder := network_folder(checkpoint)) / "config.json").is_file():
        raise UnsupportedFormatError(
            f"{checkpoint.name}: has no config.json, so it is no transformers checkpoint"
        )
    with checkpoint.failing_to("read its config.json"), quiet():
        check_timm_config(checkpoint)
        config = transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=False, **config_arguments(checkpoint)
        )
    if getattr(config, "quantization_config", None):
        raise UnsupportedFormatError(f"{checkpoint.name}: is quantized already; build from the original")
    return config


def task_of(checkpoint: Checkpoint, config: Any) -> Task:
    if of_stages := task_of_stages(checkpoint):
        return of_stages
    architecture = next(iter(config.architectures or ()), "")
    if config.model_type == TIMM_TYPE and not architecture:
        return timm_task(config)
    for task, classes in _BY_ARCHITECTURE:
        names = classes.get(config.model_type, ())
        # T5WithLMHeadModel and the like are older names.
        if architecture in ((names,) if isinstance(names, str) else names) or (
            names and task is Task.GENERATION and architecture.endswith("WithLMHeadModel")
        ):
            is_ranker = task is Task.CLASSIFICATION and config.num_labels == 1
            return Task.RANKING if is_ranker and config.problem_type != "regression" else task
    advice = Task.EMBEDDING if architecture.endswith("ForMaskedLM") else f"one of {', '.join(Task)}"
    raise UnsupportedFormatError(
        f"{checkpoint.name}: the task of {architecture or 'a checkpoint that names no architecture'} is "
        f"not one that can be built; to use it for another, name {advice} with task= (--task)"
    )


def _check_head(checkpoint: Checkpoint, config: Any, task: Task) -> None:
    """These heads can have the same names and shapes, so one would load as another and give nonsense."""
    architecture = next(iter(config.architectures or ()), "")
    head, wanted = (name.rpartition("For")[2] for name in (architecture, _AUTO_CLASSES.get(task, "")))
    if head != wanted and {head, wanted} <= _LOOKALIKE_HEADS:
        raise ValidationError(
            f"{checkpoint.name}: is a {architecture}, whose head was not trained for {task}; "
            f"leave the task out, or name {Task.EMBEDDING}"
        )


def load_network(checkpoint: Checkpoint, config: Any, task: Task) -> Loaded:
    task = SentenceFiles(checkpoint, task).network_task
    _check_head(checkpoint, config, task)
    weights = stored_weights(checkpoint, config)
    with checkpoint.failing_to(f"be loaded for {task}"), quiet():
        network, report = _from_weights(checkpoint, config, task, weights, placeholders := Placeholders())
        if placeholders.were_written:
            _log.warning("%s: loading changes its weights, so all are held in memory", checkpoint.name)
            placeholders = Placeholders(holding=True)
            network, report = _from_weights(checkpoint, config, task, weights, placeholders)
    if network.main_input_name != _INPUTS[task.medium]:
        raise UnsupportedFormatError(
            f"{checkpoint.name}: takes {network.main_input_name}, so it cannot do {task}"
        )
    _check_unused(checkpoint, network, [k for k in report["unexpected_keys"] if not COMPUTED.search(k)])
    return Loaded(network.eval(), placeholders, weights, set(report["missing_keys"]))


def _from_weights(
    checkpoint: Checkpoint,
    config: Any,
    task: Task,
    weights: Mapping[str, AnyTensor],
    placeholders: Placeholders,
) -> tuple[Any, dict[str, Any]]:
    """What an Auto class does with a folder. It cannot take weights that are at hand."""
    cls, config = _network_class(config, task)
    state = {name: placeholders.of(tensor) for name, tensor in weights.items()}
    with (
        # Its threads would not see that these are placeholders.
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        torch.random.fork_rng([]),
        placeholders.loading(),
    ):
        torch.manual_seed(0)
        network, report = cls.from_pretrained(
            None,
            config=config,
            state_dict=state,
            generation_config=_generation_config(checkpoint) if cls.can_generate() else None,
            dtype=torch.float32,
            output_loading_info=True,
            use_kernels=False,
            **KERNEL_CHOICES,
        )
        if checkpoint.amend:
            checkpoint.amend(network, placeholders.of)
    _fix_frequencies(network)
    return network, report


def weightless_network(checkpoint: Checkpoint, task: Task) -> tuple[Any, Placeholders]:
    """One whose weights are all zero and take no memory, for where only its settings and shapes matter."""
    placeholders, config = Placeholders(), load_config(checkpoint)
    cls, config = _network_class(config, SentenceFiles(checkpoint, task).network_task)
    with torch.device("meta"):
        network = cls._from_config(config, dtype=torch.float32, **KERNEL_CHOICES)
    # The libraries put their inputs where the weights are, so none may stay on the meta device.
    for module in network.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            zeros = placeholders.of(np.broadcast_to(np.float32(0), tuple(parameter.shape)))
            module._parameters[name] = torch.nn.Parameter(zeros, requires_grad=False)
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            module._buffers[name] = torch.zeros((), dtype=buffer.dtype).expand(buffer.shape)
    if cls.can_generate():
        network.generation_config = _generation_config(checkpoint)
    _fix_frequencies(network)
    return network.eval(), placeholders


def _network_class(config: Any, task: Task) -> tuple[Any, Any]:
    """Also the part of the config that it takes."""
    if type(config) not in (classes := _auto_class(config, task)._model_mapping):
        raise ValueError(f"transformers has no such model of the type {config.model_type!r}")
    cls = _get_model_class(config, classes)
    is_of_text = cls.config_class is config.sub_configs.get("text_config")
    return cls, config.get_text_config() if is_of_text else config


def rotary_modules(network: Any) -> list[Any]:
    """Those of the type longrope, which choose between two sets of frequencies by the length of a text."""
    return [module for module in network.modules() if getattr(module, "rope_type", None) == "longrope"]


def _fix_frequencies(network: Any) -> None:
    """That choice cannot be traced, and the two sets may be one."""
    for module in rotary_modules(network):
        if (rope := module.config.rope_parameters)["short_factor"] == rope["long_factor"]:
            module.rope_type = "default"


def _generation_config(checkpoint: Checkpoint) -> Any:
    """An older checkpoint has these settings in its config.json."""
    read = transformers.GenerationConfig.from_pretrained
    if ((folder := network_folder(checkpoint)) / GENERATION).is_file():
        return read(folder)
    return read(folder, config_file_name="config.json", _from_model_config=True)


def _check_unused(checkpoint: Checkpoint, network: Any, names: list[str]) -> None:
    """The head of another task may be left out. What lies in the network's own layers may not."""
    prefix, has_code = f"{network.base_model_prefix}.", bool(getattr(network.config, "auto_map", None))
    kind = type(network).__name__
    lists = tuple(
        f"{path.removeprefix(prefix)}."
        for path, module in network.named_modules()
        if isinstance(module, torch.nn.ModuleList)
    )
    if needed := [name for name in names if has_code or name.removeprefix(prefix).startswith(lists)]:
        raise ValidationError(
            f"{checkpoint.name}: has {listed(sorted(needed))}, which {kind} would leave out; "
            "its config.json is of another model, or it needs code of its own, and none is ever run"
        )
    if names:
        _log.warning(
            "%s: leaving out %s, which this task does not use", checkpoint.name, listed(sorted(names))
        )
    if has_code:
        _log.warning("%s: has code of its own; transformers' %s is used instead", checkpoint.name, kind)


def _auto_class(config: Any, task: Task) -> Any:
    if task is Task.GENERATION:
        return auto.AutoModelForSeq2SeqLM if config.is_encoder_decoder else auto.AutoModelForCausalLM
    if task in _AUTO_CLASSES:
        return getattr(transformers, _AUTO_CLASSES[task])
    is_half = task is Task.EMBEDDING and type(config) in auto.MODEL_FOR_TEXT_ENCODING_MAPPING
    return transformers.AutoModelForTextEncoding if is_half else transformers.AutoModel


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """transformers' remarks are about models for training, and a build checks for itself."""
    log = transformers.utils.logging
    level, had_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(level)
        if had_bars:
            log.enable_progress_bar()
