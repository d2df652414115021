"""A transcript in each of the formats of OpenAI's API."""

import html
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from fbmodel.serving.server.bodies import JSON
from fbmodel.serving.server.events import Emit

if TYPE_CHECKING:
    from fbmodel.speech.model import Segment, Transcript


class Format(NamedTuple):
    write: Callable[["Transcript"], bytes]
    media_type: str
    is_timed: bool = False


def _summary(heard: "Transcript") -> dict[str, Any]:
    return {"text": heard.text.strip(), "usage": {"type": "duration", "seconds": math.ceil(heard.duration)}}


def _verbose(heard: "Transcript") -> bytes:
    segments = [{"id": number, **segment._asdict()} for number, segment in enumerate(heard.segments)]
    head = {"task": "transcribe", "language": heard.language_name, "duration": heard.duration}
    return msgspec.json.encode(head | _summary(heard) | {"segments": segments})


class Events:
    """Those of a stream. Its deltas add up to the text that the other formats give."""

    def __init__(self, emit: Emit) -> None:
        self._emit, self._sent = emit, 0

    def grown(self, text: str) -> None:
        if delta := text.strip()[self._sent :]:
            self._sent += len(delta)
            self._emit({"type": "transcript.text.delta", "delta": delta})

    def done(self, heard: "Transcript") -> None:
        self._emit({"type": "transcript.text.done", "text": heard.text.strip()})


def _srt(heard: "Transcript") -> bytes:
    """The format has no escapes, and an arrow would be read as a line of times."""
    return "".join(
        f"{number}\n{_times(segment, ',')}\n{line.replace('-->', '-- >')}\n\n"
        for number, (segment, line) in enumerate(_cues(heard), 1)
    ).encode()


def _vtt(heard: "Transcript") -> bytes:
    cues = (f"{_times(segment, '.')}\n{html.escape(line, quote=False)}\n\n" for segment, line in _cues(heard))
    return "".join(["WEBVTT\n\n", *cues]).encode()


def _cues(heard: "Transcript") -> list[tuple["Segment", str]]:
    """Each with its text on one line, since an empty line ends a cue."""
    return [(segment, line) for segment in heard.segments if (line := " ".join(segment.text.split()))]


def _times(segment: "Segment", point: str) -> str:
    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"


_TEXT = "text/plain; charset=utf-8"

FORMATS = {
    "json": Format(lambda heard: msgspec.json.encode(_summary(heard)), JSON),
    "text": Format(lambda heard: f"{heard.text.strip()}\n".encode(), _TEXT),
    "verbose_json": Format(_verbose, JSON, is_timed=True),
    "srt": Format(_srt, _TEXT, is_timed=True),
    "vtt": Format(_vtt, "text/vtt; charset=utf-8", is_timed=True),
}
