"""The metadata for what sentence-transformers does around a network: a chat template, and an activation."""

from typing import Any

from transformers.utils.chat_template_utils import _get_template_variables

from fbmodel.errors import UnsupportedFormatError, require
from fbmodel.text.settings import Task
from fbmodel.transformers.keys import unfollowed
from fbmodel.transformers.sentence_files import SentenceFiles
from fbmodel.transformers.sentence_keys import TEMPLATING

_ACTIVATIONS = {"Identity": "none", "Sigmoid": "sigmoid", "Softmax": "softmax"}


def is_plain_ranker(config: Any) -> bool:
    """Whether CrossEncoder takes its head. For a causal model it passes over one that an adapter brings."""
    return config.num_labels == 1 and not next(iter(config.architectures or ()), "").endswith("ForCausalLM")


def message_settings(files: SentenceFiles, config: Any, tokenizer: Any) -> dict[str, Any]:
    """Empty unless texts go through the chat template. Where nothing is saved, having one is enough."""
    ranks = files.task in (Task.CLASSIFICATION, Task.RANKING) and is_plain_ranker(config)
    is_implied = not files.are_read and tokenizer.chat_template and (ranks or files.task is Task.EMBEDDING)
    if not (form := "auto" if is_implied else files.message_format):
        return {}
    modality = require("sentence_transformers.base.modality", "transformers")
    formatter = modality.InputFormatter(config.model_type, form, tokenizer)
    # Then CrossEncoder refuses every pair, and the pipeline, which takes no template, is the only reference.
    if is_implied and ranks and formatter.pair_roles_failure():
        return {}
    if tokenizer.sanitize_control_tokens:
        raise unfollowed(files.checkpoint.name, "tokenizer_config.json", "sanitize_control_tokens", True)
    given = files.processing("chat_template")
    known = {*TEMPLATING.followed, *TEMPLATING.ignored, *TEMPLATING.neutral}
    return {
        "format": formatter.message_format,
        "variables": {key: value for key, value in given.items() if key not in known},
        "restore_suffix": bool(given.get("restore_suffix", True)),
        "takes_role": "task" in _get_template_variables(tokenizer.get_chat_template()),
        "only_to_rank": bool(is_implied and ranks),
    }


def saved_activation(files: SentenceFiles, config: Any) -> str:
    """Its class's path, or nothing. sentence-transformers has kept it in three places."""
    return str(
        files.pipeline.get("activation_fn")
        or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
        or ""
    )


def forget_activation(config: Any) -> None:
    """For a new head, since the one in the config was chosen for the old head's scores."""
    for key in ("sentence_transformers", "sbert_ce_default_activation_function"):
        vars(config).pop(key, None)


def activation_settings(files: SentenceFiles, config: Any) -> dict[str, str]:
    """Labels get the pipeline's, unless CrossEncoder saved one of its own for them."""
    is_single = config.num_labels == 1
    independent = is_single or config.problem_type == "multi_label_classification"
    of_labels = "none" if config.problem_type == "regression" else "sigmoid" if independent else "softmax"
    path = saved_activation(files, config) or ("torch.nn.Sigmoid" if is_single else "torch.nn.Identity")
    own = _ACTIVATIONS.get(path.rpartition(".")[2]) if path.startswith("torch.") else None
    if own is None or (is_single and own == "softmax"):
        why = "which would make each of them 1" if own else "which cannot be built"
        raise UnsupportedFormatError(
            f"{files.checkpoint.name}: its scores go through the 'activation_fn' {path!r:.80}, {why}"
        )
    if is_single:
        return {"text.activation": of_labels, "text.rank_activation": own}
    return {"text.activation": of_labels if own == "none" else own}
