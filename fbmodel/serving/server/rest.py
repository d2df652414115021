"""The REST routes, with Triton's binary tensor extension."""

import asyncio
import json
import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson
import pydantic
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from kserve.constants.constants import INFERENCE_CONTENT_LENGTH_HEADER as JSON_LENGTH
from kserve.errors import InvalidInput, ModelNotFound, ModelNotReady, ServerNotReady
from kserve.protocol.rest.v2_datamodels import InferenceRequest, RequestInput
from kserve.protocol.rest.v2_endpoints import V2Endpoints
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from fbmodel.serving.server import metrics, tensors
from fbmodel.serving.server.dataplane import StoreDataPlane, run_request
from fbmodel.serving.store import ServedModel

_STATUS = {
    InvalidInput: 400,
    ClientDisconnect: 400,
    ModelNotFound: 404,
    ModelNotReady: 503,
    ServerNotReady: 503,
}


class _Input(RequestInput):  # type: ignore[misc]
    data: list[Any] | None = None


class _Request(InferenceRequest):  # type: ignore[misc]
    inputs: list[_Input]


class _Endpoints(V2Endpoints):  # type: ignore[misc]
    """kserve's endpoints. Its model routes know no versions, and parse bodies of any size on the loop."""

    def __init__(self, dataplane: StoreDataPlane, max_request_bytes: int) -> None:
        super().__init__(dataplane)
        self._max_request_bytes = max_request_bytes

    async def models(self) -> dict[str, Any]:
        return {"models": await asyncio.to_thread(self.dataplane.store.names)}

    async def model_metadata(self, name: str, version: str = "") -> Response:
        return JSONResponse(await self.dataplane.model_metadata(name, version))

    async def model_ready(self, name: str, version: str = "") -> Response:
        return JSONResponse({"name": name, "ready": await self.dataplane.model_ready(name, version)})

    async def infer(self, request: Request, name: str, version: str = "") -> Any:
        body = await self._body(request)
        json_length = request.headers.get(JSON_LENGTH)
        return await self.dataplane.answer(
            name, version, "rest", lambda model: _respond(model, body, json_length)
        )

    async def _body(self, request: Request) -> memoryview:
        if request.headers.get("content-encoding", "identity") != "identity":
            raise HTTPException(415, "compressed requests are not supported; send the body as it is")
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        async for chunk in request.stream():
            self._check_size(len(body) + len(chunk))
            body += chunk
        return memoryview(body)

    def _check_size(self, nbytes: int) -> None:
        if nbytes > self._max_request_bytes:
            raise HTTPException(
                413,
                f"the request is larger than the limit of {self._max_request_bytes:,} bytes; "
                "send less at a time, or raise the server's --max-request-size",
            )


def rest_app(dataplane: StoreDataPlane, max_request_bytes: int) -> FastAPI:
    app = FastAPI(openapi_url=None)
    endpoints = _Endpoints(dataplane, max_request_bytes)
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        app.post(f"{model}/infer", response_model=None)(endpoints.infer)
        app.get(f"{model}/ready")(endpoints.model_ready)
        app.get(model)(endpoints.model_metadata)
    app.get("/v2")(endpoints.metadata)
    app.get("/v2/health/live")(endpoints.live)
    app.get("/v2/health/ready")(endpoints.ready)
    app.get("/v2/models")(endpoints.models)
    app.get("/metrics")(lambda: Response(metrics.report(), media_type=CONTENT_TYPE_LATEST))
    for error in (*_STATUS, HTTPException, Exception):
        app.add_exception_handler(error, _error_response)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    status = _STATUS.get(type(error), 500)
    message = (
        str(error) if status != 500 else f"internal error ({type(error).__name__}); see the server's log"
    )
    return Response(json.dumps({"error": message}), status, media_type="application/json")


def _respond(model: ServedModel, body: memoryview, json_length: str | None) -> Response:
    request, binary = _parse(body, json_length)
    wanted = {output.name: output.parameters or {} for output in request.outputs or ()}
    results = run_request(model, _inputs(request, binary), wanted)
    all_binary = (request.parameters or {}).get("binary_data_output", False)
    outputs, chunks = [], []
    for name, array in results.items():
        output = tensors.describe_result(name, array)
        if wanted.get(name, {}).get("binary_data", all_binary):
            chunks.append(tensors.to_raw(array))
            output["parameters"] = {"binary_data_size": len(chunks[-1])}
        else:
            output["data"] = _json_values(array)
        outputs.append(output)
    header = orjson.dumps(
        {
            "id": request.id or str(uuid.uuid4()),
            "model_name": model.name,
            "model_version": model.version,
            "outputs": outputs,
        }
    )
    if not chunks:
        return Response(header, media_type="application/json")
    headers = {JSON_LENGTH: str(len(header))}
    return Response(b"".join([header, *chunks]), headers=headers, media_type="application/octet-stream")


def _parse(body: memoryview, json_length: str | None) -> tuple[_Request, memoryview]:
    """The JSON part of a body, and the binary data that follows it."""
    length = len(body)
    if json_length is not None:
        if not (json_length.isdecimal() and len(json_length) < 20 and int(json_length) <= len(body)):
            raise InvalidInput(f"{JSON_LENGTH} must be a number within the body's {len(body):,} bytes")
        length = int(json_length)
    try:
        # Pydantic's parser reads the NaN and Infinity that clients send for such values.
        return _Request.model_validate_json(bytes(body[:length])), body[length:]
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise InvalidInput(f"{'.'.join(map(str, first['loc'])) or 'the body'}: {first['msg']}") from None


def _inputs(request: _Request, binary: memoryview) -> Iterator[tuple[str, str, list[int], tensors.Data]]:
    for tensor in request.inputs:
        size = (tensor.parameters or {}).get("binary_data_size")
        if (size is None) == (tensor.data is None):
            raise InvalidInput(f"input {tensor.name!r} needs either data or the parameter binary_data_size")
        if tensor.data is not None:
            yield tensor.name, tensor.datatype, tensor.shape, tensor.data
        elif type(size) is int and 0 <= size <= len(binary):
            yield tensor.name, tensor.datatype, tensor.shape, binary[:size]
            binary = binary[size:]
        else:
            raise InvalidInput(
                f"input {tensor.name!r}: binary_data_size is {size!r}, and {len(binary):,} bytes are left"
            )
    if len(binary):
        raise InvalidInput(f"{len(binary):,} bytes of binary data belong to no input")


def _json_values(array: Any) -> object:
    values = array.reshape(-1).tolist()
    if array.dtype.kind in "OTU" or np.isfinite(array).all():
        return values
    # orjson would write null, and so make infinities and NaN alike.
    return orjson.Fragment(json.dumps(values))
