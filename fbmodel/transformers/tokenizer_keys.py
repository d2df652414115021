"""The keys of tokenizer_config.json. A file stores the tokenizer that they made, so most are followed."""

import inspect
from collections.abc import Mapping
from typing import Any

from fbmodel.transformers.keys import KnownKeys
from fbmodel.transformers.sentence_keys import OF_LOADING

_OF_TOKENS = (
    *(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")),
    *("add_bos_token", "add_eos_token", "add_prefix_space", "legacy", "fix_mistral_regex"),
    *("do_lower_case", "strip_accents", "tokenize_chinese_chars", "additional_special_tokens"),
    *("extra_special_tokens", "model_input_names", "model_max_length", "max_len", "truncation_side"),
    *("chat_template", "clean_up_tokenization_spaces"),
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
)
_OF_THE_FILE = (
    *("tokenizer_class", "added_tokens_decoder", "model_specific_special_tokens", "fast_tokenizer_files"),
    *("vocab", "merges", "unk_id", "post_processor", "response_template", "sp_model_kwargs"),
    *("special_tokens_pattern", "token_type_ids_pattern", "token_type_ids_include_special_tokens"),
)
# Each call sets these anew.
_OF_A_CALL = (
    *("padding", "padding_side", "pad_to_multiple_of", "pad_token_type_id", "tokenizer_padding"),
    *(
        "truncation",
        "truncation_strategy",
        "max_length",
        "max_target_length",
        "stride",
        "tokenizer_truncation",
    ),
    *("add_special_tokens", "return_attention_mask", "return_token_type_ids", "return_tensors", "verbose"),
)
# Where and how it was once loaded. transformers saves these, and finds each file by its usual name.
_LOAD_HISTORY = (
    *OF_LOADING,
    *("name_or_path", "is_local", "backend", "files_loaded", "from_slow", "force_download", "proxies"),
    *("auto_map", "processor_class", "tokenizer_type", "model_type", "config", "use_auth_token"),
    *("_commit_hash", "_from_auto", "_from_pipeline", "from_tf", "from_pt", "device", "transformers_version"),
)
# What earlier releases, other classes or other programs read. A class that reads one names it as an argument.
_OF_OTHERS = (
    *("do_basic_tokenize", "never_split", "wordpieces_prefix", "errors", "trim_offsets", "vocab_size"),
    *("keep_accents", "remove_space", "split_by_punct", "vocab_type", "extra_ids", "do_lower", "lowercase"),
    *("do_lowercase", "do_lowercase_and_remove_accent", "normalization", "normalize", "model_max_len"),
    *("max_model_length", "max_seq_length", "use_default_system_prompt", "spaces_between_special_tokens"),
    *("legacy_behaviour", "language_codes", "src_lang", "tgt_lang", "source_lang", "target_lang"),
    *(
        "separate_vocabs",
        "add_dummy_prefix_space",
        "response_schema",
        "tool_parser_type",
        "chat_template_type",
    ),
    *("image_seq_length", "chat_control_tokens", "sanitize_control_tokens", "use_source_tokenizer"),
)
_NEUTRAL: Mapping[str, tuple[Any, ...]] = {
    "split_special_tokens": (False,),
    "init_inputs": ([],),
    "mistral_format": (False,),
    "gguf_file": (),
}

TOKENIZER = KnownKeys((*_OF_TOKENS, *_OF_THE_FILE), (*_OF_A_CALL, *_LOAD_HISTORY, *_OF_OTHERS), _NEUTRAL)
# Those that sentence-transformers hands over go before the checkpoint's files, so none may name a file.
TOKENIZER_ARGUMENTS = KnownKeys(_OF_TOKENS, (*_OF_A_CALL, *OF_LOADING), _NEUTRAL)


def check_tokenizer_keys(settings: Mapping[str, Any], tokenizer: Any, checkpoint: str) -> None:
    """Beyond the table, a tokenizer takes its class's arguments, its files, and tokens by any name."""
    makers = filter(inspect.isfunction, (vars(cls).get("__init__") for cls in type(tokenizer).__mro__))
    own = {name for maker in makers for name in inspect.signature(maker).parameters}
    own |= {key for key in settings if key.endswith(("_token", "_token_id", "_tokens_ids", "_file"))}
    followed = {*TOKENIZER.followed, *own, *tokenizer.vocab_files_names} - _NEUTRAL.keys()
    TOKENIZER._replace(followed=followed).check(settings, checkpoint, "tokenizer_config.json")
