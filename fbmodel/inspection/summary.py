"""Everything that `inspect` tells of a model. No weight is read."""

import fnmatch
import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from fbmodel.formats.codec import Borrowing
from fbmodel.formats.origin import Origin
from fbmodel.inspection.plan_summary import summarize_plans
from fbmodel.inspection.tree import module_tree
from fbmodel.inspection.values import plain
from fbmodel.ir.graph import ONNX_DOMAINS, Graph, Node, Value
from fbmodel.ir.model import Model, top_graphs
from fbmodel.ir.tensors import AnyTensor, TensorInfo, identity_of, info_of
from fbmodel.runtime.kernels.library import chosen_path, why_absent

# A larger value lies outside an .fbm's index, and would cost a remote file a request.
_INLINE_METADATA_BYTES = 1024


class Inventory:
    """Tensors by name, with their types. A name's owner is the first of those that are tied to it."""

    def __init__(self, entries: Iterable[tuple[str, AnyTensor]]) -> None:
        self.tensors = dict(entries)
        self.infos = {name: info_of(tensor) for name, tensor in self.tensors.items()}
        self.names_by_identity: dict[object, str] = {}
        self.owners = {
            name: self.names_by_identity.setdefault(identity_of(tensor), name)
            for name, tensor in self.tensors.items()
        }

    def tied_to(self, name: str) -> str | None:
        return None if self.owners[name] == name else self.owners[name]


def summarize(model: Model, origin: Origin, patterns: Sequence[str], *, whole_values: bool) -> dict[str, Any]:
    """The `overview`, with modules, tensors and metadata. `patterns` narrows the list of tensors."""
    held, metadata, borrowed = Inventory(model.tensors.entries()), model.metadata, borrowed_names(origin)
    large = {
        key: n
        for key in metadata
        if not whole_values and (n := metadata.nbytes(key)) > _INLINE_METADATA_BYTES
    }
    return overview(model, origin, held, try_fit=True) | {
        "modules": module_tree(model.module, held.infos),
        "tensors": [
            _tensor(name, info) | {"tied_to": held.tied_to(name), "borrowed": name in borrowed}
            for name, info in held.infos.items()
            if _matches(name, patterns)
        ],
        "metadata": {key: plain(metadata[key]) for key in metadata if key not in large},
        "large_metadata": large,
    }


def overview(model: Model, origin: Origin, held: Inventory, *, try_fit: bool) -> dict[str, Any]:
    """`held` is of the model's tensors. `try_fit` adds how it would run here, and may load the engine."""
    stored = [held.infos[name] for name in held.names_by_identity.values()]
    operators = operator_counts(top_graphs(model))
    graph, base = model.graph, origin.contents.base
    return {
        "format": origin.format.value,
        "version": origin.found.version,
        "content_hash": origin.content_hash(),
        "file_bytes": _file_bytes(model, origin),
        "base": base and _base(base),
        "unsafe_names": list(dict.fromkeys(origin.contents.hazards())),
        "producer": f"{model.info.producer_name} {model.info.producer_version}".strip() or None,
        "tensor_count": len(held.infos),
        "tied_count": len(held.infos) - len(stored),
        "parameters": sum(math.prod(info.shape) for info in stored),
        "tensor_bytes": sum(info.nbytes for info in stored),
        "dtypes": _bytes_by_dtype(stored),
        "node_count": operators.total(),
        "opsets": {domain or "ai.onnx": version for domain, version in model.opset_imports.items()},
        "functions": [function.name for function in model.functions],
        "inputs": [_value(value) for value in graph.inputs] if graph else [],
        "outputs": [_value(value) for value in graph.outputs] if graph else [],
        "operators": dict(operators.most_common()),
        "assets": {name: model.assets.nbytes(name) for name in model.assets},
        "kernel": _kernel() if try_fit and operators else None,
        "plans": summarize_plans(origin, held.names_by_identity, try_fit=try_fit),
    }


def _file_bytes(model: Model, origin: Origin) -> int:
    """A folder's assets are files of their own. A pipeline's index is both an asset and the source."""
    assets = (name for name in origin.asset_files if name != os.path.basename(origin.source.name))
    return sum({file.place: file.size for file in origin.own_files}.values()) + sum(
        map(model.assets.nbytes, assets)
    )


def _kernel() -> dict[str, str | None]:
    path = chosen_path()
    return {"path": path, "reason": None if path else why_absent()}


def borrowed_names(origin: Origin) -> set[str]:
    return set(origin.contents.base.names("names") if origin.contents.base else ())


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


def _tensor(name: str, info: TensorInfo) -> dict[str, Any]:
    return {"name": name, "dtype": str(info.dtype), "shape": info.shape, "bytes": info.nbytes}


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return not patterns or any(pattern in name or fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
