"""The module tree with its sizes. Where a file has no modules, the dots in tensor names imply them."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from fbmodel.ir.graph import Graph
from fbmodel.ir.model import Model
from fbmodel.ir.module import Module, join_path
from fbmodel.ir.tensors import TensorInfo

_MAX_LEVELS = 64


def empty_branch(name: str) -> dict[str, Any]:
    module = {"name": name, "class_name": "", "optimize": True, "methods": []}
    return module | {"tensors": 0, "parameters": 0, "bytes": 0, "children": []}


def module_tree(root: Module | None, tensors: Mapping[str, TensorInfo]) -> dict[str, Any]:
    """Nested dicts. A branch's figures cover all below it, and a tied tensor counts under each name."""
    top = empty_branch("")
    known: dict[tuple[int, str], dict[str, Any]] = {}

    def descend(names: list[str]) -> Iterator[dict[str, Any]]:
        yield (branch := top)
        for name in names:
            if (child := known.get((id(branch), name))) is None:
                child = known[id(branch), name] = empty_branch(name)
                branch["children"].append(child)
            yield (branch := child)

    for path, module in modules_by_path(root).items():
        *_, branch = descend(path.split(".", _MAX_LEVELS) if path else [])
        branch.update(class_name=module.class_name, optimize=module.optimize, methods=list(module.methods))
    for name, info in tensors.items():
        parameters = math.prod(info.shape)
        for branch in descend(name.split(".", _MAX_LEVELS)[:-1]):
            branch["tensors"] += 1
            branch["parameters"] += parameters
            branch["bytes"] += info.nbytes
    return top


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
