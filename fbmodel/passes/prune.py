"""Keep only what some outputs need."""

from collections.abc import Sequence

from fbmodel.errors import ValidationError
from fbmodel.ir.editor import remove_dead_nodes
from fbmodel.ir.graph import Graph, Value
from fbmodel.ir.model import Model, find_method, with_method
from fbmodel.ir.module import EntityType, Module, SlotContent, copy_tree
from fbmodel.ir.names import defined_names, used_names
from fbmodel.options import DEFAULT_LIMITS, Limits
from fbmodel.passes.bypass import bypass, is_training_edge
from fbmodel.passes.substitute import inlined_graph
from fbmodel.passes.validation import validate


def prune(
    model: Model,
    outputs: Sequence[str] | None = None,
    method: str = "forward",
    *,
    limits: Limits = DEFAULT_LIMITS,
) -> Model:
    """A model with only `method`, inlined and cut down to `outputs`, and only the tensors that it reads.

    `outputs` may name inner values too. Outputs that stay keep their ids.
    """
    validate(model, limits=limits)
    pruned = with_method(model, method, needed_graph(model, method, outputs, limits))
    _, module, kept_method = find_method(pruned, method)
    assert pruned.module is not None
    initializers = (bound for graph in kept_method.graph.walk() for bound in graph.initializers)
    kept = {module.slot(bound.slot) for bound in initializers if bound.slot} | {pruned.module.slot(method)}

    def contents(module: Module) -> dict[str, SlotContent]:
        return {
            slot.name: module.contents[slot.name]
            for slot in module.slots()
            if slot in kept or (slot.tensor is None and slot.entity_type is not EntityType.METHOD)
        }

    return pruned.replace(tensors={}, module=copy_tree(pruned.module, contents))


def needed_graph(
    model: Model, method: str, outputs: Sequence[str] | None, limits: Limits = DEFAULT_LIMITS
) -> Graph:
    """A valid model's method, flat and without dead nodes. Selecting outputs also drops unused inputs."""
    graph = bypass(inlined_graph(model, method, limits=limits), is_training_edge)
    if outputs is None:
        return remove_dead_nodes(graph)
    graph = remove_dead_nodes(graph.replace(outputs=_selected(graph, outputs)), keep_pinned=False)
    used = {value.name for value in graph.outputs}.union(*map(used_names, graph.nodes))
    return graph.replace(
        inputs=[value for value in graph.inputs if value.name in used],
        initializers=[bound for bound in graph.initializers if bound.name in used],
    )


def _selected(graph: Graph, outputs: Sequence[str]) -> list[Value]:
    names = [outputs] if isinstance(outputs, str) else list(outputs)
    if not names or len(set(names)) != len(names):
        raise ValidationError(f"outputs must name at least one value, each once, not {names}")
    defined = set(defined_names(graph))
    typed = {value.name: value for value in (*graph.value_info, *graph.inputs, *graph.outputs)}
    own_ids = {value.name: value.id for value in graph.outputs}
    next_id = max((value.id or 0 for value in graph.inputs + graph.outputs), default=0) + 1
    selected = []
    for position, name in enumerate(names):
        if name not in defined:
            raise ValidationError(f"the graph has no value {name!r}; its outputs are {list(own_ids)}")
        selected.append(typed.get(name, Value(name))._replace(id=own_ids.get(name, next_id + position)))
    return selected
