"""Keep the engine from moving a Transpose past the Resize that a call of `interpolate` becomes.

ONNX Runtime does that for images, overlooks Resize's `axes`, and then fails. It moves nothing past a
Flatten, and neither that nor the Reshape back copies the tensor.
"""

import onnx_ir as ir

from fbmodel.ir.attributes import Attributes
from fbmodel.ir.builder import as_attribute
from fbmodel.ir.graph import CALL_FUNCTION, OWN_DOMAIN, Graph, Node
from fbmodel.ir.names import NameSource, all_defined_names


def needs_barriers(flat: ir.Model) -> bool:
    """Decided for the whole model, since a Transpose can travel far and from one module into another."""
    return OWN_DOMAIN in flat.opset_imports and any(map(_may_transpose_an_image, flat.graph.all_nodes()))


def _may_transpose_an_image(node: ir.Node) -> bool:
    if node.op_type == "Transpose":
        order = node.attributes.get_ints("perm")
        return order is None or len(order) == 4
    # The engine puts transposes of its own around quantized convolutions.
    return node.op_type == "DequantizeLinear"


def with_barriers(graph: Graph) -> Graph:
    names = NameSource(all_defined_names(graph))

    def guarded(nested: Graph) -> Graph:
        nodes = []
        for node in nested.nodes:
            is_image_call = node.op_type == CALL_FUNCTION and node.attributes["spatial_dims"].value == 2
            nodes += _behind_barrier(node, names) if is_image_call else [node.map_subgraphs(guarded)]
        return nested.replace(nodes=nodes)

    return guarded(graph)


def _behind_barrier(call: Node, names: NameSource) -> list[Node]:
    image, location = call.inputs[:1], call.source_location
    shape, flat, restored = map(names.fresh, ("shape", "flatten", "reshape"))
    literally = Attributes({"allowzero": as_attribute(1)})
    return [
        Node("Shape", image, (shape,), source_location=location),
        Node("Flatten", image, (flat,), source_location=location),
        Node("Reshape", (flat, shape), (restored,), literally, source_location=location),
        call._replace(inputs=(restored, *call.inputs[1:])),
    ]
