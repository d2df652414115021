"""Generating text."""

import json
from typing import Any

from fbmodel.formats.safetensors.built.settings import TOKENIZER_CONFIG, as_json
from fbmodel.text.generator import CLEANS_AFTER_BPE
from fbmodel.transformers.decoders import DecoderRecipe
from fbmodel.transformers.loading import rotary_modules
from fbmodel.transformers.recipes import Recipe
from fbmodel.transformers.tasks.draft import ModelDraft
from fbmodel.transformers.tasks.generation.checking import check
from fbmodel.transformers.tasks.generation.keys import KEYS, check_generation_keys
from fbmodel.transformers.tasks.generation.longrope import LongRopeRecipe

__all__ = ["check", "recipe"]


def recipe(draft: ModelDraft) -> Recipe:
    check_generation_keys(KEYS, draft)
    tokenizer, tokens = draft.describe_text()
    _describe_tokenizer(draft, tokenizer)
    if not rotary_modules(draft.network):
        return DecoderRecipe(draft.network, tokens)
    if (config := draft.network.config).model_type == "phi3":
        draft.metadata["text.restart_after"] = int(config.original_max_position_embeddings)
    return LongRopeRecipe(draft.network, tokens)


def _describe_tokenizer(draft: ModelDraft, tokenizer: Any) -> None:
    is_slow = not hasattr(tokenizer, "backend_tokenizer")
    if tokenizer.clean_up_tokenization_spaces and (is_slow or getattr(tokenizer, CLEANS_AFTER_BPE, True)):
        settings = json.loads(draft.assets[TOKENIZER_CONFIG])
        draft.assets[TOKENIZER_CONFIG] = as_json(settings | {CLEANS_AFTER_BPE: True})
    if tokenizer.chat_template and getattr(tokenizer, "sanitize_control_tokens", False):
        controls = tokenizer._get_control_tokens(tokenizer.get_chat_template())
        draft.metadata["text.control_tokens"] = sorted({*controls} - {*tokenizer.all_special_tokens})
