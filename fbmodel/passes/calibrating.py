"""Learn what a model's products are given, by running it once on a text or on made-up inputs.

What matters most to rounding, a few columns and tokens with huge numbers, shows on any input. The graph runs
a node at a time, with the matrices read here in slabs, because the engine would copy them all.
"""

import logging
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ExecutionError, ValidationError
from fbmodel.ir.dtypes import DType
from fbmodel.ir.editor import attribute, is_plain, remove_dead_nodes, tensor_of
from fbmodel.ir.graph import Graph, Node, Value
from fbmodel.ir.model import Model
from fbmodel.ir.tensors import AnyTensor, identity_of, info_of, to_array
from fbmodel.ir.types import TensorType
from fbmodel.options import Limits
from fbmodel.passes.chunks import Rows
from fbmodel.passes.error_feedback import Covariance, covariance_of
from fbmodel.passes.flatten import FlatModel, flat_model
from fbmodel.passes.folding import RANDOM, evaluated
from fbmodel.passes.matrices import WEIGHTS, is_lookup, is_product, matrices_of
from fbmodel.passes.prune import needed_graph
from fbmodel.passes.sample_inputs import generate_inputs, length_of, symbols_of

# The later ones are for a model with few positions. Made-up inputs tell no more for being long.
_TEXT_LENGTH, _LENGTHS = 512, (128, 32)
# Tokenizers give the common tokens the low ids.
_COMMON_TOKENS = 8192
_MOST_INPUT_NUMBERS, _MOST_OPERAND_BYTES, _SLAB_NUMBERS = 1 << 26, 128 << 20, 1 << 20
# For all the results that later nodes are yet to read.
_MOST_HELD_BYTES = 512 << 20


def flat_methods(model: Model, limits: Limits) -> Iterator[tuple[FlatModel, Collection[str]]]:
    """Each method of the root that the engine could be given, and the names of its inputs that are state."""
    for name, method in model.module.methods.items() if model.module else ():
        try:
            yield flat_model(model, name, needed_graph(model, name, None, limits)), method.state
        except ValidationError as error:
            logging.getLogger("fbmodel.passes").debug("%s cannot be tried: %s", name, error)


def covariances_of(
    flat: FlatModel, state: Collection[str], wanted: Mapping[object, Rows], text: Sequence[int] = ()
) -> dict[object, Covariance]:
    """By identity, for those of the `wanted` matrices that a run reaches with enough rows."""
    covariances = dict[object, Covariance]()
    for length in (min(len(text), _TEXT_LENGTH), *_LENGTHS) if text else _LENGTHS:
        if missing := wanted.keys() - covariances.keys():
            covariances |= _Trial(flat, wanted, text).run(missing, state, length)
    return covariances


