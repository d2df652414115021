"""`/v1/audio/transcriptions`, as the `openai` client expects it."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from fbmodel.runtime.stopping import raise_if_stopped
from fbmodel.serving.lane import Work
from fbmodel.serving.scheduler import Ticket
from fbmodel.serving.server.admitting import TRANSCRIPTIONS, check_route, read_request
from fbmodel.serving.server.bodies import ChunkedResponse, header
from fbmodel.serving.server.events import Emit, EventStream
from fbmodel.serving.server.failures import Invalid, TooLarge
from fbmodel.serving.server.forms import read_form
from fbmodel.serving.server.gateway import Gateway
from fbmodel.serving.server.transcripts import FORMATS, Events, Format

# The values that change nothing, beside the empty one. `user` may have any.
_IDLE = {
    "temperature": r"0+\.?0*|\.0+",
    "timestamp_granularities": "segment",
    "chunking_strategy": "auto",
    "user": "(?s).*",
}
_FOLLOWED = ("model", "file", "language", "response_format", "stream")


@dataclasses.dataclass
class _Asked:
    model: str
    audio: bytes
    language: str | None
    format: Format
    stream: bool


async def transcribe(gateway: Gateway, request: Request) -> Response | EventStream:
    parse = functools.partial(_parsed, header(request, b"content-type"))
    asked, admission = await read_request(gateway, request, parse)
    if asked.stream:
        return EventStream(gateway, admission, functools.partial(_stream, asked))
    async with admission as ticket:
        body = await _heard(ticket, asked, asked.format.write)
        gateway.limits.check_response(len(body))
    return ChunkedResponse(gateway, [body], asked.format.media_type)


async def _stream(asked: _Asked, ticket: Ticket, emit: Emit) -> None:
    events = Events(emit)
    await _heard(ticket, asked, events.done, events.grown)


async def _heard(
    ticket: Ticket, asked: _Asked, finish: Callable[[Any], Any], on_text: Callable[[str], None] | None = None
) -> Any:
    """What `finish` gives for the transcript. Both functions are called on the run's thread."""
    check_route(ticket, TRANSCRIPTIONS)
    on_read = functools.partial(_check_reading, ticket.limits.max_audio_seconds)
    hear = functools.partial(
        ticket.model._transcript, timed=asked.format.is_timed, on_read=on_read, on_text=on_text
    )
    return await ticket.run(
        Work(lambda recordings: [finish(hear(each, asked.language)) for each in recordings], asked.audio)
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


def _parsed(content_type: str | None, body: bytearray) -> _Asked:
    fields, audio = _followed(read_form(content_type, body))
    if "model" not in fields:
        raise Invalid("the form lacks 'model'", "model")
    if audio is None:
        raise Invalid(
            "the form lacks 'file', which must be an uploaded file, as in `curl -F file=@a.wav`", "file"
        )
    if (name := fields.get("response_format", "json")) not in FORMATS:
        raise Invalid(f"response_format must be one of {', '.join(FORMATS)}", "response_format")
    stream = fields.get("stream", "false").lower()
    if stream != "false" and (stream != "true" or FORMATS[name].is_timed):
        raise Invalid("stream must be false, or true with a response_format of json or text", "stream")
    return _Asked(fields["model"], audio, fields.get("language"), FORMATS[name], stream == "true")


def _followed(parts: list[tuple[str, str | bytes]]) -> tuple[dict[str, str], bytes | None]:
    """The fields that bear on the answer, and the file."""
    found: dict[str, str | bytes] = {}
    for spelled, value in parts:
        # Clients send a list as `name[]`, and an object as `name[key]`.
        name = "language" if (given := spelled.partition("[")[0][:100]) == "languages" else given
        if value == "" or (isinstance(value, str) and re.fullmatch(_IDLE.get(name, ""), value)):
            continue
        if name not in _FOLLOWED:
            what = "this value of " * (name in _IDLE)
            raise Invalid(f"{what}the parameter {name!r} is not supported here; leave it out", name)
        if name in found:
            raise Invalid(f"only one {name} may be given", given)
        found[name] = value
    audio = found.pop("file", None)
    try:
        fields = {name: value if isinstance(value, str) else value.decode() for name, value in found.items()}
    except UnicodeError:
        raise Invalid("only 'file' may be anything but text") from None
    return fields, audio if isinstance(audio, bytes) else None
