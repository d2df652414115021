"""The differences between two models, whatever formats they came from."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from fbmodel.api import load
from fbmodel.formats.progress import ProgressMeter
from fbmodel.inspection.changes import Change, changes_between
from fbmodel.inspection.distance import Distance, distance
from fbmodel.inspection.fingerprints import attributes_fingerprint, fingerprints, value_fingerprint
from fbmodel.inspection.plan_comparison import plan_changes
from fbmodel.inspection.summary import Inventory, operator_counts
from fbmodel.inspection.tree import function_name, graphs_by_name, modules_by_path
from fbmodel.inspection.values import plain
from fbmodel.ir.graph import Graph
from fbmodel.ir.literals import encode_literal
from fbmodel.ir.model import Model
from fbmodel.ir.module import EntityType, join_path
from fbmodel.ir.tensor_map import TensorMap
from fbmodel.options import DEFAULT_LIMITS, Limits, Progress
from fbmodel.serializer.dumpable import Dumpable, as_model, is_dumpable
from fbmodel.storage import Source
from fbmodel.storage.in_use import using_files
from fbmodel.wording import counted, size

# The fields of a `DiffResult` that hold a `Change` each.
OTHER_PARTS = ("ties", "graph", "modules", "metadata", "assets", "plans")


class TensorChange(NamedTuple):
    """A `Change` of a tensor. `DiffResult` explains its fields."""

    name: str
    first: str | None
    second: str | None
    differing: int | None = None
    largest_difference: float | None = None
    relative_difference: float | None = None
    nans: tuple[int, int] = (0, 0)
    infinities: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class DiffResult:
    """What differs between two models. It is true if anything does.

    `equal_tensors` counts the tensors that are the same. `tensors`, `graph`, `modules`, `metadata`, `assets`
    and `plans` list the changes, and `ties` the tensors that are tied in one model and not in the other.
    A change has a `name`, and `first` and `second` as text, or None where that model lacks it.

    Where a tensor's shapes agree, its change also has `differing`, a count of elements, and
    `largest_difference`. Its `relative_difference` is the L2 norm of the difference over that of the first
    tensor, among finite values. Each is None if it cannot be measured. Its `nans` and `infinities` are
    pairs of counts, one for each model.
    """

    equal_tensors: int
    tensors: tuple[TensorChange, ...]
    graph: tuple[Change, ...] = ()
    modules: tuple[Change, ...] = ()
    metadata: tuple[Change, ...] = ()
    assets: tuple[Change, ...] = ()
    plans: tuple[Change, ...] = ()
    ties: tuple[Change, ...] = ()

    @property
    def same(self) -> bool:
        """Whether nothing differs."""
        return not any(getattr(self, part) for part in ("tensors", *OTHER_PARTS))

    @property
    def largest_difference(self) -> float | None:
        """The largest gap between two elements of the tensors that differ, or None if none was measured."""
        gaps = (change.largest_difference for change in self.tensors)
        return max((gap for gap in gaps if gap is not None), default=None)

    def __bool__(self) -> bool:
        return not self.same


@using_files
def diff(
    first: Dumpable | Source,
    second: Dumpable | Source,
    *,
    tolerance: float = 0.0,
    tensors_only: bool = False,
    progress: Progress | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> DiffResult:
    """Compare two models, each in memory or in a file of any readable format.

    Tensors are matched by name and compared across dtypes. Elements that are at most `tolerance` apart count
    as equal, but a change of dtype still counts. NaN equals NaN, and is infinitely far from any number.
    GGUF's quantized blocks are dequantized if the extra `[gguf]` is installed, or else compared as bytes.

    Graphs and plans are compared method by method, up to the first node that differs. The order of nodes
    counts, while inner names and source locations do not. `tensors_only` compares nothing but the tensors.
    `progress(done, total)` is told the bytes compared, and `limits` bounds what a file may ask for.
    """
    if not tolerance >= 0:
        raise ValueError(f"tolerance must be a number that is not negative, not {tolerance}")
    sides = [side if is_dumpable(side) else load(side, limits=limits) for side in (first, second)]
    ours, theirs = map(as_model, sides)
    tensors, equal = _compare_tensors(ours.tensors, theirs.tensors, tolerance, progress)
    rest = {} if tensors_only else _compare_the_rest(ours, theirs) | {"plans": list(plan_changes(*sides))}
    return DiffResult(equal, tuple(tensors), **{part: tuple(changes) for part, changes in rest.items()})


def _compare_tensors(
    first: TensorMap, second: TensorMap, tolerance: float, progress: Progress | None
) -> tuple[list[TensorChange], int]:
    """What differs, and how many tensors are the same."""
    ours, theirs = ({name: tensors.info(name) for name in tensors} for tensors in (first, second))
    comparable = {name for name in ours.keys() & theirs.keys() if ours[name].shape == theirs[name].shape}
    meter = ProgressMeter(progress, sum(ours[name].nbytes for name in comparable))
    changes, names = [], ours | theirs
    for name in names:
        before, after = (str(infos[name]) if name in infos else None for infos in (ours, theirs))
        gap = (
            distance(first[name], second[name], tolerance, meter.advance)
            if name in comparable
            else Distance()
        )
        if gap.differing != 0 or before != after:
            changes.append(TensorChange(name, before, after, *gap))
    return changes, len(names) - len(changes)


def _compare_the_rest(first: Model, second: Model) -> dict[str, list[Change]]:
    return {
        "ties": _tie_changes(first, second),
        "graph": list(_graph_changes(first, second)),
        "modules": changes_between(_settings(first), _settings(second), str, str)
        if first.module and second.module
        else [],
        "metadata": changes_between(first.metadata, second.metadata, encode_literal, _shown),
        "assets": changes_between(first.assets, second.assets, bytes, lambda content: size(len(content))),
    }


def _tie_changes(first: Model, second: Model) -> list[Change]:
    """Among the tensors that both have. An empty one has no bytes to share."""
    sides = dict(first.tensors.entries()), dict(second.tensors.entries())
    common = [name for name in sides[0] if all(name in side and all(side[name].shape) for side in sides)]
    ours, theirs = (Inventory((name, side[name]) for name in common) for side in sides)
    owners = ((name, (ours.tied_to(name), theirs.tied_to(name))) for name in common)
    return [
        Change(name, *("not tied" if owner is None else f"tied to {owner:.200}" for owner in pair))
        for name, pair in owners
        if pair[0] != pair[1]
    ]


def _shown(value: Any) -> str:
    text = json.dumps(plain(value), ensure_ascii=False)
    return f"{text} ({value.dtype})" if hasattr(value, "dtype") else text


def _settings(model: Model) -> dict[str, str]:
    """All that the module tree holds besides tensors and graphs."""
    settings = {}
    for path, module in modules_by_path(model.module).items():
        settings[path or "(root)"] = (module.class_name or "module") + (
            "" if module.optimize else ", not optimized"
        )
        for slot in module.slots():
            if slot.entity_type is EntityType.ATTRIBUTE and slot.tensor is None:
                settings[join_path(path, slot.name)] = encode_literal(slot.value).decode()
        for name, method in module.methods.items():
            for taken, given in method.state.items():
                settings[f"{join_path(path, name)} state {taken}"] = given
            for argument, default in method.defaults.items():
                settings[f"{join_path(path, name)} default {argument}"] = value_fingerprint(default)
    return settings


def _graph_changes(first: Model, second: Model) -> Iterator[Change]:
    ours, theirs = graphs_by_name(first), graphs_by_name(second)
    if ours and theirs:
        yield from changes_between(_context(first), _context(second), str, str)
    for name in ours | theirs:
        if name in ours and name in theirs:
            yield from (
                c._replace(name=f"{name}: {c.name}") for c in _method_changes(ours[name], theirs[name])
            )
        else:
            sizes = (
                counted(len(side[name].nodes), "node") if name in side else None for side in (ours, theirs)
            )
            yield Change(name, *sizes)


def _context(model: Model) -> dict[str, str]:
    """What gives a model's nodes their meaning."""
    opsets = {f"opset {domain or 'ai.onnx'}": str(version) for domain, version in model.opset_imports.items()}
    return opsets | {
        f"{function_name(f.domain, f.name, f.overload)}: defaults": attributes_fingerprint(f.defaults)
        for f in model.functions
        if f.defaults
    }


def _method_changes(first: Graph, second: Graph) -> Iterator[Change]:
    yield from changes_between(_signature(first), _signature(second), str, str)
    ours, theirs = operator_counts([first]), operator_counts([second])
    for operator in sorted(ours | theirs):
        if ours[operator] != theirs[operator]:
            yield Change(f"{operator} nodes", str(ours[operator]), str(theirs[operator]))
    for place, (one, other) in enumerate(zip(fingerprints(first), fingerprints(second), strict=False)):
        if one != other:
            yield Change(f"first difference, at node {place}", _node(first, place), _node(second, place))
            return


def _signature(graph: Graph) -> dict[str, str]:
    return {
        f"{role} {place}": f"{value.name} {value.type or '?'}"
        for role, values in (("input", graph.inputs), ("output", graph.outputs))
        for place, value in enumerate(values)
    }


def _node(graph: Graph, place: int) -> str:
    if place == len(graph.nodes):
        return f"return {', '.join(value.name for value in graph.outputs)}"
    return str(graph.nodes[place]._replace(name="", scope="", source_location=""))
