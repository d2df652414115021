"""The gRPC methods, with the messages of Triton's client."""

import functools
from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from tritonclient.grpc import service_pb2 as pb

from fbmodel.errors import ValidationError
from fbmodel.serving.server.errors import BadRequest, NotFound, Unavailable, Unimplemented
from fbmodel.serving.server.gateway import Gateway, deadline_parameter
from fbmodel.serving.server.kserve import reports, tensors
from fbmodel.serving.server.kserve.grpc_sizes import may_outgrow, outgrows
from fbmodel.serving.server.kserve.inference import Input, infer, too_many_values
from fbmodel.serving.splitting import size_of

_CONTENTS = {
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{kind: f"{kind.lower()}_contents" for kind in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
}


class Service:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def answer(self, method: str, message: bytes, timeout: float | None) -> bytes:
        if method in ("RepositoryModelLoad", "RepositoryModelUnload"):
            raise Unimplemented("models are loaded on first use, and unloaded when room is needed")
        try:
            kind, room = getattr(pb, f"{method}Request"), self._gateway.limits.max_decoded_size
            if may_outgrow(message, room) and await self._gateway.offload(
                len(message), outgrows, message, kind.DESCRIPTOR, room
            ):
                raise too_many_values(room)
            request = kind.FromString(message)
        except (DecodeError, ValidationError):
            raise BadRequest(f"the message is no {method}Request") from None
        if method == "ModelInfer":
            return await self._infer(request, len(message), timeout)
        return bytes(
            getattr(pb, f"{method}Response")(**await self._report(method, request)).SerializeToString()
        )

    async def _report(self, method: str, request: Any) -> reports.Report:
        gateway = self._gateway
        match method:
            case "ServerLive":
                return {"live": True}
            case "ServerMetadata":
                return reports.SERVER
            case "ModelMetadata":
                return await reports.metadata(gateway, request.name, request.version)
            case "ModelConfig":
                return {"config": await reports.config(gateway, request.name, request.version)}
            case "ModelStatistics":
                return await reports.statistics(gateway, request.name, request.version)
            case "RepositoryIndex":
                return {"models": await reports.index(gateway, only_ready=request.ready)}
        try:
            if method == "ServerReady":
                await gateway.check_ready()
            else:
                await gateway.check_model_ready(request.name, request.version)
        except (NotFound, Unavailable):
            return {"ready": False}
        return {"ready": True}

    async def _infer(self, request: Any, nbytes: int, timeout: float | None) -> bytes:
        gateway = self._gateway
        if "timeout" in request.parameters:
            fields = request.parameters["timeout"].ListFields()
            if (asked := deadline_parameter(fields[0][1] if fields else None)) is not None:
                timeout = asked if timeout is None else min(asked, timeout)
        name, method = gateway.store._split(request.model_name)
        async with gateway.request(name, method, "grpc", nbytes, timeout) as admitted:
            wanted = {output.name: output.parameters for output in request.outputs}
            results = await infer(gateway, admitted, request.model_version, _inputs(request), nbytes, wanted)
            return await gateway.offload(
                size_of(results), _response, request, admitted.model.version, results
            )


def _inputs(request: Any) -> Iterator[Input]:
    raw = request.raw_input_contents
    if raw and len(raw) != len(request.inputs):
        raise BadRequest(f"there are {len(request.inputs)} inputs, and {len(raw)} raw_input_contents")
    for index, tensor in enumerate(request.inputs):
        if raw and tensor.HasField("contents"):
            raise BadRequest(f"input {tensor.name!r} has contents beside the request's raw_input_contents")
        if raw:
            read = functools.partial(tensors.from_raw, raw[index])
        elif tensor.datatype in ("FP16", "BF16"):
            raise BadRequest(f"input {tensor.name!r}: {tensor.datatype} data must be in raw_input_contents")
        else:
            values = getattr(tensor.contents, _CONTENTS.get(tensor.datatype, ""), ())
            read = functools.partial(tensors.from_values, values)
        yield Input(tensor.name, tensor.datatype, tensor.shape[:65], read)


def _response(request: Any, version: str, results: dict[str, NDArray[Any]]) -> bytes:
    response = pb.ModelInferResponse(
        id=request.id,
        model_name=request.model_name,
        model_version=version,
        outputs=[tensors.describe_result(name, array) for name, array in results.items()],
        raw_output_contents=[bytes(tensors.to_raw(array)) for array in results.values()],
    )
    return bytes(response.SerializeToString())
