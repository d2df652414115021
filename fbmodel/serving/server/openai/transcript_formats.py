"""A transcript in each of the formats of OpenAI's API."""

import html
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from fbmodel.serving.server.bodies import JSON
from fbmodel.serving.server.openai.event_stream import Emit

if TYPE_CHECKING:
    from fbmodel.speech.model import Segment, Transcript


class Format(NamedTuple):
    """For one that `is_timed` the model is asked for timestamps, which can change its words."""

    write: Callable[["Transcript"], bytes]
    media_type: str
    is_timed: bool = False


def _summary(transcript: "Transcript") -> dict[str, Any]:
    return {
        "text": transcript.text.strip(),
        "usage": {"type": "duration", "seconds": math.ceil(transcript.duration)},
    }


def _verbose(transcript: "Transcript") -> bytes:
    segments = [{"id": number, **segment._asdict()} for number, segment in enumerate(transcript.segments)]
    head = {"task": "transcribe", "language": transcript.language_name, "duration": transcript.duration}
    return msgspec.json.encode(head | _summary(transcript) | {"segments": segments})


class Events:
    """Those of a stream. Its deltas add up to the text that the other formats give."""

    def __init__(self, emit: Emit) -> None:
        self._emit, self._sent = emit, 0

    def grown(self, text: str) -> None:
        if delta := text.strip()[self._sent :]:
            self._sent += len(delta)
            self._emit({"type": "transcript.text.delta", "delta": delta})

    def done(self, transcript: "Transcript") -> None:
        self._emit({"type": "transcript.text.done", "text": transcript.text.strip()})


def _srt(transcript: "Transcript") -> bytes:
    """The format has no escapes, and an arrow would be read as a line of times."""
    return "".join(
        f"{number}\n{_times(segment, ',')}\n{line.replace('-->', '-- >')}\n\n"
        for number, (segment, line) in enumerate(_cues(transcript), 1)
    ).encode()


def _vtt(transcript: "Transcript") -> bytes:
    cues = (
        f"{_times(segment, '.')}\n{html.escape(line, quote=False)}\n\n" for segment, line in _cues(transcript)
    )
    return "".join(["WEBVTT\n\n", *cues]).encode()


def _cues(transcript: "Transcript") -> list[tuple["Segment", str]]:
    """Each with its text on one line, since an empty line ends a cue."""
    return [(segment, line) for segment in transcript.segments if (line := " ".join(segment.text.split()))]


def _times(segment: "Segment", point: str) -> str:
    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"


_TEXT = "text/plain; charset=utf-8"

FORMATS = {
    "json": Format(lambda transcript: msgspec.json.encode(_summary(transcript)), JSON),
    "text": Format(lambda transcript: f"{transcript.text.strip()}\n".encode(), _TEXT),
    "verbose_json": Format(_verbose, JSON, is_timed=True),
    "srt": Format(_srt, _TEXT, is_timed=True),
    "vtt": Format(_vtt, "text/vtt; charset=utf-8", is_timed=True),
}
