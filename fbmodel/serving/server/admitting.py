"""What the routes of built models share: reading a request, its admission, and which route has which task."""

import contextlib
from collections.abc import Callable
from typing import Protocol, TypeVar

from starlette.requests import Request

from fbmodel.serving.scheduler import Ticket
from fbmodel.serving.served import Whole
from fbmodel.serving.server.bodies import header, parsed_body
from fbmodel.serving.server.failures import Invalid
from fbmodel.serving.server.gateway import Gateway, deadline_header
from fbmodel.serving.server.openai_requests import TextRequest, parsed, too_many_texts
from fbmodel.text.settings import Settings, Task

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
CHAT = "/v1/chat/completions, /v1/responses or /v1/completions"
TRANSCRIPTIONS, RUN = "/v1/audio/transcriptions", "/v1/run"

_OWN_ROUTES = {Task.EMBEDDING: EMBEDDINGS, Task.GENERATION: CHAT, Task.SPEECH: TRANSCRIPTIONS}

Admission = contextlib.AbstractAsyncContextManager[Ticket]


class _ForModel(Protocol):
    model: str


R = TypeVar("R", bound=_ForModel)
T = TypeVar("T", bound=TextRequest)


async def read_request(
    gateway: Gateway, request: Request, parse: Callable[[bytearray], R]
) -> tuple[R, Admission]:
    asked, nbytes = await parsed_body(request, gateway, parse)
    timeout = deadline_header(header(request, b"request-timeout"))
    return asked, gateway.request(asked.model, Whole.BUILT, "rest", nbytes, timeout)


async def read_json(gateway: Gateway, request: Request, kind: type[T]) -> tuple[T, Admission]:
    return await read_request(gateway, request, lambda body: parsed(body, kind, gateway.limits.max_texts))


def check_route(ticket: Ticket, route: str) -> None:
    settings: Settings = ticket.model._settings
    if route not in (routes := _routes_of(settings)):
        raise Invalid(
            f"model {settings.name!r} was built for {settings.task}; use {' or '.join(routes)}", "model"
        )


def check_count(ticket: Ticket, count: int, parameter: str) -> None:
    if not count:
        raise Invalid(f"{parameter} must not be an empty list", parameter)
    if count > ticket.limits.max_texts:
        raise too_many_texts(ticket.limits.max_texts)


def _routes_of(settings: Settings) -> tuple[str, ...]:
    if settings.task in (Task.CLASSIFICATION, Task.RANKING) and len(settings.get("labels", list, [])) == 1:
        return RERANK, RUN
    return (_OWN_ROUTES.get(settings.task, RUN),)
