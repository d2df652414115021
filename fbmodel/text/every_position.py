"""Make a built decoder give the logits after every token of a step, where it gives only the last."""

from fbmodel.ir.editor import GraphEditor, attribute, constants_of, is_plain, producers_of, remove_dead_nodes
from fbmodel.ir.graph import Node, Value
from fbmodel.ir.model import Model, find_method, with_method
from fbmodel.ir.tensor_type import TensorType
from fbmodel.ir.tensors import to_array
from fbmodel.options import Limits
from fbmodel.passes.prune import needed_graph
from fbmodel.passes.validation import validate


def with_every_position(model: Model, limits: Limits) -> Model:
    """The head follows the last layer's keys and values, and treats each position alike.

    So only its picks of the last position have to go. A head of another make keeps the shape of its output,
    or fails to run, which the caller must try.
    """
    validate(model, limits=limits)
    graph = needed_graph(model, "forward", None, limits)
    state = find_method(model, "forward")[2].state.values()
    body = remove_dead_nodes(graph.replace(outputs=[v for v in graph.outputs if v.name in state]), False)
    head = set(producers_of(graph).keys() - producers_of(body).keys())
    constants = constants_of(graph)

    def holds(node: Node, position: int, value: object) -> bool:
        name = node.inputs[position] if position < len(node.inputs) else None
        return name in constants and to_array(constants[name]).tolist() == value

    def picks_last(node: Node) -> bool:
        if is_plain(node, "Gather"):
            return attribute(node, "axis", 0) == 1 and holds(node, 1, -1)
        return is_plain(node, "Slice") and holds(node, 1, [-1]) and holds(node, 3, [1])

    def opened(value: Value) -> Value:
        if value.name in head and isinstance(value.type, TensorType):
            return value._replace(type=TensorType(value.type.dtype, None))
        return value

    def unpicked(node: Node) -> Node:
        is_pick = head.issuperset(node.outputs) and picks_last(node)
        return Node("Identity", node.inputs[:1], node.outputs) if is_pick else node

    graph = GraphEditor(graph).rewrite(unpicked)
    graph = graph.replace(outputs=map(opened, graph.outputs), value_info=map(opened, graph.value_info))
    return with_method(model, "forward", graph)
