"""Share a budget of bits among a model's matrices, by how much an error in each is likely to cost.

Only shapes and graphs decide, so all models of one architecture get the same mix. The factors follow what
rounding each matrix of two Llama models, of 135 million and 1.7 billion weights, did to their answers.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from fbmodel.ir.dtypes import DType
from fbmodel.ir.graph import Graph
from fbmodel.ir.tensors import identity_of
from fbmodel.passes.chunks import Rows
from fbmodel.passes.matrices import WEIGHTS, is_product, matrices_of

# What each weight adds to the budget, scales included. Narrow models are hurt several times as much.
_BITS, _NARROW_BITS, _NARROW_BELOW = 4.92, 6.0, 1024
# A fifth bit buys the most accuracy, but in Q5_0 is slower to decode than eight. So much is set aside for it.
_NARROW_FIFTH_BITS = 0.3

# An error in one weight, against one in an ordinary matrix.
_OF_VALUES, _OF_ATTENDED, _OF_LONE_READER = 4, 2.5, 1.5
# The errors of a whole table, against those of an average matrix.
_OF_TABLE = 8

_ATTENTION = ("Attention", "GroupQueryAttention", "MultiHeadAttention")
_PASSING_ON = ("Add", "Cast", "Concat", "Expand", "Identity", "Reshape", "Transpose", "Unsqueeze", "Where")
_SOFTMAX = object()


def dtypes_for(matrices: Mapping[object, Rows], graphs: Iterable[Graph]) -> dict[object, DType]:
    """By identity. `graphs` are flat."""
    sizes = {key: math.prod(matrix.shape) for key, matrix in matrices.items()}
    costs = dict.fromkeys(matrices, 1.0)
    for graph in graphs:
        costs |= _costs(graph)
    narrow = sum(sizes[key] for key, matrix in matrices.items() if min(matrix.shape) < _NARROW_BELOW)
    spare = (_BITS - _bits(DType.Q4_0)) * sum(sizes.values()) + (_NARROW_BITS - _BITS) * narrow
    # The K-quants have a third less error in as many bits, where a row is made of whole blocks.
    dtypes = {
        key: DType.Q4_0 if matrix.columns % DType.Q4_K.block_size else DType.Q4_K
        for key, matrix in matrices.items()
    }

    def widen(key: object, dtype: DType, set_aside: float = 0) -> None:
        nonlocal spare
        if 0 < (more := (_bits(dtype) - _bits(dtypes[key])) * sizes[key]) <= spare - set_aside:
            dtypes[key], spare = dtype, spare - more

    costliest = sorted(matrices, key=costs.__getitem__, reverse=True)
    for key in costliest:
        if dtypes[key] is DType.Q4_0:
            widen(key, DType.Q8_0, _NARROW_FIFTH_BITS * narrow)
        widen(key, DType.Q5_K if dtypes[key] is DType.Q4_K else DType.Q5_0)
    for key in costliest:
        widen(key, DType.Q8_0)
    return dtypes


def _bits(dtype: DType) -> float:
    return dtype.block_bits / dtype.block_size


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
    has_attended = False
    for key in body:
        place = (done + sizes[key] / 2) / total
        done += sizes[key]
        # Later layers absorb the errors of earlier ones, except those of the very first.
        cost = 1 + 8 * math.exp((place - 1) / 0.03) + 1.2 * math.exp(-place / 0.08)
        # Keys and values that several heads share are small beside the queries, and matter as much.
        if len(beside := readers[inputs[key]]) > 1:
            cost *= max(beside) / sizes[key]
        else:
            cost *= _OF_ATTENDED if has_attended else _OF_LONE_READER
        has_attended = key in values or (has_attended and len(beside) > 1)
        costs[key] = cost * (_OF_VALUES if key in values else 1)
    # The head alone can cost almost half as much as all the others.
    return costs | {head: math.inf}


def _values_of_attention(graph: Graph, keys: Mapping[str, object]) -> set[object]:
    makers, found = dict[str | None, object](), set[object]()
    for node in graph.nodes:
        made = [makers.get(name) for name in node.inputs]
        if is_product(node) and node.inputs[1] in keys:
            makers[node.outputs[0]] = keys[str(node.inputs[1])]
        elif node.op_type == "Softmax":
            makers[node.outputs[0]] = _SOFTMAX
        elif node.op_type in _PASSING_ON:
            makers[node.outputs[0]] = next((maker for maker in made if maker is not None), None)
        elif node.op_type in _ATTENTION:
            found.update(made[2:3])
        elif is_product(node) and made[0] is _SOFTMAX:
            found.add(made[1])
    return found
