"""The list of built models and the routes for text, as the `openai` client expects them, and reranking."""

import asyncio
import contextlib
import functools
import uuid
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec
import numpy as np
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fbmodel.errors import FbmodelError
from fbmodel.serving import batching
from fbmodel.serving.scheduler import Ticket
from fbmodel.serving.server import openai_requests as requests
from fbmodel.serving.server.access import caller
from fbmodel.serving.server.admitting import (
    EMBEDDINGS,
    RERANK,
    Admission,
    admitted,
    check_count,
    check_route,
)
from fbmodel.serving.server.bodies import JSON, ChunkedResponse, header, json_response
from fbmodel.serving.server.choices import Answer, Choices
from fbmodel.serving.server.completion_requests import ChatRequest, CompletionRequest
from fbmodel.serving.server.completions import StreamedCompletion, WholeCompletion
from fbmodel.serving.server.events import Emit, EventStream
from fbmodel.serving.server.failures import Invalid, NotFound
from fbmodel.serving.server.gateway import Gateway, no_such_model
from fbmodel.serving.server.generation_requests import GenerationRequest, Json
from fbmodel.serving.server.response_requests import NO_STATE, ResponseRequest
from fbmodel.serving.server.responses import ResponseAnswer
from fbmodel.text.model import Rows
from fbmodel.text.settings import built_task

R = TypeVar("R", bound=requests.TextRequest)


class OpenAiRoutes:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._limits = gateway, gateway.scheduler.limits

    def routes(self) -> list[Route]:
        posted: dict[str, Callable[[Request], Awaitable[Any]]] = {
            "embeddings": self._embed,
            "rerank": self._rerank,
            "completions": functools.partial(self._complete, CompletionRequest),
            "chat/completions": functools.partial(self._complete, ChatRequest),
            "responses": self._respond,
        }
        return [
            *(Route(f"/v1/{path}", endpoint, methods=["POST"]) for path, endpoint in posted.items()),
            Route("/v1/responses/{rest:path}", _kept_response, methods=["GET", "POST", "DELETE"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
        ]

    async def _models(self, request: Request) -> Response:
        await self._gateway.scheduler.faults.review_briefly()
        cards = await asyncio.to_thread(lambda: list(map(self._card, self._gateway.store.names())))
        return json_response({"object": "list", "data": list(filter(None, cards))})

    async def _model(self, request: Request) -> Response:
        await self._gateway.scheduler.faults.review_briefly()
        if not (card := await asyncio.to_thread(self._card, name := request.path_params["name"])):
            raise no_such_model(name)
        return json_response(card)

    def _card(self, name: str) -> Json | None:
        """From the file's index, so that a list loads no model, or from the old version that serves."""
        store = self._gateway.store
        with contextlib.suppress(FbmodelError, OSError, KeyError):
            fault, known = self._gateway.scheduler.faults.of(name), store._residents.peek(name)
            task = (
                built_task(known.file.loaded.model)
                if fault and known
                else store._from_index(name, built_task)
            )
            if task:
                created = store._identify(name).changed_ns // 10**9
                return {
                    "id": name,
                    "object": "model",
                    "created": created,
                    "owned_by": "fbmodel",
                    "task": task,
                }
        return None

    async def _read(self, request: Request, kind: type[R]) -> tuple[R, Admission]:
        most = self._gateway.settings.max_texts
        return await admitted(self._gateway, request, lambda body: requests.parsed(body, kind, most))

    def _check(self, ticket: Ticket, route: str, texts: int, parameter: str) -> None:
        check_route(ticket, route)
        check_count(self._gateway, texts, parameter)

    async def _embed(self, request: Request) -> Response:
        asked, admission = await self._read(request, requests.EmbeddingRequest)
        texts = [asked.input] if isinstance(asked.input, str) else asked.input
        async with admission as ticket:
            self._check(ticket, EMBEDDINGS, len(texts), "input")
            if asked.dimensions not in (None, width := ticket.model._encoder.width):
                raise Invalid(f"this model gives {width} dimensions, and no other number", "dimensions")
            rows = await batching.embedded(
                ticket,
                texts,
                ticket.model._prompt(asked.prompt_name),
                self._limits,
                truncate=asked.truncate is not False,
            )
            return await self._gateway.aside(rows.values.nbytes, self._embeddings, asked, rows)

    def _embeddings(self, asked: requests.EmbeddingRequest, rows: Rows) -> Response:
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(rows.tokens))
        head = msgspec.json.encode({"object": "list", "model": asked.model, "usage": usage})
        chunks = [bytearray(head[:-1] + b',"data":[')]
        for index, row in enumerate(rows.values):
            # msgspec writes bytes as base64.
            values = row.astype("<f4").tobytes() if asked.encoding_format == "base64" else row.tolist()
            if len(chunks[-1]) > 1 << 20:
                self._limits.check_response(sum(map(len, chunks)))
                chunks.append(bytearray())
            entry = msgspec.json.encode({"object": "embedding", "index": index, "embedding": values})
            chunks[-1] += b"," * bool(index) + entry
        return ChunkedResponse(self._gateway, [*chunks, b"]}"], {"content-type": JSON})

    async def _rerank(self, request: Request) -> Response:
        asked, admission = await self._read(request, requests.RerankRequest)
        texts = [document if isinstance(document, str) else document.text for document in asked.documents]
        async with admission as ticket:
            self._check(ticket, RERANK, len(texts), "documents")
            pairs, truncate = [(asked.query, text) for text in texts], asked.truncate is not False
            scores, tokens = await batching.ranked(ticket, pairs, self._limits, truncate=truncate)
        results = [
            {"index": index, "relevance_score": float(scores[index])}
            | ({"document": {"text": texts[index]}} if asked.return_documents else {})
            for index in np.argsort(-scores, kind="stable")[: asked.top_n].tolist()
        ]
        head = {"id": f"rerank-{uuid.uuid4().hex}", "model": asked.model}
        return json_response(head | {"results": results, "usage": {"total_tokens": sum(tokens)}})

    async def _complete(self, kind: type[CompletionRequest | ChatRequest], request: Request) -> Any:
        asked, admission = await self._read(request, kind)
        choices = _choices(request, asked)

        def answer(emit: Emit | None) -> Answer:
            if emit:
                return StreamedCompletion(asked, choices.has_logprobs, emit)
            return WholeCompletion(asked, choices.has_logprobs, self._limits.check_response)

        return await self._generate(asked, admission, choices, answer)

    async def _respond(self, request: Request) -> Any:
        asked, admission = await self._read(request, ResponseRequest)
        answer = functools.partial(ResponseAnswer, asked, self._limits.check_response)
        return await self._generate(asked, admission, _choices(request, asked), answer)

    async def _generate(
        self,
        asked: GenerationRequest,
        admission: Admission,
        choices: Choices,
        answer: Callable[[Emit | None], Answer],
    ) -> Response | EventStream:
        def run(ticket: Ticket, emit: Emit | None) -> Awaitable[Json | None]:
            return choices.answer(self._gateway, ticket, answer(emit))

        if asked.stream:
            return EventStream(self._gateway, admission, run, named=isinstance(asked, ResponseRequest))
        async with admission as ticket:
            self._limits.check_response(len(body := msgspec.json.encode(await run(ticket, None))))
        return ChunkedResponse(self._gateway, [body], {"content-type": JSON})


def _choices(request: Request, asked: GenerationRequest) -> Choices:
    return Choices(asked, caller(header(request, b"authorization") or "", asked.cache_salt))


async def _kept_response(request: Request) -> Response:
    raise NotFound(f"{request.url.path[:100]} is not served: {NO_STATE}")
