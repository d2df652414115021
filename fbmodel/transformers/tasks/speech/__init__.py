"""Transcribing speech with Whisper."""

from fbmodel.errors import UnsupportedFormatError
from fbmodel.transformers.recipes import Recipe
from fbmodel.transformers.tasks.draft import ModelDraft
from fbmodel.transformers.tasks.speech.checking import check
from fbmodel.transformers.tasks.speech.settings import describe_features, describe_generation, describe_tokens
from fbmodel.transformers.tasks.speech.tracing import WhisperRecipe

__all__ = ["check", "recipe"]


def recipe(draft: ModelDraft) -> Recipe:
    if draft.network.config.model_type != "whisper":
        raise UnsupportedFormatError(
            f"{draft.checkpoint.name}: is a {type(draft.network).__name__}, and of the models for speech "
            "only Whisper can be built"
        )
    frames, tokens = describe_features(draft), describe_tokens(draft)
    describe_generation(draft)
    return WhisperRecipe(draft.network, tokens, frames)
