"""Share a budget of bits among a model's matrices, by how much an error in each is likely to cost.

Only shapes and graphs decide, so all models of one architecture get the same mix. The factors follow what
rounding each matrix of two Llama models, of 135 million and 1.7 billion weights, did to their answers.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from fbmodel.ir.dtypes import DType
from fbmodel.ir.graph import Graph
from fbmodel.ir.scaled_blocks import BITS
from fbmodel.ir.tensors import identity_of
from fbmodel.passes.matrices import WEIGHTS, is_product, matrices_of
from fbmodel.passes.pieces import Rows

# What each weight adds to the budget, scales included. Narrow models are hurt several times as much.
_BITS, _NARROW_BITS, _NARROW_BELOW = 4.8, 5.9, 1024
_SCALE_BITS = 0.5
_STEPS = ((DType.Q4_0, DType.Q5_0), (DType.Q5_0, DType.Q8_0))

# For each weight, against an ordinary one.
_OF_VALUES, _OF_LONE_READER = 4, 1.5
# For the whole matrix: a head against all other products together, and a table against an average one.
_OF_HEAD, _OF_TABLE = 0.4, 8

_ATTENTION = ("Attention", "GroupQueryAttention", "MultiHeadAttention")
_PASSING_ON = ("Add", "Cast", "Concat", "Expand", "Identity", "Reshape", "Transpose", "Unsqueeze", "Where")
_SOFTMAX = object()


def dtypes_for(matrices: Mapping[object, Rows], graphs: Iterable[Graph]) -> dict[object, DType]:
    """By identity. `graphs` are flat."""
    sizes = {key: math.prod(matrix.shape) for key, matrix in matrices.items()}
    costs = dict.fromkeys(matrices, 1.0)
    for graph in graphs:
        costs |= _costs(graph)
    allowed = (_NARROW_BITS if min(m.shape) < _NARROW_BELOW else _BITS for m in matrices.values())
    spare = sum((bits - 4 - _SCALE_BITS) * size for bits, size in zip(allowed, sizes.values(), strict=True))

    def gain_per_bit(step: tuple[object, DType, DType]) -> float:
        """Each further bit leaves a quarter of the squared error."""
        key, old, new = step
        return costs[key] * (0.25 ** BITS[old] - 0.25 ** BITS[new]) / (BITS[new] - BITS[old])

    dtypes = dict.fromkeys(matrices, DType.Q4_0)
    steps = [(key, old, new) for key in matrices for old, new in _STEPS]
    for key, old, new in sorted(steps, key=gain_per_bit, reverse=True):
        if dtypes[key] is old and (more := (BITS[new] - BITS[old]) * sizes[key]) <= spare:
            dtypes[key], spare = new, spare - more
    return dtypes


def _costs(graph: Graph) -> dict[object, float]:
    """Of an error in one weight of each matrix."""
    matrices = matrices_of(graph, WEIGHTS)
    keys = {name: identity_of(matrix.tensor) for name, matrix in matrices.items()}
    sizes = {keys[name]: math.prod(matrix.tensor.shape) for name, matrix in matrices.items()}
    products = [node for node in graph.nodes if is_product(node) and node.inputs[1] in keys]
    # Each matrix's input, in the order of the graph, and each input's matrices.
    inputs = {keys[str(node.inputs[1])]: node.inputs[0] for node in products}
    readers = defaultdict(list)
    for key, name in inputs.items():
        readers[name].append(sizes[key])
    if len(inputs) < 2:
        return {}
    *body, head = inputs
    total, done, values = sum(sizes[key] for key in body), 0, _values_of_attention(graph, keys)
    costs = {key: _OF_TABLE * total / len(body) / size for key, size in sizes.items()}
    for key in body:
        place = (done + sizes[key] / 2) / total
        done += sizes[key]
        # Later layers absorb the errors of earlier ones, except those of the very first.
        cost = 1 + 8 * math.exp((place - 1) / 0.03) + 1.2 * math.exp(-place / 0.08)
        # Keys and values that several heads share are small beside the queries, and matter as much.
        beside = readers[inputs[key]]
        cost *= max(beside) / sizes[key] if len(beside) > 1 else _OF_LONE_READER
        costs[key] = cost * (_OF_VALUES if key in values else 1)
    return costs | {head: _OF_HEAD * sum(costs[key] * sizes[key] for key in body) / sizes[head]}


def _values_of_attention(graph: Graph, keys: Mapping[str, object]) -> set[object]:
    makers, found = dict[str | None, object](), set[object]()
    for node in graph.nodes:
        made = [makers.get(name) for name in node.inputs]
        if is_product(node) and node.inputs[1] in keys:
            makers[node.outputs[0]] = keys[node.inputs[1]]
        elif node.op_type == "Softmax":
            makers[node.outputs[0]] = _SOFTMAX
        elif node.op_type in _PASSING_ON:
            makers[node.outputs[0]] = next((maker for maker in made if maker is not None), None)
        elif node.op_type in _ATTENTION:
            found.update(made[2:3])
        elif is_product(node) and made[0] is _SOFTMAX:
            found.add(made[1])
    return found
