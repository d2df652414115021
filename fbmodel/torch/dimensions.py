"""Dynamic dimensions: what the caller asks for, and what they are called in the graph."""

import re
from collections.abc import Iterable
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from fbmodel.errors import ValidationError
from fbmodel.torch.structure import leaves

_SYMBOL = re.compile(r"\b[su]\d+\b")


class CheckedSize(str):
    """The name of a size at whose `sizes` the caller holds the graph against PyTorch, as a build does.

    The graph then checks only what the model's own code relies on and no trial breaks.
    """

    sizes: frozenset[int]

    @classmethod
    def at(cls, name: str, sizes: Iterable[int]) -> "CheckedSize":
        size = cls(name)
        size.sizes = frozenset(sizes)
        return size


def completed(dynamic_shapes: Any, arguments: dict[str, Any]) -> Any:
    """`dynamic_shapes` with an entry for each argument. What it leaves out is static."""
    if isinstance(dynamic_shapes, list | tuple):
        if len(dynamic_shapes) > len(arguments):
            raise ValidationError(f"dynamic_shapes has more entries than the arguments, {list(arguments)}")
        dynamic_shapes = dict(zip(arguments, dynamic_shapes, strict=False))
    if not isinstance(dynamic_shapes, dict):
        return dynamic_shapes
    if unknown := [name for name in dynamic_shapes if name not in arguments]:
        raise ValidationError(f"dynamic_shapes names {unknown}, but the arguments are {list(arguments)}")
    return {
        name: dynamic_shapes.get(name) or pytree.tree_map(lambda _: None, value)
        for name, value in arguments.items()
    }


def size_names(arguments: dict[str, Any], dynamic_shapes: Any) -> dict[str, str]:
    """The caller's name for each of PyTorch's symbols. The exporter gives up on these too easily."""
    wanted = dict(leaves(completed(dynamic_shapes, arguments)))
    names: dict[str, str] = {}
    for path, value in leaves(arguments):
        example = value is not None and value.meta["node"].meta["val"]
        for axis, size in enumerate(example.shape if isinstance(example, torch.Tensor) else ()):
            dim = wanted.get((*path, axis))
            name = dim if isinstance(dim, str) else getattr(dim, "__name__", None)
            if name and _SYMBOL.fullmatch(str(size)):
                names.setdefault(str(size), name)
    return names


def name_sizes(graph: ir.Graph, program: ExportedProgram, names: dict[str, str]) -> dict[ir.Value, str]:
    """Give symbolic dimensions the caller's names. Returns the formula of each value that is a size."""

    def formula(size: Any) -> str:
        return _SYMBOL.sub(lambda symbol: str(names.get(symbol[0], symbol[0])), str(size))

    examples = {node.name: node.meta.get("val") for node in program.graph.nodes}
    sizes = {}
    for value in (*graph.inputs, *(output for node in graph.all_nodes() for output in node.outputs)):
        example = examples.get(value.name) if value.graph is graph else None
        if isinstance(example, torch.SymInt):
            sizes[value] = formula(example)
        elif value.shape is not None:
            known = [formula(size) for size in example.shape] if isinstance(example, torch.Tensor) else []
            known += [None] * len(value.shape)  # type: ignore[list-item]
            value.shape = ir.Shape([d if isinstance(d, int) else known[i] for i, d in enumerate(value.shape)])
    return sizes
