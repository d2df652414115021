"""The metadata and assets by which a built file answers without transformers."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from fbmodel.errors import UnsupportedFormatError
from fbmodel.formats.safetensors.built.settings import PLAIN_TOKENIZER, TOKENIZER_CONFIG, as_json
from fbmodel.storage.asset_names import check_asset_name
from fbmodel.storage.scratch import scratch_folder
from fbmodel.text.preprocessing import ROLES
from fbmodel.text.settings import CHAT_TEMPLATE, GENERATION, TOKENIZER, Task
from fbmodel.transformers.checkpoint import Checkpoint
from fbmodel.transformers.loading import quiet
from fbmodel.transformers.sentence_files import SentenceFiles, network_folder, network_json
from fbmodel.transformers.sentence_settings import activation_settings, message_settings
from fbmodel.transformers.sentence_stages import stage_assets
from fbmodel.transformers.tokenizer_keys import check_tokenizer_keys

# A tokenizer that has no limit claims a huge one.
_NO_LIMIT, _DEFAULT_LENGTH = 10**7, 2048
_SAMPLES = ("The Quick  brown fox's 1,234 naïve CAFÉS.", " 東京 and 🙂\n\tnext", "")
_PLAIN_SETTINGS = (
    "model_input_names",
    "model_max_length",
    "padding_side",
    "truncation_side",
    "clean_up_tokenization_spaces",
    "split_special_tokens",
    "response_template",
)
# Among a tokenizer's arguments are places on this machine, and what has a file of its own.
_NOT_SETTINGS = re.compile(
    r"file|path|_dir$|local|^_|^(token|vocab|merges|chat_template|processor_class|backend|revision)$"
)


def load_tokenizer(checkpoint: Checkpoint, task: Task = Task.GENERATION) -> Any:
    """sentence-transformers has arguments of its own for it, for some tasks."""
    if checkpoint.tokenizer is not None:
        return checkpoint.tokenizer
    folder, arguments = network_folder(checkpoint), SentenceFiles(checkpoint, task).arguments("tokenizer")
    with checkpoint.failing_to("load its tokenizer"), quiet():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **arguments)
        check_tokenizer_keys(network_json(checkpoint, TOKENIZER_CONFIG), tokenizer, checkpoint.name)
    # Without any files, transformers makes a tokenizer of its special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 2:
        raise UnsupportedFormatError(f"{checkpoint.name}: has no tokenizer; save one into its folder")
    return tokenizer


def text_settings(checkpoint: Checkpoint, task: Task, network: Any, tokenizer: Any) -> dict[str, Any]:
    config, files = network.config, SentenceFiles(checkpoint, task)
    settings: dict[str, Any] = {"text.max_length": _max_length(files, network, tokenizer)}
    if task is Task.GENERATION:
        tokens = _special_tokens(tokenizer)
        return settings | {"text.special_tokens": tokens, "text.has_encoder": bool(config.is_encoder_decoder)}
    settings |= {"text.pad_id": pad_id(network, tokenizer), "text.truncation_side": tokenizer.truncation_side}
    if task not in (Task.EMBEDDING, Task.CLASSIFICATION, Task.RANKING):
        return settings
    if task is Task.EMBEDDING or files.pipeline.get("prompts"):
        prompts = dict.fromkeys(ROLES if task is Task.EMBEDDING else ())
        prompts |= files.pipeline.get("prompts") or {}
        settings["text.prompts"] = {name: prompt or "" for name, prompt in prompts.items()}
        settings["text.default_prompt"] = files.pipeline.get("default_prompt_name") or ""
    if messages := message_settings(files, config, tokenizer):
        settings |= {"text.messages": messages, "text.special_tokens": _special_tokens(tokenizer)}
    if task is Task.EMBEDDING:
        lengths = {
            role: most_tokens(network, n) for role in ROLES if (n := files.network.get(f"{role}_length"))
        }
        return settings | ({"text.role_lengths": lengths} if lengths and not files.forced_length else {})
    if config.is_encoder_decoder and not files.stages:
        settings["text.end_id"] = int(config.eos_token_id)
    return settings | activation_settings(files, config)


def text_assets(checkpoint: Checkpoint, task: Task, network: Any, tokenizer: Any) -> dict[str, bytes]:
    """Also those that only a folder made from the file needs, or a build of it for another task."""
    files = SentenceFiles(checkpoint, task)
    backend = _standalone(checkpoint, tokenizer)
    with checkpoint.failing_to("describe its tokenizer"):
        assets = {TOKENIZER_CONFIG: as_json(_tokenizer_config(network, tokenizer, backend))}
    if files.network.get("do_lower_case"):
        steps = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = tokenizers.normalizers.Sequence([tokenizers.normalizers.Lowercase(), *steps])
    assets[TOKENIZER] = _with_joined_merges(backend.to_str()).encode()
    templates = tokenizer.chat_template or {}
    for name, template in (templates if isinstance(templates, dict) else {"default": templates}).items():
        check_asset_name(path := f"additional_chat_templates/{name}.jinja")
        assets[CHAT_TEMPLATE if name == "default" else path] = template.encode()
    if task is Task.GENERATION:
        return assets | {GENERATION: network.generation_config.to_json_string().encode()}
    if (settings := network_folder(checkpoint) / GENERATION).is_file():
        assets[GENERATION] = settings.read_bytes()
    return assets | stage_assets(
        files, network, message_settings(files, network.config, tokenizer).get("format")
    )


def _tokenizer_config(network: Any, tokenizer: Any, backend: Any) -> dict[str, Any]:
    """It names the tokenizer's own class only if that is seen to come back the same from these two files."""
    plain = {key: value for key in _PLAIN_SETTINGS if (value := getattr(tokenizer, key, None)) is not None}
    plain |= _special_tokens(tokenizer) | {"tokenizer_class": PLAIN_TOKENIZER}
    if extra := [str(token) for token in tokenizer.extra_special_tokens]:
        plain["additional_special_tokens"] = extra
    if type(tokenizer) is transformers.TokenizersBackend or not hasattr(tokenizer, "backend_tokenizer"):
        return plain
    given = {
        key: value
        for key, value in tokenizer.init_kwargs.items()
        if isinstance(value, bool | int | float | str | None) and not _NOT_SETTINGS.search(key)
    }
    own = given | plain | {"tokenizer_class": type(tokenizer).__name__}
    with scratch_folder() as folder, quiet(), contextlib.suppress(Exception):
        Path(folder, TOKENIZER_CONFIG).write_bytes(as_json(own))
        Path(folder, TOKENIZER).write_text(_with_joined_merges(expected := backend.to_str()), "utf-8")
        again = transformers.AutoTokenizer.from_pretrained(folder, config=network.config)
        if again.backend_tokenizer.to_str() == expected:
            return own
    return plain


