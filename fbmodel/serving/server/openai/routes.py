"""The routes under /v1: the list of built models, embedding, reranking and generation."""

import asyncio
import contextlib
import functools
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
import numpy as np
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fbmodel.errors import FbmodelError
from fbmodel.serving import batching
from fbmodel.serving.scheduler import AdmittedRequest
from fbmodel.serving.server.access import caller
from fbmodel.serving.server.bodies import ChunkedResponse, header, json_response
from fbmodel.serving.server.errors import BadRequest, NotFound
from fbmodel.serving.server.gateway import Gateway, no_such_model
from fbmodel.serving.server.openai.admission import EMBEDDINGS, RERANK, check_count, check_route, read_json
from fbmodel.serving.server.openai.choices import Answer, Choices
from fbmodel.serving.server.openai.completion_requests import ChatRequest, CompletionRequest
from fbmodel.serving.server.openai.completions import StreamedCompletion, WholeCompletion
from fbmodel.serving.server.openai.event_stream import Emit, EventStream
from fbmodel.serving.server.openai.generation_requests import Json
from fbmodel.serving.server.openai.requests import EmbeddingRequest, RerankRequest
from fbmodel.serving.server.openai.response_requests import NO_STATE, ResponseRequest
from fbmodel.serving.server.openai.responses import ResponseAnswer
from fbmodel.serving.server.openai.run_route import run_task
from fbmodel.serving.server.openai.transcriptions import transcribe
from fbmodel.text.model import Rows
from fbmodel.text.settings import built_task


def openai_routes(gateway: Gateway) -> list[Route]:
    posted: dict[str, Callable[[Gateway, Request], Awaitable[Any]]] = {
        "/v1/embeddings": _embed,
        "/v1/rerank": _rerank,
        "/v1/completions": functools.partial(_generate, CompletionRequest),
        "/v1/chat/completions": functools.partial(_generate, ChatRequest),
        "/v1/responses": functools.partial(_generate, ResponseRequest),
        "/v1/audio/transcriptions": transcribe,
        "/v1/run": run_task,
    }
    return [
        *(Route(path, functools.partial(post, gateway), methods=["POST"]) for path, post in posted.items()),
        Route("/v1/responses/{rest:path}", _stored_response, methods=["GET", "POST", "DELETE"]),
        Route("/v1/models", functools.partial(_models, gateway)),
        Route("/v1/models/{name:path}", functools.partial(_model, gateway)),
    ]


async def _models(gateway: Gateway, request: Request) -> Response:
    await gateway.scheduler.health.review_briefly()
    cards = await asyncio.to_thread(lambda: [_card(gateway, name) for name in gateway.store.names()])
    return json_response({"object": "list", "data": list(filter(None, cards))})


async def _model(gateway: Gateway, request: Request) -> Response:
    await gateway.scheduler.health.review_briefly()
    if not (card := await asyncio.to_thread(_card, gateway, name := request.path_params["name"])):
        raise no_such_model(name)
    return json_response(card)


def _card(gateway: Gateway, name: str) -> Json | None:
    """From the file's index, so that a list loads no model, or from the old version that serves."""
    store = gateway.store
    with contextlib.suppress(FbmodelError, OSError, KeyError):
        old = gateway.scheduler.health.of(name) and store._loaded.peek(name)
        if task := built_task(old.file.loaded.model) if old else store._from_index(name, built_task):
            created = store._identify(name).changed_ns // 10**9
            return {"id": name, "object": "model", "created": created, "owned_by": "fbmodel", "task": task}
    return None


async def _embed(gateway: Gateway, request: Request) -> Response:
    params, admission = await read_json(gateway, request, EmbeddingRequest)
    texts = [params.input] if isinstance(params.input, str) else params.input
    async with admission as admitted:
        check_route(admitted, EMBEDDINGS)
        check_count(admitted, len(texts), "input")
        if params.dimensions not in (None, width := admitted.model._encoder.width):
            raise BadRequest(f"this model gives {width} dimensions, and no other number", "dimensions")
        prompt = admitted.model._prompt(params.prompt_name)
        rows = await batching.embedded(admitted, texts, prompt, truncate=params.truncate is not False)
        return await gateway.offload(rows.values.nbytes, _embeddings, gateway, params, rows)


def _embeddings(gateway: Gateway, params: EmbeddingRequest, rows: Rows) -> Response:
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(rows.tokens))
    head = msgspec.json.encode({"object": "list", "model": params.model, "usage": usage})
    chunks = [bytearray(head[:-1] + b',"data":[')]
    for index, row in enumerate(rows.values):
        # msgspec writes bytes as base64.
        values = row.astype("<f4").tobytes() if params.encoding_format == "base64" else row.tolist()
        if len(chunks[-1]) > 1 << 20:
            gateway.limits.check_response(sum(map(len, chunks)))
            chunks.append(bytearray())
        entry = msgspec.json.encode({"object": "embedding", "index": index, "embedding": values})
        chunks[-1] += b"," * bool(index) + entry
    return ChunkedResponse(gateway, [*chunks, b"]}"])


async def _rerank(gateway: Gateway, request: Request) -> Response:
    """In the form of Cohere's API."""
    params, admission = await read_json(gateway, request, RerankRequest)
    texts = [document if isinstance(document, str) else document.text for document in params.documents]
    async with admission as admitted:
        check_route(admitted, RERANK)
        check_count(admitted, len(texts), "documents")
        pairs = [(params.query, text) for text in texts]
        scores, tokens = await batching.ranked(admitted, pairs, truncate=params.truncate is not False)
    results = [
        {"index": index, "relevance_score": float(scores[index])}
        | ({"document": {"text": texts[index]}} if params.return_documents else {})
        for index in np.argsort(-scores, kind="stable")[: params.top_n].tolist()
    ]
    head = {"id": f"rerank-{uuid.uuid4().hex}", "model": params.model}
    return json_response(head | {"results": results, "usage": {"total_tokens": sum(tokens)}})


async def _generate(
    kind: type[CompletionRequest | ChatRequest | ResponseRequest], gateway: Gateway, request: Request
) -> Response | EventStream:
    params, admission = await read_json(gateway, request, kind)
    choices = Choices(params, caller(header(request, b"authorization") or "", params.cache_salt))
    check_size = gateway.limits.check_response

    def run(admitted: AdmittedRequest, emit: Emit | None) -> Awaitable[Json | None]:
        if isinstance(params, ResponseRequest):
            answer: Answer = ResponseAnswer(params, check_size, emit)
        elif emit:
            answer = StreamedCompletion(params, choices.has_logprobs, emit)
        else:
            answer = WholeCompletion(params, choices.has_logprobs, check_size)
        return choices.answer(gateway, admitted, answer)

    if params.stream:
        return EventStream(gateway, admission, run, named=kind is ResponseRequest)
    async with admission as admitted:
        check_size(len(body := msgspec.json.encode(await run(admitted, None))))
    return ChunkedResponse(gateway, [body])


async def _stored_response(request: Request) -> Response:
    raise NotFound(f"{request.url.path[:100]} is not served: {NO_STATE}")
