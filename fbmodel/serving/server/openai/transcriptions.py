"""`/v1/audio/transcriptions`, as the `openai` client expects it."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from fbmodel.runtime.stopping import raise_if_stopped
from fbmodel.serving.model_queue import Work
from fbmodel.serving.scheduler import AdmittedRequest
from fbmodel.serving.server.bodies import ChunkedResponse, header
from fbmodel.serving.server.errors import BadRequest, TooLarge
from fbmodel.serving.server.gateway import Gateway
from fbmodel.serving.server.openai.admission import TRANSCRIPTIONS, check_route, read_request
from fbmodel.serving.server.openai.event_stream import Emit, EventStream
from fbmodel.serving.server.openai.forms import read_form
from fbmodel.serving.server.openai.transcript_formats import FORMATS, Events, Format

# The values that change nothing, beside the empty one. `user` may have any.
_NEUTRAL_VALUES = {
    "temperature": r"0+\.?0*|\.0+",
    "timestamp_granularities": "segment",
    "chunking_strategy": "auto",
    "user": "(?s).*",
}
_FOLLOWED = ("model", "file", "language", "response_format", "stream")


@dataclasses.dataclass
class _Form:
    model: str
    audio: bytes
    language: str | None
    format: Format
    stream: bool


async def transcribe(gateway: Gateway, request: Request) -> Response | EventStream:
    parse = functools.partial(_parsed, header(request, b"content-type"))
    form, admission = await read_request(gateway, request, parse)
    if form.stream:
        return EventStream(gateway, admission, functools.partial(_stream, form))
    async with admission as admitted:
        body = await _run_transcription(admitted, form, form.format.write)
        gateway.limits.check_response(len(body))
    return ChunkedResponse(gateway, [body], form.format.media_type)


async def _stream(form: _Form, admitted: AdmittedRequest, emit: Emit) -> None:
    events = Events(emit)
    await _run_transcription(admitted, form, events.done, events.grown)


async def _run_transcription(
    admitted: AdmittedRequest,
    form: _Form,
    finish: Callable[[Any], Any],
    on_text: Callable[[str], None] | None = None,
) -> Any:
    """What `finish` gives for the transcript. Both functions are called on the run's thread."""
    check_route(admitted, TRANSCRIPTIONS)
    on_read = functools.partial(_check_reading, admitted.limits.max_audio_seconds)
    transcript_of = functools.partial(
        admitted.model._transcript, timed=form.format.is_timed, on_read=on_read, on_text=on_text
    )
    return await admitted.run(
        Work(
            lambda recordings: [finish(transcript_of(each, form.language)) for each in recordings], form.audio
        )
    )


def _check_reading(longest: float, seconds: float) -> None:
    """A small file can take minutes to decode, and the engine, which stops a run, has no part in that."""
    raise_if_stopped()
    if seconds > longest:
        raise TooLarge(
            f"the recording is longer than the limit of {longest:g} seconds; "
            "send it in parts, or raise the server's --max-audio-seconds",
            "file",
        )


def _parsed(content_type: str | None, body: bytearray) -> _Form:
    fields, audio = _followed(read_form(content_type, body))
    if "model" not in fields:
        raise BadRequest("the form lacks 'model'", "model")
    if audio is None:
        raise BadRequest(
            "the form lacks 'file', which must be an uploaded file, as in `curl -F file=@a.wav`", "file"
        )
    if (name := fields.get("response_format", "json")) not in FORMATS:
        raise BadRequest(f"response_format must be one of {', '.join(FORMATS)}", "response_format")
    stream = fields.get("stream", "false").lower()
    if stream != "false" and (stream != "true" or FORMATS[name].is_timed):
        raise BadRequest("stream must be false, or true with a response_format of json or text", "stream")
    return _Form(fields["model"], audio, fields.get("language"), FORMATS[name], stream == "true")


def _followed(parts: list[tuple[str, str | bytes]]) -> tuple[dict[str, str], bytes | None]:
    """The fields that bear on the answer, and the file."""
    found: dict[str, str | bytes] = {}
    for spelled, value in parts:
        # Clients send a list as `name[]`, and an object as `name[key]`.
        name = "language" if (given := spelled.partition("[")[0][:100]) == "languages" else given
        if value == "" or (isinstance(value, str) and re.fullmatch(_NEUTRAL_VALUES.get(name, ""), value)):
            continue
        if name not in _FOLLOWED:
            what = "this value of " * (name in _NEUTRAL_VALUES)
            raise BadRequest(f"{what}the parameter {name!r} is not supported here; leave it out", name)
        if name in found:
            raise BadRequest(f"only one {name} may be given", given)
        found[name] = value
    audio = found.pop("file", None)
    try:
        fields = {name: value if isinstance(value, str) else value.decode() for name, value in found.items()}
    except UnicodeError:
        raise BadRequest("only 'file' may be anything but text") from None
    return fields, audio if isinstance(audio, bytes) else None
