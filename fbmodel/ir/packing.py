"""Byte layouts that numpy cannot view in place: sub-byte numbers, three kinds of block, and strings."""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import CorruptFileError
from fbmodel.storage import Bytes


def pack_bits(codes: Bytes, bits: int) -> Bytes:
    """Join the low `bits` of each byte into one bit stream, lowest bit first, as ONNX does."""
    per_group, group_bytes = _group(bits)
    padded = np.zeros(-(-codes.size // per_group) * per_group, np.uint8)
    np.bitwise_and(codes, (1 << bits) - 1, out=padded[: codes.size])
    words = np.zeros(padded.size // per_group, np.uint8 if group_bytes == 1 else "<u4")
    for place in range(per_group):
        words |= padded[place::per_group].astype(words.dtype) << (bits * place)
    stream = words.view(np.uint8).reshape(-1, words.itemsize)[:, :group_bytes].reshape(-1)
    return stream[: (codes.size * bits + 7) // 8]


def unpack_bits(data: Bytes, bits: int, count: int) -> Bytes:
    """The inverse of `pack_bits`: one byte for each element."""
    per_group, group_bytes = _group(bits)
    words: NDArray[Any] = data
    if group_bytes > 1:
        groups = np.pad(data, (0, -data.size % group_bytes)).reshape(-1, group_bytes)
        words = np.pad(groups, ((0, 0), (0, 4 - group_bytes))).view("<u4").reshape(-1)
    codes = np.empty((words.size, per_group), np.uint8)
    for place in range(per_group):
        codes[:, place] = (words >> (bits * place)) & ((1 << bits) - 1)
    return codes.reshape(-1)[:count]


def scaled_blocks(blocks: Bytes, *, is_two_bit: bool) -> NDArray[np.float32]:
    """Each row is a half-precision scale, and then codes from -1 to 2, or else a sum and signed bytes."""
    if is_two_bit:
        packed = blocks[:, 2:].reshape(-1)
        codes = unpack_bits(packed, 2, 4 * packed.size).reshape(len(blocks), -1).view(np.int8) - np.int8(1)
    else:
        codes = blocks[:, 4:].view(np.int8)
    with np.errstate(all="ignore"):
        values: NDArray[np.float32] = codes * blocks[:, :2].copy().view("<f2").astype(np.float32)
    return values


def sign_blocks(blocks: Bytes) -> NDArray[np.float32]:
    """Each row is a half-precision scale, and then a bit for each number, which is 0 where it is negated."""
    scales = blocks[:, :2].copy().view("<f2").astype(np.float32)
    return np.where(np.unpackbits(blocks[:, 2:], axis=1, bitorder="little"), scales, -scales)


def _group(bits: int) -> tuple[int, int]:
    """The fewest elements that fill whole bytes, and how many bytes that is."""
    group_bits = math.lcm(bits, 8)
    return group_bits // bits, group_bits // 8


def pack_strings(strings: Iterable[str | bytes]) -> Bytes:
    """n + 1 offsets into the text, then the text."""
    encoded = [text.encode() if isinstance(text, str) else text for text in strings]
    offsets = np.cumsum([0, *map(len, encoded)], dtype="<u8")
    return np.frombuffer(b"".join([offsets.tobytes(), *encoded]), np.uint8)


def string_offsets(data: Bytes, count: int) -> NDArray[np.uint64] | None:
    """The offsets of packed strings, or None if they do not fit the text."""
    offsets = data[: 8 * (count + 1)].view("<u8")
    if offsets[0] != 0 or offsets[-1] != data.size - offsets.nbytes or (offsets[1:] < offsets[:-1]).any():
        return None
    return offsets


def unpack_strings(data: Bytes, count: int) -> list[bytes]:
    offsets = string_offsets(data, count)
    if offsets is None:
        raise CorruptFileError("a string tensor's offsets do not match its text")
    text = data[offsets.nbytes :].tobytes()
    return [text[start:end] for start, end in pairwise(offsets.tolist())]
