"""Everything that `inspect` tells of a model. No weight is read."""

import fnmatch
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fbmodel.formats.codec import Borrowing
from fbmodel.formats.origin import Origin
from fbmodel.inspection.plan_summary import summarize_plans
from fbmodel.inspection.tree import module_tree
from fbmodel.inspection.values import plain
from fbmodel.ir.graph import ONNX_DOMAINS, Graph, Node, Value
from fbmodel.ir.model import Model, top_graphs
from fbmodel.ir.tensors import AnyTensor, TensorInfo, identity_of, info_of

# A larger value lies outside an .fbm's index, and would cost a remote file a request.
_INLINE_METADATA_BYTES = 1024


def summarize(
    model: Model, origin: Origin, patterns: Sequence[str], *, whole_values: bool, try_fit: bool = True
) -> dict[str, Any]:
    """`patterns` narrows the list of tensors, and nothing else."""
    entries = dict(model.tensors.entries())
    infos = {name: info_of(tensor) for name, tensor in entries.items()}
    first_names: dict[object, str] = {}
    owners = owners_of(entries, first_names)
    stored = [infos[name] for name in first_names.values()]
    operators = operator_counts(top_graphs(model))
    graph, metadata, base = model.graph, model.metadata, origin.contents.base
    borrowed = set(base.names("names") if base else ())
    large = {
        key: n
        for key in metadata
        if not whole_values and (n := metadata.nbytes(key)) > _INLINE_METADATA_BYTES
    }
    return {
        "format": origin.format.value,
        "version": origin.found.version,
        "content_hash": origin.content_hash(),
        "file_bytes": sum({file.name: file.size for file in origin.files}.values())
        - (base.source.size if base else 0),
        "base": base and _base(base),
        "producer": f"{model.info.producer_name} {model.info.producer_version}".strip() or None,
        "tensor_count": len(infos),
        "tied_count": len(infos) - len(stored),
        "parameters": sum(math.prod(info.shape) for info in stored),
        "tensor_bytes": sum(info.nbytes for info in stored),
        "dtypes": _bytes_by_dtype(stored),
        "node_count": operators.total(),
        "opsets": {domain or "ai.onnx": version for domain, version in model.opset_imports.items()},
        "functions": [function.name for function in model.functions],
        "inputs": [_value(value) for value in graph.inputs] if graph else [],
        "outputs": [_value(value) for value in graph.outputs] if graph else [],
        "operators": dict(operators.most_common()),
        "modules": module_tree(model.module, infos),
        "tensors": [
            _tensor(name, info, owners[name]) | {"borrowed": name in borrowed}
            for name, info in infos.items()
            if _matches(name, patterns)
        ],
        "metadata": {key: plain(metadata[key]) for key in metadata if key not in large},
        "large_metadata": large,
        "assets": {name: model.assets.nbytes(name) for name in model.assets},
        "plans": summarize_plans(origin, first_names, try_fit=try_fit),
    }


def owners_of(
    tensors: Mapping[str, AnyTensor], first_names: dict[object, str] | None = None
) -> dict[str, str]:
    """For each name, the first of those that are tied to it. `first_names` gains these, by `identity_of`."""
    known = {} if first_names is None else first_names
    return {name: known.setdefault(identity_of(tensor), name) for name, tensor in tensors.items()}


def operator_counts(graphs: Iterable[Graph]) -> Counter[str]:
    return Counter(operator_name(node) for top in graphs for graph in top.walk() for node in graph.nodes)


def operator_name(node: Node) -> str:
    return node.op_type if node.domain in ONNX_DOMAINS else f"{node.domain}.{node.op_type}"


def _base(base: Borrowing) -> dict[str, Any]:
    return {
        "path": base.path,
        "content_hash": base.content_hash(),
        "borrowed_bytes": sum(extent.size for extent in base.extents()),
        "borrowed_tensors": len(base.names("names")),
        "borrowed_assets": base.names("assets"),
    }


def _bytes_by_dtype(infos: Iterable[TensorInfo]) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for info in infos:
        totals[str(info.dtype)] += info.nbytes
    return dict(totals.most_common())


def _value(value: Value) -> dict[str, Any]:
    return {"name": value.name, "type": value.type and str(value.type)}


def _tensor(name: str, info: TensorInfo, owner: str) -> dict[str, Any]:
    tied_to = None if owner == name else owner
    return {
        "name": name,
        "dtype": str(info.dtype),
        "shape": info.shape,
        "bytes": info.nbytes,
        "tied_to": tied_to,
    }


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return not patterns or any(pattern in name or fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
