"""Keep the engine from moving a Transpose past the Resize that a call of `interpolate` becomes.

ONNX Runtime does that for images, overlooks Resize's `axes`, and then fails. It moves nothing past a
Flatten, and neither that nor the Reshape back copies the tensor.
"""

import onnx_ir as ir

from fbmodel.ir.editor import GraphEditor
from fbmodel.ir.graph import CALL_FUNCTION, OWN_DOMAIN, Graph, Node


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
    editor = GraphEditor(graph)

    def behind_barrier(node: Node) -> Node:
        if node.op_type != CALL_FUNCTION or node.attributes["spatial_dims"].value != 2:
            return node
        shape, flat = (editor.add(op_type, node.inputs[0]) for op_type in ("Shape", "Flatten"))
        return node._replace(inputs=(editor.add("Reshape", flat, shape, allowzero=1), *node.inputs[1:]))

    return editor.rewrite(behind_barrier, nested=True)
