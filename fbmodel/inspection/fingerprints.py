"""What a graph computes, as text that is equal for two graphs whatever their inner names and labels."""

import itertools
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

import xxhash

from fbmodel.inspection.summary import operator_name
from fbmodel.ir.attributes import Attribute
from fbmodel.ir.graph import Graph
from fbmodel.ir.tensors import SparseTensor, info_of, is_tensor, stored_chunks


def fingerprints(graph: Graph) -> list[str]:
    """One for each node in order, and a last one for where the outputs come from."""
    return list(_lines(graph, ChainMap(), itertools.count()))


def attributes_fingerprint(attributes: Mapping[str, Attribute]) -> str:
    return _attributes(attributes, ChainMap(), itertools.count())


def value_fingerprint(value: Any) -> str:
    if isinstance(value, SparseTensor):
        return f"sparse({value_fingerprint(value.values)}, {value_fingerprint(value.indices)}, {value.shape})"
    if not is_tensor(value):
        return repr(value)
    digest = xxhash.xxh3_128()
    for chunk in stored_chunks(value):
        digest.update(chunk.data)
    return f"{info_of(value)}#{digest.hexdigest()}"


def _lines(graph: Graph, outer: ChainMap[str, str], numbers: Iterator[int]) -> Iterator[str]:
    names = outer.new_child({value.name: f"%{next(numbers)}" for value in graph.inputs})
    for bound in graph.initializers:
        source = value_fingerprint(bound.tensor) if bound.slot is None else f"self.{bound.slot}"
        names[bound.name] = names.maps[0].get(bound.name, "") + source
    for node in graph.nodes:
        inputs = [name and names.get(name, name) for name in node.inputs]
        attributes = _attributes(node.attributes, names, numbers)
        names.update({name: f"%{next(numbers)}" for name in node.outputs if name})
        outputs = [name is not None for name in node.outputs]
        yield f"{outputs} = {operator_name(node)}:{node.overload}{inputs} {attributes}"
    yield f"return {[names.get(value.name, value.name) for value in graph.outputs]}"


def _attributes(
    attributes: Mapping[str, Attribute], names: ChainMap[str, str], numbers: Iterator[int]
) -> str:
    def element(value: Any) -> str:
        return (
            "\n".join(_lines(value, names, numbers)) if isinstance(value, Graph) else value_fingerprint(value)
        )

    return " ".join(
        f"{key}={attribute.kind.name}@{attribute.reference}({', '.join(map(element, attribute.elements))})"
        for key, attribute in sorted(attributes.items())
    )
