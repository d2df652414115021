"""An inference request of the Open Inference Protocol, whichever way it came."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from fbmodel.serving.batching import tensor_work
from fbmodel.serving.scheduler import Ticket
from fbmodel.serving.server import tensors
from fbmodel.serving.server.failures import Invalid
from fbmodel.serving.server.gateway import Gateway, check_version

# Triton's clients can ask for these, and would misread an answer that ignored them.
_OTHER_EXTENSIONS = frozenset({"classification", "shared_memory_region"})


class Input(NamedTuple):
    name: str
    datatype: str
    shape: Sequence[int]
    read: tensors.Reader


async def infer(
    gateway: Gateway,
    ticket: Ticket,
    version: str,
    inputs: Iterable[Input],
    nbytes: int,
    wanted: Mapping[str, Mapping[str, Any]],
) -> dict[str, NDArray[Any]]:
    """`wanted` has the parameters of each output to return. If it is empty, all are."""
    model = ticket.model
    check_version(model, version)
    known = [value.name for value in model.outputs]
    for name, parameters in wanted.items():
        if name not in known:
            raise Invalid(f"model {model.name!r} has no output {name!r}; it has {known}")
        if unsupported := _OTHER_EXTENSIONS.intersection(parameters):
            raise Invalid(f"output {name!r}: the parameter {min(unsupported)!r} is not supported")
    arrays = await gateway.aside(nbytes, _decoded, inputs)
    results = await ticket.run(tensor_work(model, arrays, gateway.scheduler.limits))
    return {name: tensors.as_tensor(name, results[name]) for name in wanted or known}


def size_of(results: Mapping[str, NDArray[Any]]) -> int:
    return sum(array.nbytes for array in results.values())


def _decoded(inputs: Iterable[Input]) -> dict[str, NDArray[Any]]:
    arrays = {}
    for tensor in inputs:
        if tensor.name in arrays:
            raise Invalid(f"input {tensor.name!r} is given twice")
        arrays[tensor.name] = tensors.decode(*tensor)
    return arrays
