"""Whatever a caller may give as a model, turned into a `Model`."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fbmodel.errors import ValidationError
from fbmodel.interop.torch_tensors import from_torch, is_torch_tensor
from fbmodel.ir.graph import Graph
from fbmodel.ir.model import Model
from fbmodel.ir.module import Module
from fbmodel.ir.tensor_map import TensorMap
from fbmodel.ir.tensors import is_tensor
from fbmodel.serializer.result import LoadResult

if TYPE_CHECKING:
    from typing_extensions import TypeIs

Dumpable = Model | LoadResult | Module | Graph | Mapping[str, Any]
EXTRA_STATE = "_extra_state"


def is_dumpable(value: object) -> "TypeIs[Dumpable]":
    """Whether it is a model already, rather than a file."""
    return isinstance(value, Model | LoadResult | Module | Graph | Mapping) or hasattr(value, "state_dict")


def as_model(value: Dumpable) -> Model:
    if isinstance(value, Model):
        return value
    if isinstance(value, LoadResult):
        return value.model
    if isinstance(value, Module):
        return Model(module=value)
    if isinstance(value, Graph):
        root = Module()
        root.add_method("forward", value)
        return Model(module=root)
    if isinstance(value, TensorMap):
        return Model(value)
    if isinstance(value, Mapping):
        return _from_state_dict(value) if "torch" in sys.modules else Model(value)
    hint = "; pass its state_dict(), or capture it" if hasattr(value, "state_dict") else ""
    raise ValidationError(f"expected a model or a dict of arrays, not {type(value).__name__}{hint}")


def _from_state_dict(state: Mapping[str, Any]) -> Model:
    tensors, extra = dict[str, Any](), dict[str, Any]()
    for key, entry in state.items():
        is_extra = not is_torch_tensor(entry) and str(key).endswith(EXTRA_STATE)
        for name, value in _leaves(key, entry) if is_extra else ((key, entry),):
            converted = _converted(name, value)
            (extra if is_extra and not is_tensor(converted) else tensors)[name] = converted
    return Model(tensors, metadata=extra)


def _converted(name: str, value: Any) -> Any:
    try:
        return from_torch(value) if is_torch_tensor(value) else value
    except ValidationError as error:
        raise ValidationError(f"tensor {name!r}: {error}") from None


def _leaves(name: str, value: Any) -> list[tuple[str, Any]]:
    """What a module's `get_extra_state` gave stays whole, unless it holds tensors."""
    if not isinstance(value, dict | list | tuple):
        return [(name, value)]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    leaves = [leaf for step, item in items for leaf in _leaves(f"{name}.{step}", item)]
    return leaves if any(is_torch_tensor(leaf) for _, leaf in leaves) else [(name, value)]
