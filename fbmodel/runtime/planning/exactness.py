"""Whether the engine computed a constant that another processor might round otherwise.

A plan with such a constant could not be derived again byte for byte, so it is not saved as finished.
"""

from collections.abc import Collection

from fbmodel.ir.editor import all_nodes
from fbmodel.ir.graph import Graph
from fbmodel.passes.folding import nodes_over

_OF_SHAPES = ("Shape", "Size")
# These move or compare numbers, or are rounded as IEEE 754 says. The engine leaves Pow to the C library.
_EXACT = frozenset(
    """
    Abs Add And ArgMax ArgMin BitShift Cast CastLike Ceil Clip Concat Constant ConstantOfShape CumSum Div
    Equal Expand EyeLike Flatten Floor Gather GatherElements GatherND Greater GreaterOrEqual Identity IsInf
    IsNaN Less LessOrEqual Max Min Mod Mul Neg NonZero Not OneHot Or Pad Pow Range Reciprocal ReduceMax
    ReduceMin ReduceProd Relu Reshape Round ScatterElements ScatterND Shape Sign Size Slice Split Sqrt Squeeze
    Sub Tile Transpose Trilu Unsqueeze Where Xor
    """.split()  # noqa: SIM905
)


def has_inexact_folds(lowered: Graph, optimized: Graph) -> bool:
    made = {name for node in all_nodes(optimized) for name in node.outputs}
    # What follows from constants alone is gone once it is folded.
    certain = (node for node in nodes_over(lowered) if node.op_type not in _EXACT)
    if any(made.isdisjoint(node.outputs) for node in certain):
        return True
    # What follows from shapes is folded only if they are fixed, and may instead have been fused or merged.
    shapes = [name for n in all_nodes(lowered) if n.op_type in _OF_SHAPES for name in n.outputs if name]
    return not _inexact_results(lowered, shapes).isdisjoint(
        bound.name for graph in optimized.walk() for bound in graph.initializers
    )


def _inexact_results(graph: Graph, known: Collection[str]) -> set[str | None]:
    results = set[str | None]()
    for node in nodes_over(graph, known):
        if node.op_type not in _EXACT or (
            node.op_type not in _OF_SHAPES and results.intersection(node.inputs)
        ):
            results.update(filter(None, node.outputs))
    return results
