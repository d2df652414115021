"""What `get_extra_state` gave, put together again from the flat names of a file."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from fbmodel.ir.module import join_path
from fbmodel.serializer.dumpable import EXTRA_STATE


def modules_with_extra_state(root: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """Each module that has extra state, under that state's name."""
    for prefix, module in root.named_modules(remove_duplicate=False):
        if type(module).set_extra_state is not torch.nn.Module.set_extra_state:
            yield join_path(prefix, EXTRA_STATE), module


def is_part_of(name: str, state: str) -> bool:
    return name == state or name.startswith(f"{state}.")


def is_guess(name: str, leaves: Iterable[str], like: Any) -> bool:
    """Whether a step may have been an index, a number or part of a key, and `like` does not say."""
    steps = like if isinstance(like, dict) else range(len(like)) if isinstance(like, list | tuple) else ()
    known = set(map(str, steps))
    rests = [path[len(name) + 1 :] for path in leaves if path != name]
    return any(
        ("." in rest or rest.lstrip("-").isdecimal()) and not any(is_part_of(rest, key) for key in known)
        for rest in rests
    )


def rebuilt(name: str, leaves: Mapping[str, Any], like: Any) -> Any:
    """A dotted name does not say whether a step is an index or a key, so the present state is the pattern."""
    if name in leaves:
        return leaves[name]
    keys = {str(key): key for key in like} if isinstance(like, dict) else {}
    dotted = [key for key in keys if "." in key]
    groups: dict[str, dict[str, Any]] = {}
    for path, value in leaves.items():
        rest = path[len(name) + 1 :]
        step = next((key for key in dotted if is_part_of(rest, key)), rest.partition(".")[0])
        groups.setdefault(step, {})[path] = value
    if not isinstance(like, dict) and groups.keys() == set(map(str, range(len(groups)))):
        known = dict(enumerate(like)) if isinstance(like, list | tuple) else {}
        items = [rebuilt(f"{name}.{n}", groups[str(n)], known.get(n)) for n in range(len(groups))]
        return tuple(items) if isinstance(like, tuple) else items
    return {
        keys.get(step, step): rebuilt(f"{name}.{step}", inner, like[keys[step]] if step in keys else None)
        for step, inner in groups.items()
    }
