"""Whisper's network at work: one window of sound to its tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ValidationError
from fbmodel.runtime.executable import Executable
from fbmodel.speech.features import Frames
from fbmodel.speech.prompts import Prompts
from fbmodel.speech.timestamps import Timestamps
from fbmodel.text.beams import BeamSearch, Hypotheses
from fbmodel.text.decoding import DecodingState
from fbmodel.text.generation_settings import FOLLOWED, checked, filled
from fbmodel.text.logits_processor import LogitsProcessor
from fbmodel.text.sampling import Sampler
from fbmodel.text.settings import GENERATION, Settings

# The decoder's keys and values for a window.
EncoderOutput = dict[str, Any]

# The pipeline's own, where the checkpoint is silent.
_BEAMS, _NEW_TOKENS = 5, 256


class WindowTranscriber:
    def __init__(self, settings: Settings, encoder: Executable, decoder: Executable) -> None:
        self._settings, self._encoder, self._decoder = settings, encoder, decoder
        self._in_place, config = settings.get("text.cache_in_place", bool, False), settings.json(GENERATION)
        with self._blaming_settings():
            self._config = checked({key: config.get(key) for key in FOLLOWED})
            self._config.setdefault("num_beams", _BEAMS)
            self.prompts, self.always_times = Prompts(settings, config), bool(config.get("return_timestamps"))
            [end], latest = self._config["eos_token_id"], config.get("max_initial_timestamp_index")
            zero = int(config["no_timestamps_token_id"]) + 1
            self.timestamps = Timestamps(zero, end, None if latest is None else int(latest))

    def encode(self, features: Frames) -> EncoderOutput:
        return self._encoder.run({"input_features": features})

    def prompt(self, encoded: EncoderOutput, language: int | None, is_timed: bool) -> list[int]:
        with self._blaming_settings():
            return self.prompts.tokens(language, is_timed, self._decoding(encoded).feed)

    def tokens(
        self, encoded: EncoderOutput, prompt: list[int], is_timed: bool, earlier_windows: int
    ) -> list[int]:
        """Those after the prompt, without the end token."""
        longest, end = self._longest(prompt, earlier_windows), self.timestamps.end_token
        processor = filled(LogitsProcessor, self._config | {"max_length": longest})

        def adjust(scores: NDArray[np.float32], tokens: list[int]) -> None:
            with self._blaming_settings():
                processor.apply(scores, tokens, len(tokens) - len(prompt))
                if is_timed:
                    self.timestamps.restrict(scores, tokens[len(prompt) :])

        texts, most = Hypotheses(lambda: self._decoding(encoded), prompt, 0), max(longest - len(prompt), 0)
        if (search := filled(BeamSearch, self._config)).num_beams > 1:
            *_, new = search.steps(texts, most, adjust, Sampler(), lambda new: new[-1] == end)
            return new[:-1] if new[-1:] == [end] else new
        for _ in range(most):
            adjust(logits := texts.logits()[0], texts.rows[0])
            if (token := Sampler().choose(logits)) == end:
                break
            texts.extend([0], [token])
        return texts.rows[0][len(prompt) :]

    def _longest(self, prompt: list[int], earlier_windows: int) -> int:
        config, positions = self._config, self._settings.max_length
        if "max_new_tokens" in config or "max_length" not in config:
            return min(len(prompt) + int(config.get("max_new_tokens", _NEW_TOKENS)), positions)
        # transformers adds the prompt to this limit once more for each window.
        return min(int(config["max_length"]) + len(prompt) * (earlier_windows + 1), positions)

    def _decoding(self, encoded: EncoderOutput) -> DecodingState:
        return DecodingState(self._decoder, encoded, in_place=self._in_place)

    @contextmanager
    def _blaming_settings(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError, LookupError, AttributeError, OverflowError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValidationError(
                f"{self._settings.name}: a bad value in {GENERATION!r}: {problem}"
            ) from None
