"""All that a page shows of one model, or of two, as plain data."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from fbmodel.formats.origin import Origin
from fbmodel.formats.progress import ProgressMeter
from fbmodel.inspection.changes import excerpts
from fbmodel.inspection.comparison import OTHER_PARTS, DiffResult, diff
from fbmodel.inspection.facts import describe_plan, facts
from fbmodel.inspection.statistics import Statistics, statistics
from fbmodel.inspection.summary import Inventory, borrowed_names, overview
from fbmodel.inspection.tree import modules_by_path
from fbmodel.inspection.values import finite
from fbmodel.inspection.view.constants import constants_of
from fbmodel.inspection.view.file_sizes import reduced_sizes
from fbmodel.inspection.view.graph_tables import GraphTables
from fbmodel.inspection.view.texts import MOST_TEXT_BYTES, asset_texts, chat_templates, metadata_text
from fbmodel.ir.plan import Use
from fbmodel.ir.stored import extent_among
from fbmodel.ir.tensors import AnyTensor, identity_of, resolve
from fbmodel.options import Progress
from fbmodel.serializer.result import LoadResult
from fbmodel.storage.in_use import using_files

_HISTOGRAM_DIGITS = "0123456789abcdefghijklmnopqrstuvwxyz"

Tensors = Mapping[str, AnyTensor]


@using_files
def content(models: Sequence[LoadResult], *, stats: bool, progress: Progress | None = None) -> dict[str, Any]:
    """Of one model or two. Only `stats` and a comparison read weights."""
    constants = [constants_of(loaded.model) for loaded in models]
    tables = GraphTables(constants)
    described = [
        {"name": name} | _model(loaded, own, tables, stats, progress)
        for name, loaded, own in zip(_names(models), models, constants, strict=True)
    ]
    changes = None
    if len(models) > 1:
        changes = _changes(diff(*models, progress=progress), diff(*constants, tensors_only=True))
    return {"models": described, "changes": changes, "graphs": tables.graphs, "strings": list(tables.strings)}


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
    loaded: LoadResult, constants: Tensors, tables: GraphTables, stats: bool, progress: Progress | None
) -> dict[str, Any]:
    model, origin = loaded.model, loaded.origin
    named = Inventory(model.tensors.entries())
    report, functions = overview(model, origin, named, try_fit=False), tables.functions_of(model)
    shown = Inventory([*named.tensors.items(), *constants.items()]) if constants else named
    borrowed_assets = set(report["base"]["borrowed_assets"] if report["base"] else ())
    texts = dict(asset_texts(model))
    marks = _marks(origin, shown.tensors, constants)
    string_id = tables.string_id
    rows = [
        (name, string_id(str(dtype)), shape, nbytes, shown.tied_to(name), string_id(marks[name]))
        for name, (dtype, shape, nbytes) in shown.infos.items()
    ]
    return {
        "facts": [fact for fact in facts(report) if fact[0] != "size"],
        **{
            key: report[key]
            for key in ("file_bytes", "parameters", "tensor_count", "node_count", "inputs", "outputs")
        },
        "borrowed_bytes": report["base"] and report["base"]["borrowed_bytes"],
        "operators": list(report["operators"].items()),
        "plans": [(plan["method"], *describe_plan(plan)) for plan in report["plans"]],
        "metadata": [(key, metadata_text(model, key)) for key in model.metadata],
        "assets": [
            (name, n, name in borrowed_assets, texts.get(name)) for name, n in report["assets"].items()
        ],
        "chat_templates": list(chat_templates(model)),
        "reduced_sizes": list(reduced_sizes(model, origin, named)),
        "modules": [
            (path, string_id(module.class_name), tables.methods_of(module, functions))
            for path, module in modules_by_path(model.module).items()
        ],
        "functions": [(function.name, tables.add(function.graph, functions)) for function in model.functions],
        "tensors": rows,
        "statistics": _statistics(origin, shown, progress) if stats else None,
    }


def _marks(origin: Origin, tensors: Tensors, constants: Tensors) -> dict[str, str]:
    """For each tensor, the words that the page explains, with spaces between them."""
    borrowed, bases = borrowed_names(origin), origin.files[len(origin.own_files) :]
    borrowed |= {name for name, tensor in constants.items() if extent_among(bases, tensor)}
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
        *(None if n is None else finite(float(f"{n:.9g}")) for n in numbers),
        found.nans,
        found.infinities,
        bars,
    )


def _changes(found: DiffResult, of_constants: DiffResult) -> dict[str, Any]:
    return {
        "tensors": finite(found.tensors + of_constants.tensors),
        "others": [
            (part, [excerpts(change, MOST_TEXT_BYTES) for change in getattr(found, part)])
            for part in OTHER_PARTS
        ],
    }
