"""The module tree with its sizes. Where a file has no modules, the dots in tensor names imply them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from fbmodel.ir.graph import Graph
from fbmodel.ir.model import Model
from fbmodel.ir.module import Module, join_path
from fbmodel.ir.tensors import TensorInfo

_MAX_LEVELS = 64


@dataclass
class _Branch:
    name: str
    class_name: str = ""
    optimize: bool = True
    methods: list[str] = field(default_factory=list)
    tensors: int = 0
    parameters: int = 0
    bytes: int = 0
    children: list["_Branch"] = field(default_factory=list)


def module_tree(root: Module | None, tensors: Mapping[str, TensorInfo]) -> dict[str, Any]:
    """Nested dicts. A branch's figures cover all below it, and a tied tensor counts under each name."""
    top = _Branch("")
    known: dict[tuple[int, str], _Branch] = {}

    def descend(names: list[str]) -> Iterator[_Branch]:
        yield (branch := top)
        for name in names:
            if (child := known.get((id(branch), name))) is None:
                child = known[id(branch), name] = _Branch(name)
                branch.children.append(child)
            yield (branch := child)

    for path, module in modules_by_path(root).items():
        *_, branch = descend(path.split(".", _MAX_LEVELS) if path else [])
        branch.class_name, branch.optimize = module.class_name, module.optimize
        branch.methods = list(module.methods)
    for name, info in tensors.items():
        parameters = math.prod(info.shape)
        for branch in descend(name.split(".", _MAX_LEVELS)[:-1]):
            branch.tensors += 1
            branch.parameters += parameters
            branch.bytes += info.nbytes
    return _as_dict(top)


def _as_dict(branch: _Branch) -> dict[str, Any]:
    return vars(branch) | {"children": [_as_dict(child) for child in branch.children]}


def modules_by_path(root: Module | None) -> dict[str, Module]:
    if root is None:
        return {}
    return {"": root} | {path: slot.to_module() for path, slot in root.named_slots() if slot.is_module}


def graphs_by_name(model: Model) -> dict[str, Graph]:
    modules = modules_by_path(model.module).items()
    methods = {
        join_path(path, name): m.graph for path, module in modules for name, m in module.methods.items()
    }
    return methods | {function_name(f.domain, f.name, f.overload): f.graph for f in model.functions}


def function_name(domain: str, name: str, overload: str) -> str:
    return f"function {join_path(domain, name)}{':' if overload else ''}{overload}"