def _special_tokens(tokenizer: Any) -> dict[str, str]:
    return {
        role: str(token) for role, token in tokenizer.special_tokens_map.items() if role.endswith("_token")
    }


def labels(config: Any) -> list[str]:
    return [str(config.id2label[index]) for index in range(config.num_labels)]


def pad_id(network: Any, tokenizer: Any) -> int:
    own = getattr(network.config.get_text_config(), "pad_token_id", None)
    candidates = own, tokenizer.pad_token_id, tokenizer.eos_token_id
    return next((token for token in candidates if isinstance(token, int) and token >= 0), 0)


def positions(network: Any) -> int:
    """How many tokens it was made for."""
    count = getattr(network.config.get_text_config(), "max_position_embeddings", None) or _NO_LIMIT
    table = getattr(getattr(network.base_model, "embeddings", None), "position_embeddings", None)
    # RoBERTa and its kin number their positions from after the padding token.
    if (skipped := getattr(table, "padding_idx", None)) is not None:
        count -= skipped + 1
    return int(count) if count > 0 else _NO_LIMIT


def most_tokens(network: Any, stated: float) -> int:
    """A stated limit, as far as the network can go. With no table of positions, that is past its own."""
    config = network.config.get_text_config()
    has_table = getattr(config, "position_biased_input", not getattr(config, "rope_parameters", None))
    limit = min(stated, positions(network)) if has_table or stated >= _NO_LIMIT else stated
    return int(limit if limit < _NO_LIMIT else _DEFAULT_LENGTH)


def _max_length(files: SentenceFiles, network: Any, tokenizer: Any) -> int:
    if files.task is Task.GENERATION and positions(network) < _NO_LIMIT:
        return positions(network)
    own = files.arguments("tokenizer").get("model_max_length") or files.network.get("max_seq_length")
    return most_tokens(
        network, files.forced_length or own or min(tokenizer.model_max_length, positions(network))
    )


def _standalone(checkpoint: Checkpoint, tokenizer: Any) -> Any:
    """The tokenizer as one of the `tokenizers` library, which is seen to give the same tokens."""
    with checkpoint.failing_to(f"convert its {type(tokenizer).__name__} for the tokenizers library"):
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None:
            backend = transformers.convert_slow_tokenizer.convert_slow_tokenizer(tokenizer)
        backend = tokenizers.Tokenizer.from_str(backend.to_str())
        backend.no_padding()
        backend.no_truncation()
        for texts in (*((text,) for text in _SAMPLES), _SAMPLES[:2]):
            if backend.encode(*texts).ids != tokenizer(*texts)["input_ids"]:
                raise ValueError(f"the two differ on {texts[0]!r}")
    return backend


def _with_joined_merges(text: str) -> str:
    """The library reads a merge as "a b" too, and then starts a third sooner than with ["a", "b"]."""
    tokenizer = json.loads(text)
    merges = [" ".join(pair) for pair in tokenizer["model"].get("merges", ())]
    # In that form it would split at any space, and take a merge that starts so for a heading.
    if not merges or any(merge.count(" ") != 1 or merge.startswith("#version") for merge in merges):
        return text
    tokenizer["model"]["merges"] = merges
    return json.dumps(tokenizer, ensure_ascii=False, separators=(",", ":"))
