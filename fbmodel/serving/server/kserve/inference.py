"""An inference request of the Open Inference Protocol, whichever way it came."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from fbmodel.serving.scheduler import AdmittedRequest
from fbmodel.serving.server.errors import BadRequest, TooLarge
from fbmodel.serving.server.gateway import Gateway, check_version
from fbmodel.serving.server.kserve import tensors
from fbmodel.serving.splitting import run_tensors, size_of

# Triton's clients can ask for these, and would misread an answer that ignored them.
_OTHER_EXTENSIONS = frozenset({"classification", "shared_memory_region"})
# What the shortest string takes in Python and in the engine together.
_STRING_BYTES = 128


class Input(NamedTuple):
    name: str
    datatype: str
    shape: Sequence[int]
    read: tensors.Reader


async def infer(
    gateway: Gateway,
    admitted: AdmittedRequest,
    version: str,
    inputs: Iterable[Input],
    nbytes: int,
    wanted: Mapping[str, Mapping[str, Any]],
) -> dict[str, NDArray[Any]]:
    """`wanted` has the parameters of each output to return. If it is empty, all are."""
    model = admitted.model
    check_version(model, version)
    known = [value.name for value in model.outputs]
    for name, parameters in wanted.items():
        if name not in known:
            raise BadRequest(f"model {model.name!r} has no output {name!r}; it has {known}")
        if unsupported := _OTHER_EXTENSIONS.intersection(parameters):
            raise BadRequest(f"output {name!r}: the parameter {min(unsupported)!r} is not supported")
    arrays = await gateway.offload(nbytes, _decoded, inputs, nbytes, gateway.limits.max_decoded_size)
    outputs = await run_tensors(admitted, arrays)
    results = {name: tensors.as_tensor(name, outputs[name]) for name in wanted or known}
    gateway.limits.check_response(size_of(results))
    return results


def too_many_values(room: int) -> TooLarge:
    return TooLarge(
        f"the request has so many values that they would take over {room:,} bytes; "
        "send fewer at a time, or raise the server's --max-request-size"
    )


def _decoded(inputs: Iterable[Input], nbytes: int, room: int) -> dict[str, NDArray[Any]]:
    arrays, strings = {}, 0
    for tensor in inputs:
        if tensor.name in arrays:
            raise BadRequest(f"input {tensor.name!r} is given twice")
        # A shape that the body cannot fill is rather a malformed one.
        if tensor.datatype == "BYTES" and 0 < (count := math.prod(tensor.shape[:64])) <= nbytes:
            strings += count
            if strings * _STRING_BYTES > room:
                raise too_many_values(room)
        arrays[tensor.name] = tensors.decode(*tensor)
    return arrays
