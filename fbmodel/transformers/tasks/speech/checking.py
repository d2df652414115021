"""Give raw samples to the finished file and to transformers' pipeline, both over a made-up network."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput

from fbmodel.ir.model import Model
from fbmodel.speech import SpeechModel
from fbmodel.torch.preparation import replaced
from fbmodel.transformers.checking import difference
from fbmodel.transformers.tasks.draft import ModelDraft
from fbmodel.transformers.tasks.generation.fake_network import FakeNetwork, uncached
from fbmodel.transformers.text_metadata import load_tokenizer

_REFERENCE = "transformers' pipeline, over a made-up network,"
_WORDS = "it is here , so we go ."
# With the prompt. From here on, a text is ever more likely to end.
_USUAL_TOKENS, _END_BIAS_PER_TOKEN = 12, 4
# Features span 2, and two ways of computing a float32 spectrum stay well within this.
_TOLERANCE = 2e-3
_JITTER = 0.01


class _Case(NamedTuple):
    windows: float
    language: str | None


class _FakeWhisper(FakeNetwork):
    """It keeps each window's features, and answers by their count, so that rounding changes nothing."""

    def __init__(self, network: Any, tokenizer: Any, jitter: float) -> None:
        config, size = network.generation_config, network.config.vocab_size
        zero, self._end = config.no_timestamps_token_id + 1, config.eos_token_id
        banned = [*(config.suppress_tokens or ())[-3:], *(config.begin_suppress_tokens or ())[:3]]
        words = [*tokenizer.encode(_WORDS, add_special_tokens=False), *banned, zero - 1]
        super().__init__(size, zero, words, [], 0, jitter)
        # Only a few times are likely, which lie far apart, so that there are few windows.
        self._bias[[zero, *(zero + (size - zero) * tenths // 10 for tenths in (4, 5, 7, 9))]] = 2
        self._bias[[token for token in range(self._end + 1, zero) if token not in words]] = -5
        self._untimed = zero - 1
        self.windows: list[NDArray[Any]] = []

    def record(self, features: NDArray[Any]) -> NDArray[Any]:
        """The pipeline hears the first window twice, to tell the language."""
        if not self.windows or not np.array_equal(features, self.windows[-1]):
            self.windows.append(features.copy())
        return np.array([[len(self.windows)]])

    def logits(self, source: NDArray[Any], rows: NDArray[Any]) -> NDArray[np.float32]:
        logits = super().logits(source, rows)
        logits[:, self._end] += _END_BIAS_PER_TOKEN * (rows.shape[1] - _USUAL_TOKENS)
        if self._untimed in rows[0]:
            # No rule orders the times then, and two of 0 would have the pipeline hear a window for ever.
            logits[:, self._untimed + 1 :] = -1e3
        return logits

    def compiled(self, method: str) -> Any:
        if method == "encode":
            return SimpleNamespace(run=lambda inputs: {"source": self.record(inputs["input_features"])})
        return super().compiled(method)

    @contextlib.contextmanager
    def replacing_whisper(self, network: Any, config: Any) -> Iterator[None]:
        """For `generate` without a cache."""
        encoder, nothing = network.get_encoder(), torch.zeros(1, 1, 1)

        @functools.wraps(encoder.forward)
        def encode(input_features: torch.Tensor, **others: Any) -> Any:
            self.record(input_features.numpy())
            return BaseModelOutput(nothing)

        @functools.wraps(network.forward)
        def forward(decoder_input_ids: torch.Tensor, input_features: Any = None, **others: Any) -> Any:
            if input_features is not None:
                encode(input_features)
            logits = self.logits(np.array([len(self.windows)]), decoder_input_ids.numpy())
            return Seq2SeqLMOutput(logits=torch.from_numpy(logits)[:, None])

        with replaced(encoder, forward=encode), replaced(network, forward=forward, generation_config=config):
            yield


def check(draft: ModelDraft, model: Model) -> None:
    comparison = _Comparison(draft, model)
    cases, config = [_Case(0.2, None), _Case(1.3, None)], draft.network.generation_config
    if (languages := getattr(config, "lang_to_id", None)) and getattr(config, "is_multilingual", True):
        cases.append(_Case(0.1, max(languages)))
    for case in cases:
        # A difference that a small change of the logits undoes was a tie within rounding.
        if (found := comparison.difference(case, 0)) and comparison.difference(case, _JITTER):
            seconds = case.windows * comparison.extractor.chunk_length
            raise draft.differs(_REFERENCE, f"{seconds:g} seconds of a made-up sound", *found)


class _Comparison:
    def __init__(self, draft: ModelDraft, model: Model) -> None:
        self._network, self._tokenizer = draft.network, load_tokenizer(draft.checkpoint)
        self._settings, self._config = uncached(draft, model)
        self.extractor = transformers.WhisperFeatureExtractor.from_pretrained(draft.checkpoint.folder)
        # The last one is kept, so that the next shares its tokenizer.
        self._model: SpeechModel | None = None

    def difference(self, case: _Case, jitter: float) -> tuple[str, str] | None:
        """What the file gives and what the pipeline does, unless that is the same."""
        sound = _sound(int(case.windows * self.extractor.n_samples))
        ours, theirs = (_FakeWhisper(self._network, self._tokenizer, jitter) for _ in range(2))
        self._model = SpeechModel._compiled_by(self._settings, ours.compiled)
        text = self._model.transcribe((sound, self.extractor.sampling_rate), case.language)
        with theirs.replacing_whisper(self._network, self._config), warnings.catch_warnings(action="ignore"):
            pipeline = transformers.AutomaticSpeechRecognitionPipeline(
                self._network, self.extractor, self._tokenizer, device="cpu"
            )
            options = {"language": case.language} if case.language else {}
            expected = pipeline(sound, return_timestamps=case.windows > 1 or None, generate_kwargs=options)
        if text != expected["text"]:
            return text, expected["text"]
        first, second = (np.concatenate(side.windows) for side in (ours, theirs))
        found = difference(first, second, 0, _TOLERANCE)
        return found and (f"features with {found[0]}", found[1])


def _sound(length: int) -> NDArray[np.float32]:
    """Bursts of noise that grow louder, so that the end sets the level of the silence between them."""
    time = np.linspace(0, 1, length)
    loudness = np.cos(18 * time).clip(0) * (time + 0.1) / 5
    return np.asarray(np.random.default_rng(0).standard_normal(length) * loudness, np.float32)
