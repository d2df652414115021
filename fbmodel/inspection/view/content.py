"""All that a page shows of one model, or of two, as plain data."""

import json
from collections.abc import Container, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from fbmodel.formats.origin import Origin
from fbmodel.formats.progress import ProgressMeter
from fbmodel.inspection.comparison import DiffResult, diff
from fbmodel.inspection.facts import facts, plan_words
from fbmodel.inspection.statistics import Statistics, statistics
from fbmodel.inspection.summary import Inventory, borrowed_names, overview
from fbmodel.inspection.tree import modules_by_path
from fbmodel.inspection.values import finite, plain
from fbmodel.inspection.view.constants import constants_of
from fbmodel.inspection.view.drawings import Drawings
from fbmodel.ir.model import Model
from fbmodel.ir.plan import Use
from fbmodel.ir.tensors import AnyTensor, identity_of, resolve
from fbmodel.options import Progress
from fbmodel.serializer.result import LoadResult
from fbmodel.storage.in_use import using_files
from fbmodel.wording import size

_FETCHED_VALUE_BYTES = 64 << 10
_VALUE_CHARACTERS = 8000
_HISTOGRAM_DIGITS = "0123456789abcdefghijklmnopqrstuvwxyz"


@using_files
def content(models: Sequence[LoadResult], *, stats: bool, progress: Progress | None = None) -> dict[str, Any]:
    """Of one model or two. Only `stats` and a comparison read weights."""
    constants = [constants_of(loaded.model) for loaded in models]
    drawings = Drawings(constants)
    described = [
        {"name": name} | _model(loaded.model, loaded.origin, own, drawings, stats, progress)
        for name, loaded, own in zip(_names(models), models, constants, strict=True)
    ]
    changes = None
    if len(models) > 1:
        changes = _changes(diff(*models, progress=progress), diff(*constants, tensors_only=True))
    return {"models": described, "changes": changes, "graphs": drawings.graphs, "words": list(drawings.words)}


def _names(models: Sequence[LoadResult]) -> list[str]:
    """As little of their places as tells them apart, since a page gets passed around."""
    origins = [loaded.origin for loaded in models]
    places = [PurePath(origin.folder or origin.source.path or origin.source.name).parts for origin in origins]
    lengths = (
        n for n in range(1, max(map(len, places))) if len({parts[-n:] for parts in places}) == len(places)
    )
    length = next(lengths, 1)
    return ["/".join(parts[-length:]) for parts in places]


def _model(
    model: Model,
    origin: Origin,
    constants: Mapping[str, AnyTensor],
    drawings: Drawings,
    stats: bool,
    progress: Progress | None,
) -> dict[str, Any]:
    named = Inventory(model.tensors.entries())
    report, functions = overview(model, origin, named, try_fit=False), drawings.functions_of(model)
    shown = Inventory([*named.tensors.items(), *constants.items()]) if constants else named
    borrowed_assets = set(report["base"]["borrowed_assets"] if report["base"] else ())
    marks = _marks(origin, shown.tensors, constants)
    rows = [
        (name, drawings.word(str(dtype)), shape, nbytes, shown.tied_to(name), drawings.word(marks[name]))
        for name, (dtype, shape, nbytes) in shown.infos.items()
    ]
    return {
        "facts": [fact for fact in facts(report) if fact[0] != "size"],
        **{
            key: report[key]
            for key in ("file_bytes", "parameters", "tensor_count", "node_count", "inputs", "outputs")
        },
        "operators": list(report["operators"].items()),
        "plans": [(plan["method"], *plan_words(plan)) for plan in report["plans"]],
        "metadata": [(key, _value(model, key)) for key in model.metadata],
        "assets": [(asset, nbytes, asset in borrowed_assets) for asset, nbytes in report["assets"].items()],
        "modules": [
            (path, drawings.word(module.class_name), drawings.methods_of(module, functions))
            for path, module in modules_by_path(model.module).items()
        ],
        "functions": [
            (function.name, drawings.add(function.graph, functions)) for function in model.functions
        ],
        "tensors": rows,
        "statistics": _statistics(origin, shown, progress) if stats else None,
    }


def _marks(origin: Origin, tensors: Mapping[str, AnyTensor], constants: Container[str]) -> dict[str, str]:
    """For each tensor, the words that the page explains, with spaces between them."""
    borrowed = borrowed_names(origin)
    uses: dict[object, str] = {}
    for weight in (weight for plan in origin.contents.plans(None) for weight in plan.weights):
        if uses.get(key := identity_of(weight.tensor)) != "packed":
            uses[key] = "packed" if weight.use is Use.PACKED else "prepared"
    return {
        name: "constant " * (name in constants)
        + "borrowed " * (name in borrowed)
        + (uses.get(identity_of(tensor), "") if uses else "")
        for name, tensor in tensors.items()
    }


def _value(model: Model, key: str) -> str:
    if (nbytes := model.metadata.nbytes(key)) > _FETCHED_VALUE_BYTES:
        return f"({size(nbytes)}, not shown)"
    value = model.metadata[key]
    text = (
        str(value) if isinstance(value, str | np.floating) else json.dumps(plain(value), ensure_ascii=False)
    )
    return (
        text if len(text) <= _VALUE_CHARACTERS else f"{text[:_VALUE_CHARACTERS]}... ({size(nbytes)} in all)"
    )


def _statistics(origin: Origin, held: Inventory, progress: Progress | None) -> list[Any]:
    own = {name: held.tensors[name] for name in held.owners.values()}
    meter, found = ProgressMeter(progress, sum(held.infos[name].nbytes for name in own)), {}
    with origin.reading_ahead(own.values):
        for name, tensor in own.items():
            found[name] = _compact(statistics(resolve(tensor)))
            meter.advance(held.infos[name].nbytes)
    return [found[owner] for owner in held.owners.values()]


def _compact(found: Statistics | str) -> Any:
    if isinstance(found, str):
        return found
    # Square roots, and a digit for any bin that is not empty, so that outliers show.
    tallest, top = max(found.histogram, default=0) or 1, len(_HISTOGRAM_DIGITS) - 1
    bars = "".join(_HISTOGRAM_DIGITS[max(round(top * (n / tallest) ** 0.5), n > 0)] for n in found.histogram)
    numbers = (found.least, found.greatest, found.mean, found.deviation)
    return (
        *(None if n is None else finite(float(f"{n:.6g}")) for n in numbers),
        found.nans,
        found.infinities,
        bars,
    )


def _changes(found: DiffResult, of_constants: DiffResult) -> dict[str, Any]:
    parts = ("graph", "modules", "metadata", "assets", "plans")
    return {
        "tensors": [
            (*change[:-1], finite(change.largest_difference))
            for change in found.tensors + of_constants.tensors
        ],
        "others": [(part, getattr(found, part)) for part in parts],
    }
