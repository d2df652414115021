"""All that a page shows of one model, or of two, as plain data."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from fbmodel.formats.origin import Origin
from fbmodel.formats.progress import Meter
from fbmodel.inspection.comparison import DiffResult, diff
from fbmodel.inspection.facts import facts, plan_words
from fbmodel.inspection.statistics import Statistics, statistics
from fbmodel.inspection.summary import summarize
from fbmodel.inspection.tree import modules_by_path
from fbmodel.inspection.values import finite, plain
from fbmodel.inspection.view.drawings import Drawings
from fbmodel.ir.model import Model
from fbmodel.ir.plan import Use
from fbmodel.ir.tensors import identity_of
from fbmodel.options import Progress
from fbmodel.serializer.result import LoadResult
from fbmodel.storage.urls import without_credentials
from fbmodel.wording import size

_FETCHED_VALUE_BYTES = 64 << 10
_VALUE_CHARACTERS = 8000
_HISTOGRAM_DIGITS = "0123456789abcdefghijklmnopqrstuvwxyz"


def content(models: Sequence[LoadResult], *, stats: bool, progress: Progress | None = None) -> dict[str, Any]:
    """Of one model or two. Only `stats` and a comparison read weights."""
    drawings = Drawings()
    described = [
        _model(name, *loaded._state(), drawings, stats, progress)
        for name, loaded in zip(_names(models), models, strict=True)
    ]
    found = diff(models[0], models[1], progress=progress) if len(models) > 1 else None
    return {
        "models": described,
        "changes": None if found is None else _changes(found),
        "graphs": drawings.graphs,
        "words": list(drawings.words),
    }


def _names(models: Sequence[LoadResult]) -> list[str]:
    """As little of their places as tells them apart, since a page gets passed around."""
    origins = [loaded._state()[1] for loaded in models]
    places = [PurePath(without_credentials(origin.folder or origin.source.place)).parts for origin in origins]
    lengths = (
        n for n in range(1, max(map(len, places))) if len({parts[-n:] for parts in places}) == len(places)
    )
    length = next(lengths, 1)
    return ["/".join(parts[-length:]) for parts in places]


def _model(
    name: str, model: Model, origin: Origin, drawings: Drawings, stats: bool, progress: Progress | None
) -> dict[str, Any]:
    report = summarize(model, origin, (), whole_values=False, try_fit=False)
    tensors, word, planned = report["tensors"], drawings.word, _planned(model, origin)
    functions = drawings.functions_of(model)
    borrowed_assets = set(report["base"]["borrowed_assets"] if report["base"] else ())
    return {
        "name": name,
        "facts": [fact for fact in facts(report) if fact[0] != "size"],
        **{key: report[key] for key in ("file_bytes", "parameters", "node_count", "inputs", "outputs")},
        "operators": list(report["operators"].items()),
        "plans": [(plan["method"], *plan_words(plan)) for plan in report["plans"]],
        "metadata": [(key, _value(model, key)) for key in model.metadata],
        "assets": [(asset, nbytes, asset in borrowed_assets) for asset, nbytes in report["assets"].items()],
        "modules": [
            (path, word(module.class_name), drawings.methods_of(module, functions))
            for path, module in modules_by_path(model.module).items()
        ],
        "functions": [
            (function.name, drawings.add(function.graph, functions)) for function in model.functions
        ],
        "tensors": [
            (
                t["name"],
                word(t["dtype"]),
                t["shape"],
                t["bytes"],
                t["tied_to"],
                t["borrowed"] + 0,
                planned.get(t["name"], 0),
            )
            for t in tensors
        ],
        "statistics": list(_statistics(model, origin, tensors, progress)) if stats else None,
    }


def _planned(model: Model, origin: Origin) -> dict[str, int]:
    """1 for a tensor that plans read where it lies, and 2 for one that the engine copies at each start."""
    uses: dict[object, int] = {}
    plans = origin.contents.plans(None)
    for weight in (weight for plan in plans for weight in plan.weights):
        key = identity_of(weight.tensor)
        uses[key] = max(uses.get(key, 1), 2 if weight.use is Use.PACKED else 1)
    return (
        {name: uses.get(identity_of(tensor), 0) for name, tensor in model.tensors.entries()} if uses else {}
    )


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


def _statistics(
    model: Model, origin: Origin, tensors: Sequence[Mapping[str, Any]], progress: Progress | None
) -> Iterator[Any]:
    own = [tensor for tensor in tensors if tensor["tied_to"] is None]
    meter, found = Meter(progress, sum(tensor["bytes"] for tensor in own)), {}
    with origin.reading_ahead(lambda: (model.tensors.entry(tensor["name"]) for tensor in own)):
        for tensor in own:
            found[tensor["name"]] = _compact(statistics(model.tensors[tensor["name"]]))
            meter.advance(tensor["bytes"])
    return (found[tensor["name"] if tensor["tied_to"] is None else tensor["tied_to"]] for tensor in tensors)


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


def _changes(found: DiffResult) -> dict[str, Any]:
    parts = ("graph", "modules", "metadata", "assets", "plans")
    return {
        "tensors": [(*change[:-1], finite(change.largest_difference)) for change in found.tensors],
        "others": [(part, getattr(found, part)) for part in parts],
    }
