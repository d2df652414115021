"""Give a product and the two small ones of its adapter to one operator, since each node has a fixed cost."""

from fbmodel.ir.attributes import Attributes
from fbmodel.ir.editor import GraphEditor, attribute, is_plain, reader_counts
from fbmodel.ir.graph import Graph, Node
from fbmodel.runtime.kernels.operators import DOMAIN, LINEAR, Encoding, width_of

ADAPTED_LINEAR = "AdaptedLinear"
_FLOATS = Encoding.FLOAT32, Encoding.FLOAT16, Encoding.BFLOAT16


def with_adapted_products(graph: Graph) -> Graph:
    """In a graph that has our operators, for each Linear(x) + Linear(Linear(x))."""
    products = {n.outputs[0]: n for n in graph.nodes if n.op_type == LINEAR and n.domain == DOMAIN}
    if not any(node.inputs[0] in products for node in products.values() if node.inputs):
        return graph
    readers, joined = reader_counts(graph), set[str | None]()
    empty = {b.name for b in graph.initializers if b.tensor is not None and b.tensor.shape == (0,)}
    products = {
        name: node
        for name, node in products.items()
        if readers[name] == 1 and len(node.inputs) == 4 and not node.pinned
    }

    def is_part(node: Node, *, transposed: bool) -> bool:
        is_float = attribute(node, "encoding", None) in _FLOATS
        return is_float and attribute(node, "transposed", None) == transposed and node.inputs[3] in empty

    def fused(node: Node) -> Node:
        if not is_plain(node, "Add") or len(node.inputs) != 2:
            return node
        base, up = map(products.get, node.inputs)
        if not (base and up and (down := products.get(up.inputs[0])) and down.inputs[0] == base.inputs[0]):
            return node
        if not (is_part(down, transposed=True) and is_part(up, transposed=False)):
            return node
        if down.attributes["encoding"] != up.attributes["encoding"] or width_of(up) != width_of(base):
            return node
        joined.update(part.outputs[0] for part in (base, up, down))
        return base._replace(
            op_type=ADAPTED_LINEAR,
            inputs=(*base.inputs, down.inputs[1], up.inputs[1]),
            outputs=node.outputs,
            attributes=Attributes({**base.attributes, "adapter_encoding": up.attributes["encoding"]}),
        )

    nodes = [node for node in GraphEditor(graph).rewrite(fused).nodes if joined.isdisjoint(node.outputs)]
    return graph.replace(nodes=nodes, value_info=[v for v in graph.value_info if v.name not in joined])
