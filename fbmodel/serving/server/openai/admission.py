"""What the routes of built models share: reading a request, its admission, and which route has which task."""

import contextlib
from collections.abc import Callable
from typing import Protocol, TypeVar

from starlette.requests import Request

from fbmodel.serving.scheduler import AdmittedRequest
from fbmodel.serving.served import Auto
from fbmodel.serving.server.bodies import header, parsed_body
from fbmodel.serving.server.errors import BadRequest
from fbmodel.serving.server.gateway import Gateway, deadline_header
from fbmodel.serving.server.openai.requests import TextRequest, parsed, too_many_texts
from fbmodel.text.settings import Settings, Task

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
CHAT = "/v1/chat/completions, /v1/responses or /v1/completions"
TRANSCRIPTIONS, RUN = "/v1/audio/transcriptions", "/v1/run"

_OWN_ROUTES = {Task.EMBEDDING: EMBEDDINGS, Task.GENERATION: CHAT, Task.SPEECH: TRANSCRIPTIONS}

Admission = contextlib.AbstractAsyncContextManager[AdmittedRequest]


class _ForModel(Protocol):
    model: str


R = TypeVar("R", bound=_ForModel)
T = TypeVar("T", bound=TextRequest)


async def read_request(
    gateway: Gateway, request: Request, parse: Callable[[bytearray], R]
) -> tuple[R, Admission]:
    params, nbytes = await parsed_body(request, gateway, parse)
    timeout = deadline_header(header(request, b"request-timeout"))
    return params, gateway.request(params.model, Auto.TASK_MODEL, "rest", nbytes, timeout)


async def read_json(gateway: Gateway, request: Request, kind: type[T]) -> tuple[T, Admission]:
    return await read_request(gateway, request, lambda body: parsed(body, kind, gateway.limits.max_texts))


def check_route(admitted: AdmittedRequest, route: str) -> None:
    settings: Settings = admitted.model._settings
    if route not in (routes := _routes_of(settings)):
        raise BadRequest(
            f"model {settings.name!r} was built for {settings.task}; use {' or '.join(routes)}", "model"
        )


def check_count(admitted: AdmittedRequest, count: int, parameter: str) -> None:
    if not count:
        raise BadRequest(f"{parameter} must not be an empty list", parameter)
    if count > admitted.limits.max_texts:
        raise too_many_texts(admitted.limits.max_texts)


def _routes_of(settings: Settings) -> tuple[str, ...]:
    if settings.task in (Task.CLASSIFICATION, Task.RANKING) and len(settings.get("labels", list, [])) == 1:
        return RERANK, RUN
    return (_OWN_ROUTES.get(settings.task, RUN),)
