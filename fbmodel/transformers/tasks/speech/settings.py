"""Whisper's settings files: what each key means to a built file, and what that file keeps of them."""

from typing import Any

import transformers
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from fbmodel.errors import UnsupportedFormatError, ValidationError
from fbmodel.formats.safetensors.built.settings import TOKENIZER_CONFIG, as_json
from fbmodel.speech.features import PREPROCESSOR
from fbmodel.speech.model import SPECIAL_IDS
from fbmodel.speech.prompts import LANGUAGE_NAMES
from fbmodel.speech.timestamps import FRAMES_PER_TIMESTAMP
from fbmodel.text.generation_settings import SAMPLING
from fbmodel.text.generator import CLEANS_AFTER_BPE
from fbmodel.text.settings import GENERATION
from fbmodel.transformers import text_metadata
from fbmodel.transformers.keys import KnownKeys, unfollowed
from fbmodel.transformers.sample_tokens import SampleTokens
from fbmodel.transformers.tasks.draft import ModelDraft
from fbmodel.transformers.tasks.generation.keys import KEYS, check_generation_keys

_PROCESSOR = "processor_config.json"
PROCESSOR_KEYS = KnownKeys(followed={"feature_extractor", "audio_processor"}, ignored={"processor_class"})
FEATURE_KEYS = KnownKeys(
    followed={"chunk_length", "feature_size", "hop_length", "n_fft", "padding_value", "sampling_rate"},
    # The library computes the first three anew, and the pipeline always asks for a mask, which goes unused.
    ignored={"mel_filters", "n_samples", "nb_max_frames", "return_attention_mask", "processor_class"},
    neutral={"feature_extractor_type": ["WhisperFeatureExtractor"], "padding_side": ["right"], "dither": [0]},
)
_OF_WHISPER = (
    "forced_decoder_ids",
    "is_multilingual",
    "lang_to_id",
    "language",
    "max_initial_timestamp_index",
    "no_timestamps_token_id",
    "return_timestamps",
    "task",
    "task_to_id",
)
_IGNORED = (
    # Whisper samples, or tries a window again, only at temperatures that a call gives.
    *SAMPLING,
    "do_sample",
    "compression_ratio_threshold",
    # Its encoder takes no tokens.
    "encoder_no_repeat_ngram_size",
    "encoder_repetition_penalty",
    # These are for the times of single words, and for a text that comes before the prompt.
    "alignment_heads",
    "num_frames",
    "return_token_timestamps",
    "prev_sot_token_id",
    "prompt_condition_type",
    # Its `generate` writes this for itself.
    "_mask_length",
)
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "_detect_timestamp_from_logprob": (True,),
    "condition_on_prev_tokens": (False,),
    "force_bos_token_to_be_generated": (False,),
    "force_unique_generate_call": (False,),
    "forced_bos_token_id": (),
    "logprob_threshold": (),
    "max_time": (),
    "no_speech_threshold": (),
    "stop_strings": (),
}
GENERATION_KEYS = KnownKeys(
    followed={*KEYS.followed, *_OF_WHISPER} - {*_IGNORED, *_NEUTRAL},
    ignored={*KEYS.ignored, *_IGNORED},
    neutral={**KEYS.neutral, **_NEUTRAL},
)


def describe_features(draft: ModelDraft) -> int:
    """Gives the number of frames in a window."""
    checkpoint, config = draft.checkpoint, draft.network.config
    PROCESSOR_KEYS.check(processor := checkpoint.json(_PROCESSOR), checkpoint.name, _PROCESSOR)
    nested = processor.get("feature_extractor", processor.get("audio_processor"))
    if not (settings := nested or checkpoint.json(PREPROCESSOR)):
        raise UnsupportedFormatError(
            f"{checkpoint.name}: has no {PREPROCESSOR}; save its processor into its folder"
        )
    FEATURE_KEYS.check(settings, checkpoint.name, _PROCESSOR if nested else PREPROCESSOR)
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
    made = extractor.feature_size, extractor.nb_max_frames
    if made != (taken := (config.num_mel_bins, FRAMES_PER_TIMESTAMP * config.max_source_positions)):
        raise ValidationError(
            f"{checkpoint.name}: its feature_size and chunk_length give bands and frames of {made}, and its "
            f"network takes {taken}; save the processor that it was trained with into its folder"
        )
    draft.assets[PREPROCESSOR] = extractor.to_json_string().encode()
    return int(extractor.nb_max_frames)


def describe_tokens(draft: ModelDraft) -> SampleTokens:
    network, tokenizer = draft.network, text_metadata.load_tokenizer(draft.checkpoint)
    if tokenizer.clean_up_tokenization_spaces and getattr(tokenizer, CLEANS_AFTER_BPE, False):
        raise unfollowed(draft.checkpoint.name, TOKENIZER_CONFIG, CLEANS_AFTER_BPE, True)
    draft.assets.update(text_metadata.text_assets(draft.checkpoint, draft.task, network, tokenizer))
    draft.metadata["text.max_length"] = longest = network.config.max_target_positions
    draft.metadata[SPECIAL_IDS] = sorted(set(tokenizer.all_special_ids))
    return SampleTokens(network, tokenizer, text_metadata.pad_id(network, tokenizer), longest)


def describe_generation(draft: ModelDraft) -> None:
    name, settings = draft.checkpoint.name, draft.network.generation_config.to_diff_dict()
    check_generation_keys(GENERATION_KEYS, draft)
    if "no_timestamps_token_id" not in settings:
        raise UnsupportedFormatError(
            f"{name}: its generation settings lack 'no_timestamps_token_id', which long recordings need; "
            f"copy {GENERATION} from the Whisper model that it was trained from"
        )
    if settings.get("forced_decoder_ids") is None:
        settings["forced_decoder_ids"] = getattr(draft.network.config, "forced_decoder_ids", None)
    draft.assets[GENERATION] = as_json({key: value for key, value in settings.items() if value is not None})
    codes = {token.strip("<|>") for token in settings.get("lang_to_id") or ["en"]}
    draft.metadata[LANGUAGE_NAMES] = {name: code for name, code in TO_LANGUAGE_CODE.items() if code in codes}
