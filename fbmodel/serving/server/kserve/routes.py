"""The REST routes of the Open Inference Protocol, and those that Triton's tools add to it."""

import asyncio
import functools
import itertools
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from numpy.typing import NDArray
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fbmodel.serving.server.bodies import ChunkedResponse, header, json_response, parsed_body
from fbmodel.serving.server.errors import BadRequest
from fbmodel.serving.server.gateway import Gateway, deadline_header, deadline_parameter
from fbmodel.serving.server.kserve import reports, tensors
from fbmodel.serving.server.kserve.inference import infer
from fbmodel.serving.server.kserve.json_request import JSON_LENGTH, JsonRequest
from fbmodel.serving.server.kserve.json_tensors import to_json
from fbmodel.serving.splitting import size_of

_MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")

_Reporter = Callable[[Gateway, str, str], Awaitable[reports.Report]]


class _IndexRequest(msgspec.Struct):
    ready: bool = False


class TensorRoutes:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        # For a request that brings none. Each looks like a UUID, and takes no call to the system.
        self._ids = map((str(uuid.uuid4())[:24] + "{:012x}").format, itertools.count())

    def routes(self) -> list[Route]:
        reporters = {"/ready": _model_ready, "/config": reports.config, "/stats": reports.statistics}
        return [
            *(Route(f"{path}/infer", self._infer, methods=["POST"]) for path in _MODEL_PATHS),
            Route("/v2/models/stats", self._all_statistics),
            *(
                Route(path + end, functools.partial(self._report, reporter))
                for path in _MODEL_PATHS
                for end, reporter in (reporters | {"": reports.metadata}).items()
            ),
            Route("/v2", self._server),
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._ready),
            Route("/v2/models", self._models),
            Route("/v2/repository/index", self._index, methods=["POST"]),
        ]

    async def _server(self, request: Request) -> Response:
        return json_response(reports.SERVER)

    async def _live(self, request: Request) -> Response:
        return json_response({"live": True})

    async def _ready(self, request: Request) -> Response:
        await self._gateway.check_ready()
        return json_response({"ready": True})

    async def _models(self, request: Request) -> Response:
        return json_response({"models": await asyncio.to_thread(self._gateway.store.names)})

    async def _report(self, reporter: _Reporter, request: Request) -> Response:
        name, version = request.path_params["name"], request.path_params.get("version", "")
        return json_response(await reporter(self._gateway, name, version))

    async def _all_statistics(self, request: Request) -> Response:
        """Unless a model has that name."""
        if self._gateway.store._has("stats"):
            return json_response(await reports.metadata(self._gateway, "stats", ""))
        return json_response(await reports.statistics(self._gateway, "", ""))

    async def _index(self, request: Request) -> Response:
        params, _ = await parsed_body(request, self._gateway, _index_request)
        return json_response(await reports.index(self._gateway, only_ready=params.ready))

    async def _infer(self, request: Request) -> Response:
        gateway, address = self._gateway, request.path_params["name"]
        (params, timeout), nbytes = await parsed_body(request, gateway, functools.partial(_parsed, request))
        async with gateway.request(*gateway.store._split(address), "rest", nbytes, timeout) as admitted:
            if isinstance(params, BadRequest):
                raise BadRequest(str(params))
            version = request.path_params.get("version", "")
            results = await infer(gateway, admitted, version, params.inputs(), nbytes, params.wanted)
            head = {"model_name": address, "model_version": admitted.model.version}
            return await gateway.offload(size_of(results), self._response, params, head, results)

    def _response(
        self, params: JsonRequest, head: dict[str, str], results: dict[str, NDArray[Any]]
    ) -> Response:
        text = [_opened({"id": params.id or next(self._ids)} | head) + b',"outputs":[']
        binary, nbytes = [], 0
        for position, (name, array) in enumerate(results.items()):
            text.append(b"," * bool(position) + _opened(tensors.describe_result(name, array)))
            if params.wants_binary(name):
                binary.append(tensors.to_raw(array))
                text.append(b',"parameters":{"binary_data_size":%d}}' % len(binary[-1]))
            else:
                text.append(b',"data":')
                for part in to_json(array):
                    self._gateway.limits.check_response(nbytes := nbytes + len(part))
                    text.append(part)
                text.append(b"}")
        text.append(b"]}")
        if not binary:
            return ChunkedResponse(self._gateway, text)
        headers = {JSON_LENGTH: str(sum(map(len, text)))}
        return ChunkedResponse(self._gateway, [*text, *binary], "application/octet-stream", **headers)


async def _model_ready(gateway: Gateway, address: str, version: str) -> reports.Report:
    await gateway.check_model_ready(address, version)
    return {"name": address, "ready": True}


def _index_request(body: bytearray) -> _IndexRequest:
    try:
        return msgspec.json.decode(body or b"{}", type=_IndexRequest)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadRequest(f"the body: {error}") from None


def _parsed(request: Request, body: bytearray) -> tuple[JsonRequest | BadRequest, float | None]:
    """A fault waits until the model is known, so that it is counted for that, or gives way to a 404."""
    try:
        params = JsonRequest(body, header(request, JSON_LENGTH.encode()))
        timeouts = (
            deadline_header(header(request, b"request-timeout")),
            deadline_parameter(params.parameters.get("timeout")),
        )
    except BadRequest as error:
        return BadRequest(str(error)), None
    return params, min(filter(None, timeouts), default=None)


def _opened(fields: dict[str, Any]) -> bytes:
    """An object without its last brace."""
    return msgspec.json.encode(fields)[:-1]
