"""The arguments and results that an `ExportedProgram` records, with the graph's values as their leaves."""

from collections.abc import Iterable, Iterator
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram, ModuleCallSignature
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from fbmodel.torch.structure import map_leaves

# The arguments by name, and the results. A leaf is None where the program has a constant.
Signature = tuple[dict[str, Any], Any]


def root_signature(program: ExportedProgram, graph: ir.Graph) -> Signature:
    def paired(specs: list[Any], kind: object, values: Iterable[ir.Value]) -> list[ir.Value | None]:
        remaining = iter(values)
        return [
            None if isinstance(s.arg, ConstantArgument) else next(remaining) for s in specs if s.kind is kind
        ]

    recorded, specs = program.module_call_graph[0].signature, program.graph_signature
    assert recorded is not None
    inputs = paired(specs.input_specs, InputKind.USER_INPUT, graph.inputs)
    return _signature(recorded, inputs, paired(specs.output_specs, OutputKind.USER_OUTPUT, graph.outputs))


def preserved_signatures(program: ExportedProgram, graph: ir.Graph) -> Iterator[tuple[str, Signature]]:
    """A module's path and signature, for each call that `preserve_module_call_signature` asked for."""
    values = {value.name: value for value in (*graph.inputs, *(v for node in graph for v in node.outputs))}
    for entry in program.module_call_graph[1:]:
        if (recorded := entry.signature) is not None:
            inputs, outputs = (
                [values.get(s.name) for s in specs] for specs in (recorded.inputs, recorded.outputs)
            )
            yield entry.fqn.partition("@")[0], _signature(recorded, inputs, outputs)


def _signature(
    recorded: ModuleCallSignature, inputs: list[ir.Value | None], outputs: list[ir.Value | None]
) -> Signature:
    args, kwargs = _nested(recorded.in_spec, inputs)
    names = recorded.forward_arg_names or [
        f"input_{index}" if index else "input" for index in range(len(args))
    ]
    return dict(zip(names, args, strict=False)) | kwargs, _nested(recorded.out_spec, outputs)


def _nested(spec: Any, values: list[ir.Value | None]) -> Any:
    # Built from tensors first, since a class such as a ModelOutput looks at what it is given.
    stand_in = torch.empty(0)
    shaped, remaining = pytree.tree_unflatten([stand_in] * spec.num_leaves, spec), iter(values)
    return map_leaves(shaped, lambda _, leaf: next(remaining) if leaf is stand_in else None)
