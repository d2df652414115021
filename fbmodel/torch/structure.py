"""Name the tensors in the nested arguments and results of a Python call."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

Path = tuple[str | int, ...]


def map_leaves(value: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """The same nesting in plain dicts, lists and tuples, with `change(path, leaf)` for each leaf."""
    members = _members(value)
    if members is None:
        return change(path, value)
    changed = {key: map_leaves(member, change, (*path, key)) for key, member in members.items()}
    if isinstance(value, list):
        return list(changed.values())
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        return tuple(changed.values())
    return {str(key): member for key, member in changed.items()}


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    members = _members(value)
    if members is None:
        yield path, value
    else:
        for key, member in members.items():
            yield from leaves(member, (*path, key))


def _members(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, torch.Tensor):
        return None
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if type(value) in pytree.SUPPORTED_NODES:
        return dict(enumerate(pytree.SUPPORTED_NODES[type(value)].flatten_fn(value)[0]))
    return None


def argument_name(path: Path) -> str:
    return "_".join(map(str, path))


def result_name(path: Path) -> str:
    """A result that has a key or a field is called by it, and any other is `output`, with its indices."""
    return argument_name(path if path and isinstance(path[0], str) and path[0] else ("output", *path))


def named_arguments(
    module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """A call's arguments by the names, and in the order, that `forward` declares."""
    parameters = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    names += [f"{rest}_{index}" for index in range(len(args) - len(names))]
    declared = {p.name: kwargs[p.name] for p in parameters if p.name in kwargs}
    return dict(zip(names, args, strict=False)) | declared | dict(kwargs)


def written_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Those that a call of one of PyTorch's operators changes in place."""
    parameters = getattr(getattr(operator, "_schema", None), "arguments", ())
    given = dict(zip((p.name for p in parameters), args, strict=False)) | dict(kwargs)
    return [given.get(p.name) for p in parameters if p.is_write]
