"""Keep the engine from folding the shapes around a blocked product into constants.

It would take them from the graph's hints or its own inference. Both can be wrong, which a plain product
survives. So while it optimizes, such values pass through an Expand to a shape that it cannot know.
"""

from fbmodel.ir.dtypes import DType
from fbmodel.ir.graph import Graph, Value
from fbmodel.ir.types import TensorType
from fbmodel.passes.bypass import bypass

UNKNOWN_SHAPE = Value("fbmodel: an unknown shape", TensorType(DType.INT64, (None,)))


def unveiled(graph: Graph) -> Graph:
    graph = bypass(graph, lambda node: node.op_type == "Expand" and UNKNOWN_SHAPE.name in node.inputs)
    return graph.replace(inputs=[value for value in graph.inputs if value.name != UNKNOWN_SHAPE.name])
