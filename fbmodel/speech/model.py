"""SpeechModel: a recording to its text, one window after another."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple

from fbmodel.speech.audio import Audio, opened
from fbmodel.speech.features import FeatureExtractor, Spectrogram
from fbmodel.speech.timestamps import Span
from fbmodel.speech.whisper import WindowTranscriber
from fbmodel.text.built import BuiltModel, Compiled
from fbmodel.text.settings import Medium, Task
from fbmodel.text.tokenizing import Tokenizer

SPECIAL_IDS = "text.special_ids"
_SPELLED_TIME = re.compile(r"<\|\d+\.\d+\|>")


class Segment(NamedTuple):
    """Its times are in seconds, and `tokens` are those of its text."""

    start: float
    end: float
    text: str
    tokens: list[int]


class Transcript(NamedTuple):
    """`language` is a code such as "en", `language_name` is "english" then, and `duration` is in seconds."""

    text: str
    language: str
    language_name: str
    duration: float
    segments: list[Segment]


class SpeechModel(BuiltModel):
    """A Whisper file that `fbmodel build` made, compiled. Many threads may use it at once.

    `file` and `threads` are as for `TextModel`.
    """

    _MEDIUM = Medium.SPEECH
    _CALLS: ClassVar = {Task.SPEECH: ("transcribe",)}

    def _set_up(self, compiled: Compiled) -> None:
        # The engine first, so that another thread brings in the weights while the tokenizer loads.
        self._transcriber = WindowTranscriber(self._settings, compiled("encode"), compiled("decode"))
        self._extractor = FeatureExtractor(self._settings)
        self._tokenizer = Tokenizer(self._settings, truncates=False)
        self._special = self._settings.get(SPECIAL_IDS, list, [])

    def transcribe(self, audio: Audio, language: str | None = None) -> str:
        """Return what is said in a recording of any length, as transformers' pipeline does.

        `audio` is a path, the bytes of an audio or video file, or `(samples, rate)`. Samples are floats from
        -1 to 1, or full-scale int16, int32 or uint8, at 1,000 to 768,000 Hz. Of two axes, the shorter has the
        channels, which are averaged. A file's channels are mixed as surround sound, which may leave some out.

        `language` is a code such as "de" or an English name such as "German". Without it, the model takes its
        checkpoint's language, or else tells it from the first 30 seconds.
        """
        return self._transcript(audio, language).text

    def _transcript(
        self,
        audio: Audio,
        language: str | None = None,
        *,
        timed: bool = False,
        on_read: Callable[[float], None] | None = None,
        on_text: Callable[[str], None] | None = None,
    ) -> Transcript:
        """Unless it is `timed`, a short recording is one segment. Asking for times can change the text.

        Before the network runs, `on_read` is given the seconds that have been decoded so far. After each
        window, `on_text` is given all the text so far.
        """
        transcriber, prompts = self._transcriber, self._transcriber.prompts
        told, segments = prompts.language_token(language), list[Segment]()
        with opened(audio, self._extractor.rate) as recording:
            sound = Spectrogram(self._extractor, recording, on_read)
            is_timed = timed or sound.is_long or transcriber.always_times
            encoded = transcriber.encode(sound.window(0))
            prompt = transcriber.prompt(encoded, told, is_timed)
            start = number = 0
            while start < sound.length:
                if start:
                    del encoded  # A large model's keys and values for one window take 500 MB.
                    encoded = transcriber.encode(sound.window(start))
                tokens = transcriber.tokens(encoded, prompt, is_timed, number)
                length = min(sound.length - start, self._extractor.window)
                spans, advance = transcriber.timestamps.spans(tokens, length)
                segments += self._segments(spans, start, sound.seconds)
                start, number = start + advance, number + 1
                if on_text:
                    on_text(_text_of(segments))
        code = prompts.language_of(prompt)
        return Transcript(_text_of(segments), code, prompts.name_of(code), sound.seconds, segments)

    def _segments(self, spans: Sequence[Span], offset: int, duration: float) -> Iterator[Segment]:
        """The model may name times in the silence that fills up a window."""
        pace, first_time = self._extractor.hop / self._extractor.rate, self._transcriber.timestamps.zero
        for span in spans:
            tokens = [token for token in span.tokens if token < first_time and token not in self._special]
            spelled = self._tokenizer.backend.decode(tokens, skip_special_tokens=False)
            if text := _SPELLED_TIME.sub("", spelled):
                start, end = (min(round((offset + frame) * pace, 2), duration) for frame in span[:2])
                yield Segment(start, max(start, end), text, tokens)


def _text_of(segments: Sequence[Segment]) -> str:
    return "".join(segment.text for segment in segments)
