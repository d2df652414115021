"""Give a product and the two small ones of its adapter to one operator, since each node has a fixed cost."""

from collections import Counter

from fbmodel.ir.attributes import Attributes
from fbmodel.ir.graph import Graph, Node
from fbmodel.ir.names import used_names
from fbmodel.passes.matrices import attribute, is_plain
from fbmodel.runtime.kernels.operators import DOMAIN, LINEAR, Encoding, width_of

ADAPTED_LINEAR = "AdaptedLinear"


def with_adapted_products(graph: Graph) -> Graph:
    """In a graph that has our operators, for each Linear(x) + Linear(Linear(x))."""
    products = {n.outputs[0]: n for n in graph.nodes if n.op_type == LINEAR and n.domain == DOMAIN}
    if not any(node.inputs[0] in products for node in products.values() if node.inputs):
        return graph
    readers = Counter[str | None](name for node in graph.nodes for name in used_names(node))
    readers.update(value.name for value in graph.outputs)
    empty = {b.name for b in graph.initializers if b.tensor is not None and b.tensor.shape == (0,)}
    products = {
        name: node
        for name, node in products.items()
        if readers[name] == 1 and len(node.inputs) == 4 and not node.pinned
    }

    def is_part(node: Node, *, transposed: bool) -> bool:
        is_float = attribute(node, "encoding", None) in (
            Encoding.FLOAT32,
            Encoding.FLOAT16,
            Encoding.BFLOAT16,
        )
        return is_float and attribute(node, "transposed", None) == transposed and node.inputs[3] in empty

    nodes, joined = [], set[str | None]()
    for node in graph.nodes:
        if is_plain(node, "Add") and len(node.inputs) == 2:
            base, up = map(products.get, node.inputs)
            down = products.get(up.inputs[0]) if up else None
            if (
                base
                and up
                and down
                and down.inputs[0] == base.inputs[0]
                and is_part(down, transposed=True)
                and is_part(up, transposed=False)
                and down.attributes["encoding"] == up.attributes["encoding"]
                and width_of(up) == width_of(base)
            ):
                joined.update(part.outputs[0] for part in (base, up, down))
                node = base._replace(
                    op_type=ADAPTED_LINEAR,
                    inputs=(*base.inputs, down.inputs[1], up.inputs[1]),
                    outputs=node.outputs,
                    attributes=Attributes({**base.attributes, "adapter_encoding": up.attributes["encoding"]}),
                )
        nodes.append(node)
    return graph.replace(
        nodes=[node for node in nodes if joined.isdisjoint(node.outputs)],
        value_info=[value for value in graph.value_info if value.name not in joined],
    )
