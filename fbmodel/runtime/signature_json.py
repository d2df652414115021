"""A `Signature` as a cache entry keeps it, so that a worker decodes none of the model's graphs."""

import dataclasses
import json
from typing import Any, get_args

from fbmodel.ir.dtypes import DType
from fbmodel.ir.graph import Value
from fbmodel.ir.types import ValueType
from fbmodel.runtime.signature import Signature

_CLASSES = {kind.__name__: kind for kind in (Signature, Value, DType, bytes, frozenset, *get_args(ValueType))}


def to_json(signature: Signature) -> bytes:
    return json.dumps(_plain(signature)).encode()


def from_json(text: bytes) -> Signature:
    signature: Signature = _restored(json.loads(text))
    return signature


def _plain(value: Any) -> Any:
    """An object of one of our classes becomes {class name: constructor arguments}."""
    if isinstance(value, DType):
        arguments: Any = [value.value]
    elif isinstance(value, bytes):
        arguments = [list(value)]
    elif isinstance(value, frozenset):
        arguments = [sorted(value)]
    elif dataclasses.is_dataclass(value):
        arguments = [_plain(getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif isinstance(value, tuple):
        arguments = list(map(_plain, value))
    else:
        return value
    return arguments if type(value) is tuple else {type(value).__name__: arguments}


def _restored(value: Any) -> Any:
    if isinstance(value, dict):
        ((name, arguments),) = value.items()
        return _CLASSES[name](*_restored(arguments))
    return tuple(map(_restored, value)) if isinstance(value, list) else value
