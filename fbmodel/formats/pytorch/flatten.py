"""Turn a nested checkpoint into tensors and metadata with dotted names."""

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np

from fbmodel.errors import CorruptFileError, UnsupportedFormatError, ValidationError, require
from fbmodel.interop.torch_tensors import is_torch_tensor
from fbmodel.ir.literals import encode_literal
from fbmodel.ir.module import join_path
from fbmodel.ir.names import NameSource
from fbmodel.options import Limits
from fbmodel.storage import InputFile

log = logging.getLogger("fbmodel")

_UNNAMED = "value"
_SCALARS = (str, bytes, int, float, type(None))
_BYTES_PER_ENTRY = 256
_BYTES_PER_ITEM = 32
# How far a checkpoint may grow by flattening. No real one comes near.
_FREE_BYTES = 8 << 20
_BYTES_PER_FILE_BYTE = 1024


def flatten(checkpoint: Any, source: InputFile, limits: Limits) -> tuple[dict[str, Any], dict[str, Any]]:
    """The torch tensors, and every other leaf."""
    walk = _Walk(source, limits)
    if not isinstance(checkpoint, dict) or checkpoint:
        walk.visit("", checkpoint, 0)
    limits.check("max_tensors", len(walk.tensors), f"{source.name}: the number of tensors")
    return walk.tensors, walk.metadata


class _Walk:
    def __init__(self, source: InputFile, limits: Limits) -> None:
        self.tensors: dict[str, Any] = {}
        self.metadata: dict[str, Any] = {}
        self._file_name, self._limits = source.name, limits
        self._plausible = _FREE_BYTES + _BYTES_PER_FILE_BYTE * source.size
        self._names = NameSource()
        self._spent = 0

    def visit(self, path: str, value: Any, depth: int) -> None:
        self._limits.check("max_depth", depth, f"{self._file_name}: the nesting of the checkpoint")
        self._spend(len(path) + _BYTES_PER_ENTRY)
        if is_torch_tensor(value):
            name = self._name(path)
            rank = value.dim()
            self._limits.check("max_rank", rank, f"{self._file_name}: the rank of tensor {name!r}")
            self.tensors[name] = value
        elif children := _children(value):
            for key, child in children:
                self.visit(join_path(path, self._key(path, key)), child, depth + 1)
        else:
            name = self._name(path)
            self.metadata[name] = self._leaf(name, value)

    def _key(self, path: str, key: Any) -> str:
        parts = key if isinstance(key, tuple) else (key,)
        return ".".join(str(self._leaf(f"a key in {path}", part)) for part in parts)

    def _name(self, path: str) -> str:
        name = self._names.fresh(path or _UNNAMED)
        if path and name != path:
            log.warning("%s: two entries flatten to %r; the later is named %r", self._file_name, path, name)
        return name

    def _leaf(self, name: str, value: Any) -> Any:
        try:
            leaf = _plain(value)
            for item in leaf if isinstance(leaf, list | tuple) else [leaf]:
                self._spend(len(encode_literal(item)) + _BYTES_PER_ITEM)
        except ValidationError as error:
            raise UnsupportedFormatError(f"{self._file_name}: {name!r}: {error}") from None
        return leaf

    def _spend(self, size: int) -> None:
        """A small pickle can refer to one object any number of times, so the flat form is what is bounded."""
        self._spent += size
        if self._spent > self._plausible:
            raise CorruptFileError(f"{self._file_name}: repeats its own parts too often to be flattened")
        if self._spent > self._limits.max_index_bytes:
            self._limits.check("max_index_bytes", self._spent, f"{self._file_name}: the flattened size")


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    """Nothing for a leaf, which an empty container or a sequence of scalars is."""
    if isinstance(value, dict):
        return dict.items(value)
    if isinstance(value, list | tuple | set) and not all(isinstance(item, _SCALARS) for item in value):
        return enumerate(value)
    return ()


def _plain(value: Any) -> Any:
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, list | tuple | set | dict) and _children(value):
        raise ValidationError("a nested key has no dotted name")
    torch = require("torch", "torch")
    match value:
        case dict():
            return {}
        case set():
            return sorted(value, key=encode_literal)
        case tuple():
            return tuple(value)
        case bytearray():
            return bytes(value)
        case complex():
            return np.complex128(value)
        case torch.dtype() | torch.device() | torch.layout() | torch.qscheme():
            return str(value)
    return value
