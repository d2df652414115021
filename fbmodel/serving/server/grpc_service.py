"""The gRPC service."""

from collections.abc import Iterator
from typing import Any

import grpc
from grpc_interceptor import AsyncServerInterceptor
from kserve.errors import InvalidInput, ModelNotFound, ModelNotReady
from kserve.protocol.grpc import grpc_predict_v2_pb2 as pb
from kserve.protocol.grpc import grpc_predict_v2_pb2_grpc as service
from kserve.protocol.grpc.servicer import InferenceServicer
from kserve.protocol.infer_type import get_content

from fbmodel.serving.server import tensors
from fbmodel.serving.server.dataplane import StoreDataPlane, run_request
from fbmodel.serving.server.settings import Address
from fbmodel.serving.store import ServedModel, log

_CODES = {
    InvalidInput: grpc.StatusCode.INVALID_ARGUMENT,
    ModelNotFound: grpc.StatusCode.NOT_FOUND,
    ModelNotReady: grpc.StatusCode.UNAVAILABLE,
    NotImplementedError: grpc.StatusCode.UNIMPLEMENTED,
}
# The message travels in a header, and clients drop a response whose headers pass 8 KiB.
_MAX_MESSAGE_BYTES = 2000


class _Servicer(InferenceServicer):  # type: ignore[misc]
    """kserve's servicer, with model versions, and with the work on tensors off the event loop."""

    async def ModelReady(self, request: Any, context: Any) -> Any:
        try:
            ready = await self._data_plane.model_ready(request.name, request.version)
        except (ModelNotFound, ModelNotReady):
            ready = False
        return pb.ModelReadyResponse(ready=ready)

    async def ModelMetadata(self, request: Any, context: Any) -> Any:
        return pb.ModelMetadataResponse(
            **await self._data_plane.model_metadata(request.name, request.version)
        )

    async def ModelInfer(self, request: Any, context: Any) -> Any:
        return await self._data_plane.answer(
            request.model_name, request.model_version, "grpc", lambda model: _respond(model, request)
        )

    async def RepositoryModelLoad(self, request: Any, context: Any) -> Any:
        raise NotImplementedError("models are loaded on first use, and unloaded when room is needed")

    RepositoryModelUnload = RepositoryModelLoad


class _StatusCodes(AsyncServerInterceptor):
    """kserve's own interceptor fails on a model that is not ready, and logs each bad request's traceback."""

    async def intercept(self, method: Any, request: Any, context: Any, method_name: str) -> Any:
        try:
            return await method(request, context)
        except tuple(_CODES) as error:
            message = str(error).encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
            await context.abort(_CODES[type(error)], message)
        except Exception as error:
            log.exception("%s failed", method_name)
            await context.abort(
                grpc.StatusCode.INTERNAL, f"internal error ({type(error).__name__}); see the server's log"
            )


def grpc_server(dataplane: StoreDataPlane, address: Address, max_request_bytes: int) -> Any:
    largest = min(max_request_bytes, 2**31 - 1)  # gRPC's options are C ints.
    server = grpc.aio.server(
        interceptors=[_StatusCodes()],
        options=[("grpc.max_receive_message_length", largest), ("grpc.so_reuseport", 1)],
    )
    service.add_GRPCInferenceServiceServicer_to_server(_Servicer(dataplane, None), server)
    server.add_insecure_port(str(address))
    return server


def _respond(model: ServedModel, request: Any) -> Any:
    InferenceServicer.validate_grpc_request(request)
    results = run_request(
        model, _inputs(request), {output.name: output.parameters for output in request.outputs}
    )
    return pb.ModelInferResponse(
        id=request.id,
        model_name=model.name,
        model_version=model.version,
        outputs=[tensors.describe_result(name, array) for name, array in results.items()],
        raw_output_contents=map(tensors.to_raw, results.values()),
    )


def _inputs(request: Any) -> Iterator[tuple[str, str, list[int], tensors.Data]]:
    for index, tensor in enumerate(request.inputs):
        if request.raw_input_contents:
            data = request.raw_input_contents[index]
        elif tensor.datatype in ("FP16", "BF16"):
            raise InvalidInput(f"input {tensor.name!r}: {tensor.datatype} data must be in raw_input_contents")
        else:
            data = get_content(tensor.datatype, tensor.contents) if tensor.datatype in tensors.DTYPES else []
        yield tensor.name, tensor.datatype, list(tensor.shape), data
