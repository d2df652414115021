"""Read the inputs of a run from files."""

import os
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from fbmodel.api import load
from fbmodel.errors import ExecutionError
from fbmodel.ir.graph import Value
from fbmodel.ir.tensors import to_array
from fbmodel.options import Limits
from fbmodel.passes.sample_inputs import Arrays


def read_inputs(arguments: Sequence[str], required: Sequence[Value], limits: Limits) -> Arrays:
    """Each argument is NAME=FILE, a file of named arrays, or a file of one array for the next open input."""
    arrays: Arrays = {}
    unnamed: list[NDArray[Any]] = []
    for argument in arguments:
        name, path = _split(argument)
        with load(path, verify=True, limits=limits) as file:
            found = {key: to_array(file.tensors[key]) for key in file.tensors}
        if name in found or (name and len(found) == 1):
            arrays[name] = found.get(name, next(iter(found.values())))
        elif name:
            raise ExecutionError(f"{path}: holds {list(found)[:10]}, and no array named {name!r}")
        elif len(found) == 1 and path.endswith(".npy") and found.keys().isdisjoint(v.name for v in required):
            unnamed += found.values()
        else:
            arrays |= found
    open_names = [value.name for value in required if value.name not in arrays]
    if len(unnamed) > len(open_names):
        raise ExecutionError(
            f"more .npy files than inputs; the model takes {[value.name for value in required]}"
        )
    return arrays | dict(zip(open_names, unnamed, strict=False))


def _split(argument: str) -> tuple[str, str]:
    name, equals, path = argument.partition("=")
    is_all_path = not equals or "://" in name or os.path.exists(argument)
    return ("", argument) if is_all_path else (name, path)
