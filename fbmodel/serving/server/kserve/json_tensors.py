"""Tensors as JSON, a chunk at a time: a whole body as Python objects would take 30 times its size."""

import itertools
import json
import math
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from fbmodel.ir.dtypes import DType
from fbmodel.serving.server.kserve import tensors

_CHUNK_BYTES = 1 << 17
_FLAT = re.compile(rb'\[[^]["{]*+]')
# Up to a comma. Possessive, so that no match ever takes more than one pass.
_NUMBERS = re.compile(rb"(?s:.){1,%d}+[^,]*+,?" % _CHUNK_BYTES)
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_STRINGS = re.compile(rb'(?:[^"]*+%b){1,8192}+|[^"]++' % _STRING.pattern)
_BLANK = b" \t\r\n"
_ALL_BUT_NESTING = bytes(set(range(256)) - set(b"[],"))
_RAGGED = "the lists in its data differ in length or depth"


def from_json(text: memoryview, dtype: DType, shape: Sequence[int]) -> NDArray[Any]:
    """`text` is well-formed JSON, but for NaN and the infinities. Its lists may nest as `shape` does."""
    if text[0] != ord("["):
        raise ValueError("its data must be a list")
    if len(text) <= _CHUNK_BYTES and (flat_list := _FLAT.fullmatch(text)) and dtype is not DType.STRING:
        return tensors.from_values(_numbers(flat_list[0]), dtype, shape)
    chunks = _STRINGS if dtype is DType.STRING else _NUMBERS
    skeleton, has_values = bytearray(), False
    for found in chunks.finditer(text):
        bare = _STRING.sub(b'"', found[0]) if dtype is DType.STRING else found[0]
        if b"{" in bare or (dtype is not DType.STRING and b'"' in bare):
            raise tensors.wrong_type(dtype, "dict" if b"{" in bare else "str")
        if dtype is DType.STRING and bare.translate(None, b'[],"' + _BLANK):
            raise tensors.wrong_type(dtype, "number, bool or null")
        has_values = has_values or bool(bare.strip(b"[]," + _BLANK))
        skeleton += bare.translate(None, _ALL_BUT_NESTING)
    if not has_values:
        return tensors.from_values([], dtype, shape)
    _check_nesting(_lengths(skeleton), shape)
    flat, filled = np.empty(math.prod(shape), object if dtype is DType.STRING else dtype.numpy), 0
    for found in chunks.finditer(text):
        values = _strings(found[0]) if dtype is DType.STRING else _numbers(found[0])
        flat[filled : filled + len(values)] = tensors.as_array(dtype, values)
        filled += len(values)
    # An empty list has the skeleton of a list of one.
    if filled != flat.size:
        raise ValueError(_RAGGED)
    return flat


def to_json(array: NDArray[Any]) -> Iterator[bytes]:
    flat = array.reshape(-1)
    yield b"["
    for start in range(0, flat.size, tensors.VALUES_AT_ONCE):
        chunk = flat[start : start + tensors.VALUES_AT_ONCE]
        # msgspec is ten times as fast, and writes null for NaN and the infinities alike.
        is_plain = chunk.dtype.kind in "OTUbiu" or np.isfinite(chunk).all()
        text = msgspec.json.encode(chunk.tolist()) if is_plain else json.dumps(chunk.tolist()).encode()
        yield b"," * bool(start) + text[1:-1]
    yield b"]"


def _lengths(skeleton: bytearray) -> list[int]:
    """Of the lists at each depth, from the brackets and commas alone."""
    depth = next((n for n, byte in enumerate(skeleton[:66]) if byte != ord("[")), 0)
    if not depth:
        raise ValueError("its data nests too deeply")
    lengths, inner = list[int](), bytearray()
    for level in range(1, depth + 1):
        first = skeleton[depth - level : skeleton.find(b"]" * level) + level]
        lengths.insert(0, (len(first) - 1) // (len(inner) + 1))
        if first[1:] != (inner + b",") * (lengths[0] - 1) + inner + b"]":
            raise ValueError(_RAGGED)
        inner = first
    if len(inner) != len(skeleton):
        raise ValueError(_RAGGED)
    return lengths


def _check_nesting(lengths: list[int], shape: Sequence[int]) -> None:
    """Neighbouring axes may be merged, as all are in a flat list."""
    tensors.check_count(shape, math.prod(lengths))
    cuts = set(itertools.accumulate(shape, operator.mul, initial=1))
    if not cuts.issuperset(itertools.accumulate(lengths, operator.mul)):
        raise ValueError(f"its data is nested as {lengths}, and its shape is {list(shape)}")


def _numbers(chunk: bytes) -> list[Any]:
    text = b"[%b]" % chunk.replace(b"[", b"").replace(b"]", b"").removesuffix(b",")
    try:
        is_plain = b"N" not in text and b"I" not in text
        values: list[Any] = msgspec.json.decode(text) if is_plain else json.loads(text)
    except msgspec.ValidationError:
        raise ValueError("a number in its data is out of bounds") from None
    except (msgspec.DecodeError, json.JSONDecodeError):
        raise ValueError(f"{_RAGGED}, or hold what is no number") from None
    # Python's own parser reads 1e999 as an infinity.
    if not is_plain and values.count(math.inf) + values.count(-math.inf) > text.count(b"I"):
        raise ValueError("a number in its data is out of bounds")
    return values


def _strings(chunk: bytes) -> list[Any]:
    try:
        return msgspec.json.decode(b"[%b]" % b",".join(_STRING.findall(chunk)), type=list[str])
    except msgspec.DecodeError:
        raise ValueError("a string in its data is not valid Unicode") from None
