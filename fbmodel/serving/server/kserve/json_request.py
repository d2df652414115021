"""The body of a REST inference request: JSON, and then any binary data, by Triton's extension."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from fbmodel.serving.server.errors import BadRequest
from fbmodel.serving.server.kserve import tensors
from fbmodel.serving.server.kserve.inference import Input
from fbmodel.serving.server.kserve.json_tensors import from_json

JSON_LENGTH = "inference-header-content-length"

_MOST_BYTES_BESIDE_DATA = 1 << 20
# JSON lacks these, and clients send them all the same. Each has a stand-in of its length.
_NOT_FINITE = {b"NaN": b"0.0", b"Infinity": b"0.000000"}
_NO_DATA = msgspec.Raw(), msgspec.Raw(b"null")

Parameters = dict[str, bool | int | float | str] | None


class _Place(msgspec.Struct, gc=False):
    """Every field that an input must have is here, so that a body cannot be a million empty inputs."""

    name: msgspec.Raw
    datatype: msgspec.Raw
    shape: msgspec.Raw
    data: msgspec.Raw = msgspec.Raw()


class _Places(msgspec.Struct):
    inputs: list[_Place]


class _Input(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]
    data: msgspec.Raw = msgspec.Raw()
    parameters: Parameters = None


class _Output(msgspec.Struct):
    name: str
    parameters: Parameters = None


class _Envelope(msgspec.Struct):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    parameters: Parameters = None
    id: str | None = None


_PLACES, _ENVELOPE = msgspec.json.Decoder(_Places), msgspec.json.Decoder(_Envelope, strict=False)


class JsonRequest:
    """All but the tensors is read at once. Those wait until the request has been admitted."""

    def __init__(self, body: bytearray, json_length: str | None) -> None:
        length = len(body)
        if json_length is not None:
            if not (json_length.isdecimal() and len(json_length) < 20 and int(json_length) <= len(body)):
                raise BadRequest(f"{JSON_LENGTH} must be a number within the body's {len(body):,} bytes")
            length = int(json_length)
        try:
            envelope = _envelope(body, length)
        except msgspec.ValidationError as error:
            raise BadRequest(f"the body: {error}") from None
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise BadRequest(f"the body: Invalid JSON ({error})") from None
        self._inputs, self._binary = envelope.inputs, memoryview(body)[length:]
        self.id, self.parameters = envelope.id, envelope.parameters or {}
        self.wanted = {output.name: output.parameters or {} for output in envelope.outputs or ()}
        self._all_binary = _switch(self.parameters, "binary_data_output", False)
        self._is_binary = {
            name: _switch(parameters, "binary_data", self._all_binary)
            for name, parameters in self.wanted.items()
        }

    def wants_binary(self, output: str) -> bool:
        return self._is_binary.get(output, self._all_binary)

    def inputs(self) -> Iterator[Input]:
        binary = self._binary
        for tensor in self._inputs:
            text = None if tensor.data in _NO_DATA else memoryview(tensor.data)
            size = (tensor.parameters or {}).get("binary_data_size")
            if (size is None) == (text is None):
                raise BadRequest(f"input {tensor.name!r} needs either data or the parameter binary_data_size")
            if text is not None:
                read = functools.partial(from_json, text)
            elif type(size) is int and 0 <= size <= len(binary):
                read, binary = functools.partial(tensors.from_raw, binary[:size]), binary[size:]
            else:
                raise BadRequest(
                    f"input {tensor.name!r}: binary_data_size is {size!r}, and {len(binary):,} bytes are left"
                )
            yield Input(tensor.name, tensor.datatype, tensor.shape, read)
        if len(binary):
            raise BadRequest(f"{len(binary):,} bytes of binary data belong to no input")


def _envelope(body: bytearray, length: int) -> _Envelope:
    """The parser only skips over each input's data, and leaves it as text."""
    view, plain = memoryview(body)[:length], body
    for word, stand_in in _NOT_FINITE.items():
        # A search for one byte is ten times as quick.
        if 0 <= (first := body.find(word[:1], 0, length)) <= body.find(word, first, length):
            plain = plain.replace(word, stand_in)
    if plain is body and length <= _MOST_BYTES_BESIDE_DATA:
        return _ENVELOPE.decode(view)
    # The data is cut out, so that the rest can be measured, and read with no stand-in in its strings.
    found = [place.data for place in _PLACES.decode(memoryview(plain)[:length]).inputs]
    starts = [_address(data) - _address(plain) for data in found if len(data)]
    ends = list(map(operator.add, starts, filter(None, map(len, found))))
    around = [view[end:start] for end, start in zip([0, *ends], [*starts, length], strict=True)]
    if sum(map(len, around)) > _MOST_BYTES_BESIDE_DATA:
        raise BadRequest(f"beside its data, the body may have {_MOST_BYTES_BESIDE_DATA:,} bytes of JSON")
    envelope = _ENVELOPE.decode(b"0".join(around))
    with_data = (tensor for tensor in envelope.inputs if len(tensor.data))
    for tensor, start, end in zip(with_data, starts, ends, strict=True):
        tensor.data = msgspec.Raw(view[start:end])
    return envelope


def _address(buffer: Any) -> int:
    """A `Raw` is a view of the text that it was found in."""
    return int(np.frombuffer(buffer, np.uint8).__array_interface__["data"][0])


def _switch(parameters: dict[str, Any], name: str, default: bool) -> bool:
    if (value := parameters.get(name, default)) not in (True, False):
        raise BadRequest(f"the parameter {name!r} must be true or false, not {value!r}")
    return bool(value)
