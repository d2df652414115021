"""What becomes of each key of generation_config.json."""

from fbmodel.text.generation_settings import FOLLOWED
from fbmodel.text.settings import GENERATION
from fbmodel.transformers.keys import KnownKeys
from fbmodel.transformers.tasks.draft import ModelDraft

_OF_THE_FILE = "_commit_hash", "_from_model_config", "transformers_version", "trust_remote_code"
# They choose what comes back beside the first text, or how a batch is padded.
_OF_THE_OUTPUT = (
    "num_return_sequences",
    "output_attentions",
    "output_hidden_states",
    "output_logits",
    "output_scores",
    "pad_token_id",
    "return_dict_in_generate",
)
# Other ways to compute the same. A drafted token is kept only as the model itself would choose it.
OF_SPEED = (
    "assistant_confidence_threshold",
    "assistant_early_exit",
    "assistant_lookbehind",
    "cache_config",
    "compile_config",
    "continuous_batching_config",
    "disable_compile",
    "max_cache_len",
    "max_matching_ngram_size",
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "speculation_type",
    "target_lookbehind",
    "use_cache",
    "use_mtp",
)
# All but "quantized", which rounds the keys and values.
_EXACT_CACHES = (
    "dynamic",
    "dynamic_full",
    "hybrid",
    "hybrid_chunked",
    "offloaded",
    "offloaded_hybrid",
    "offloaded_hybrid_chunked",
    "offloaded_static",
    "paged",
    "sliding_window",
    "static",
)

KEYS = KnownKeys(
    # transformers turns this older one into `forced_bos_token_id`.
    followed=(*FOLLOWED, "force_bos_token_to_be_generated"),
    # Only groups of beams, which are refused, have a penalty for diversity.
    ignored=(*_OF_THE_FILE, *_OF_THE_OUTPUT, *OF_SPEED, "diversity_penalty"),
    neutral={
        "assistant_ensemble_weight": (),
        "cache_implementation": _EXACT_CACHES,
        "constraints": (),
        "dola_layers": (),
        "force_words_ids": (),
        "guidance_scale": (1,),
        "is_assistant": (False,),
        "low_memory": (False,),
        "num_beam_groups": (1,),
        "penalty_alpha": (0,),
        "token_healing": (False,),
        "watermarking_config": (),
    },
)


def check_generation_keys(keys: KnownKeys, draft: ModelDraft) -> None:
    """The file itself too, since transformers drops some keys as it reads. An older checkpoint has none."""
    name, loaded = draft.checkpoint.name, draft.network.generation_config.to_diff_dict()
    keys.check(own := draft.checkpoint.json(GENERATION), name, GENERATION)
    keys.check(loaded, name, GENERATION if own else "config.json")
