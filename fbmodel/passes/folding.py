"""Replace nodes whose inputs are all constants with their results, as ONNX Runtime computes them."""

import math
from collections.abc import Iterable, Iterator, Mapping

from fbmodel.interop.engine import CPU, confined_options, open_session
from fbmodel.interop.engine_types import is_plain_tensor, type_from_engine
from fbmodel.ir.attributes import AttributeKind
from fbmodel.ir.editor import GraphEditor, constants_of
from fbmodel.ir.graph import ONNX_DOMAINS, Graph, Initializer, Node, Value
from fbmodel.ir.tensor_type import TensorType
from fbmodel.ir.tensors import AnyTensor, as_tensor, info_of

RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
# Random results differ on each run, and an engine needs to see DequantizeLinear to use integer arithmetic.
_NEVER_FOLDED = RANDOM | {"DequantizeLinear", "Dropout"}
# Folding may grow a file by this much for one node, so that a filled or expanded tensor stays a recipe.
_MOST_GROWTH_BYTES = 1 << 16


def constant_value(node: Node) -> AnyTensor | None:
    """The dense tensor that a Constant node holds. None for any other node."""
    if node.op_type != "Constant" or node.domain not in ONNX_DOMAINS:
        return None
    value = node.attributes.get("value")
    return value.value if value and value.kind == AttributeKind.TENSOR and not value.reference else None


def nodes_over(graph: Graph, known: Iterable[str] = ()) -> Iterator[Node]:
    """The nodes that need nothing but constants, `known` names and earlier such nodes."""
    names = {None, *known}
    for nested in graph.walk():
        names.update(constants_of(nested))
        for node in nested.nodes:
            if names.issuperset(node.inputs) and _can_be_folded(node):
                names.update(node.outputs)
                yield node


def _can_be_folded(node: Node) -> bool:
    return node.op_type not in _NEVER_FOLDED and not node.pinned and not node.subgraphs()


def fold_constants(
    graph: Graph, opsets: Mapping[str, int], outer: Mapping[str, AnyTensor] | None = None
) -> Graph:
    """The graph must have no shadowed names."""
    constants = {**(outer or {}), **constants_of(graph)}
    editor, outputs = GraphEditor(graph), {value.name for value in graph.outputs}

    def folded(node: Node) -> Node | None:
        names = {name for name in node.inputs if name is not None}
        is_foldable = node.domain in ONNX_DOMAINS and names <= constants.keys() and _can_be_folded(node)
        if is_foldable and outputs.isdisjoint(node.outputs):
            most_bytes = sum(info_of(constants[name]).nbytes for name in names) + _MOST_GROWTH_BYTES
            if (results := evaluated(node, constants, opsets, most_bytes)) is not None:
                constants.update(results)
                editor.initializers += [Initializer(name, tensor) for name, tensor in results.items()]
                return None
        return node if node.pinned else node.map_subgraphs(lambda g: fold_constants(g, opsets, constants))

    return editor.rewrite(folded)


def evaluated(
    node: Node, constants: Mapping[str, AnyTensor], opsets: Mapping[str, int], most_bytes: int
) -> dict[str, AnyTensor] | None:
    """Its results by name. None if the engine cannot run it alone, or if they take over `most_bytes`."""
    names = [name for name in node.outputs if name is not None]
    if (value := constant_value(node)) is not None:
        return dict.fromkeys(names, value)
    from fbmodel.interop.onnx_writer import for_engine  # A save imports this file too, and never needs it.

    inputs = {name: constants[name] for name in node.inputs if name is not None}
    initializers = [Initializer(name, tensor) for name, tensor in inputs.items()]
    alone = Graph([], map(Value, names), [node], initializers=initializers, name="fold")
    serialized = for_engine(alone, opsets).graph
    options = confined_options(rewrite=False, threads=1)
    try:
        session = open_session(serialized, options, [CPU])
        types = [type_from_engine(output) for output in session.get_outputs()]
        # The engine hands some of the types that numpy lacks back as plain bytes.
        if not all(map(is_plain_tensor, types)) or sum(map(_foreseen_bytes, types)) > most_bytes:
            return None
        results = session.run(names, {})
    except Exception:  # The engine's errors share no base class. The node stays, and fails when compiled.
        return None
    if sum(result.nbytes for result in results) > most_bytes:
        return None
    return dict(zip(names, map(as_tensor, results), strict=True))


def _foreseen_bytes(of: TensorType | None) -> int:
    """The inputs are constants, so the engine knows most sizes before it runs the node."""
    if of is None or of.dtype is None:
        return 0
    return math.prod(dim for dim in of.shape or () if isinstance(dim, int)) * of.dtype.numpy.itemsize