class _Trial:
    def __init__(self, flat: FlatModel, wanted: Mapping[object, Rows], text: Sequence[int]) -> None:
        self._text = text
        self._graph, self._opsets, self._wanted = flat.graph, flat.opsets, wanted
        self._matrices = matrices_of(flat.graph, WEIGHTS)
        self._values = {b.name: t for b in flat.graph.initializers if (t := tensor_of(b)) is not None}
        self._room = _MOST_HELD_BYTES

    def run(self, keys: Collection[object], state: Collection[str], length: int) -> dict[object, Covariance]:
        """A node that cannot be run gives nothing, and nor do those that need it."""
        products = [n for n in self._graph.nodes if is_product(n) and self._key(n.inputs[1]) in keys]
        seen = dict.fromkeys(str(node.inputs[0]) for node in products)
        graph = remove_dead_nodes(self._graph.replace(outputs=map(Value, seen)), keep_pinned=False)
        self._values |= self._inputs(graph, state, length)
        last_readers = {name: node for node in graph.nodes for name in node.inputs}
        covariances = {name: self._covariance(name) for name in seen.keys() & self._values.keys()}
        held = dict[str, int]()
        for node in graph.nodes:
            self._values |= (results := self._results(node))
            held |= (sizes := {name: info_of(result).nbytes for name, result in results.items()})
            self._room -= sum(sizes.values())
            covariances |= {name: self._covariance(name) for name in seen.keys() & results.keys()}
            for name in {*node.inputs, *node.outputs}:
                if name and last_readers.get(name, node) is node:
                    self._values.pop(name, None)
                    self._room += held.pop(name, 0)
        found = ((self._key(node.inputs[1]), covariances.get(str(node.inputs[0]))) for node in products)
        return {k: s for k, s in found if s is not None and len(s.diagonal) == self._wanted[k].columns}

    def _key(self, name: str | None) -> object:
        return identity_of(self._matrices[name].tensor) if name in self._matrices else None

    def _covariance(self, name: str) -> Covariance | None:
        values = to_array(self._values[name])
        is_usable = values.dtype == np.float32 and values.ndim and values.size
        return covariance_of(values.reshape(-1, values.shape[-1])) if is_usable else None

    def _inputs(self, graph: Graph, state: Collection[str], length: int) -> dict[str, NDArray[Any]]:
        """For one text of that length, with no past."""
        shapes = {
            value: value.type.shape
            for value in graph.inputs
            if value.name not in self._values and isinstance(value.type, TensorType)
            if value.type.shape is not None and value.type.dtype is not None
        }
        sizes = dict.fromkeys((symbol for symbol in symbols_of(shapes) if "+" not in symbol), length)
        sizes |= {symbol: 0 for symbol in symbols_of(v for v in shapes if v.name in state) if symbol in sizes}
        sizes |= {shape[0]: 1 for shape in shapes.values() if len(shape) > 1 and shape[0] in sizes}
        if sum(math.prod(length_of(dim, sizes) for dim in s) for s in shapes.values()) > _MOST_INPUT_NUMBERS:
            return {}
        tables = (self._rows(n.inputs[0], 0) for n in graph.nodes if is_lookup(n))
        vocabulary = max((table.shape[0] for table in tables if table), default=2)
        try:
            made = generate_inputs(list(shapes), {}, sizes, 0, min(vocabulary, _COMMON_TOKENS))
        except ExecutionError:
            return {}
        for name, ids in made.items():
            if self._text and name.endswith("input_ids"):
                ids[...] = np.resize(self._text, ids.shape)
        return {name: np.zeros_like(array) if name in state else array for name, array in made.items()}

    def _rows(self, name: str | None, axis: int) -> Rows | None:
        """The matrix of that name, with rows along the name's own `axis`."""
        if (matrix := self._matrices.get(name or "")) is None:
            return None
        wanted = self._wanted.get(identity_of(matrix.tensor))
        return Rows(wanted.tensor if wanted else matrix.tensor, axis ^ matrix.transposed)

    def _results(self, node: Node) -> dict[str, AnyTensor]:
        first, second, *_ = (*node.inputs, None, None)
        if node.subgraphs() or node.op_type in RANDOM or self._matrices.keys() & node.outputs:
            return {}
        if is_lookup(node) and second in self._values and (table := self._rows(first, 0)):
            result = _looked_up(table, to_array(self._values[str(second)]), self._room)
        elif is_product(node) and (matrix := self._rows(second, 1 - bool(attribute(node, "transB", 0)))):
            result = self._product(node, matrix)
        else:
            return self._by_engine(node)
        return {} if result is None else {str(node.outputs[0]): result}

    def _product(self, node: Node, matrix: Rows) -> NDArray[Any] | None:
        names = [name for name in (node.inputs[0], *node.inputs[2:]) if name]
        if not all(name in self._values for name in names) or attribute(node, "transA", 0):
            return None
        x, *terms = (to_array(self._values[name]) for name in names)
        if x.dtype != np.float32 or x.shape[-1:] != (matrix.columns,):
            return None
        if x.nbytes // matrix.columns * matrix.shape[0] > self._room:
            return None
        with np.errstate(all="ignore"):
            rows = x.reshape(-1, matrix.columns)
            y = np.concatenate([rows @ slab.T for slab in matrix.slabs(_SLAB_NUMBERS)], axis=1)
            y *= attribute(node, "alpha", 1)
            try:
                for term in terms:
                    y += attribute(node, "beta", 1) * term
            except (TypeError, ValueError):
                return None
        return y.reshape(*x.shape[:-1], y.shape[1])

    def _by_engine(self, node: Node) -> dict[str, AnyTensor]:
        infos = [
            info_of(self._values[name]) if name in self._values else None for name in node.inputs if name
        ]
        if not all(info and info.dtype.onnx and info.nbytes <= _MOST_OPERAND_BYTES for info in infos):
            return {}
        try:
            results = evaluated(node, self._values, self._opsets, self._room) or {}
        except ValidationError:
            return {}
        # A decoder gives its head only the last token, and we want the head to see them all.
        if results and is_plain(node, "Slice") and (whole := infos[0]) and whole.dtype is DType.FLOAT32:
            [(name, part)] = results.items()
            if len(whole.shape) == 3 and part.shape == (whole.shape[0], 1, whole.shape[2]):
                return {name: self._values[str(node.inputs[0])]}
        return results


def _looked_up(table: Rows, ids: NDArray[Any], most_bytes: int) -> NDArray[Any] | None:
    """Ids that were made up for a larger table wrap around."""
    if ids.dtype.kind != "i" or 4 * ids.size * table.columns > most_bytes:
        return None
    rows, ids, start = np.empty((*ids.shape, table.columns), np.float32), ids % np.int64(table.shape[0]), 0
    for slab in table.slabs(_SLAB_NUMBERS):
        here = (start <= ids) & (ids < start + len(slab))
        rows[here] = slab[ids[here] - start]
        start += len(slab)
    return rows
