"""Drop the names and locations that a dump was told not to keep."""

import itertools
from collections.abc import Iterator
from typing import Any

from fbmodel.ir.editor import GraphEditor
from fbmodel.ir.graph import Graph
from fbmodel.ir.model import Model, loose_tensors, map_graphs
from fbmodel.ir.module import Method, Module, SlotContent, copy_tree, distinct_modules
from fbmodel.ir.names import defined_names, rename
from fbmodel.options import GraphDumpConfig


def strip_labels(model: Model, config: GraphDumpConfig) -> Model:
    """The names of inputs, outputs, modules and methods stay, but not those of inputs that are weights."""
    if not config.keep_param_name:
        model = _number_parameters(model)
    if not config.keep_var_name:
        model = map_graphs(model, lambda graph, _: _number_values(graph))
    blank: dict[str, Any] = {} if config.keep_op_name else {"name": "", "scope": ""}
    blank |= {} if config.keep_source_location else {"source_location": ""}

    def blanked(graph: Graph, _: Module | None) -> Graph:
        return GraphEditor(graph).rewrite(lambda node: node._replace(**blank), nested=True)

    return map_graphs(model, blanked) if blank else model


def _numbered(taken: set[str]) -> Iterator[str]:
    return (name for number in itertools.count() if (name := f"_{number}") not in taken)


def _number_values(graph: Graph) -> Graph:
    kept = {value.name for value in graph.inputs + graph.outputs}
    numbers = _numbered(kept)
    names = {name: next(numbers) for name in defined_names(graph) if name not in kept}
    return rename(graph, names, lambda _: next(numbers))


def _number_parameters(model: Model) -> Model:
    modules = distinct_modules(model.module) if model.module else []
    numbers = _numbered({name for module in modules for name in module.contents})
    renamed = {
        slot: next(numbers) for module in modules for slot in module.slots() if slot.tensor is not None
    }

    def rebind(graph: Graph, module: Module, editor: GraphEditor, arguments: set[str]) -> Graph:
        """An initializer is usually named after its slot, so its name goes too, unless `arguments` has it."""
        kept = arguments | {value.name for value in graph.outputs}
        initializers, local_names = [], {}
        for bound in graph.initializers:
            if bound.slot is not None:
                slot = module.slot(bound.slot)
                bound = bound._replace(slot=bound.slot.removesuffix(slot.name) + renamed[slot])
                if bound.name not in kept:
                    local_names[bound.name] = editor.fresh(renamed[slot])
            initializers.append(bound)
        nodes = [
            node.map_subgraphs(lambda nested: rebind(nested, module, editor, set())) for node in graph.nodes
        ]
        return rename(graph.replace(initializers=initializers, nodes=nodes), local_names)

    def contents(module: Module) -> dict[str, SlotContent]:
        changed = {}
        for slot in module.slots():
            content = module.contents[slot.name]
            if isinstance(method := content.value, Method):
                graph = rebind(
                    method.graph, module, GraphEditor(method.graph), {*method.state, *method.defaults}
                )
                content = content._replace(value=method._replace(graph=graph))
            changed[renamed.get(slot, slot.name)] = content
        return changed

    return model.replace(
        tensors={next(numbers): tensor for _, tensor in loose_tensors(model).entries()},
        module=model.module and copy_tree(model.module, contents),
        info=model.info._replace(param_names_stripped=True),
    )
