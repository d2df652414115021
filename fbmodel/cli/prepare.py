"""`fbmodel prepare`."""

import os
import time
from collections.abc import Iterator
from typing import Any

import click

from fbmodel.cli.arguments import limits_option, repeatable
from fbmodel.cli.credentials import concealed
from fbmodel.cli.failures import exit_code, message, print_error
from fbmodel.cli.output import LOCATION, Styled, json_option, print_json, print_line, progress_bar
from fbmodel.errors import FbmodelError
from fbmodel.formats.origin import Origin
from fbmodel.ir.model import Model
from fbmodel.options import GraphLoadConfig, Limits
from fbmodel.runtime.compiling import compile_ahead
from fbmodel.runtime.request import CompileRequest
from fbmodel.serializer.opening import open_model
from fbmodel.serving.served import FORWARD
from fbmodel.serving.store import SUFFIX, ModelStore
from fbmodel.storage import cache
from fbmodel.storage.cache_space import limit
from fbmodel.wording import size


@click.command("prepare")
@click.argument("models", nargs=-1, required=True, type=LOCATION)
@click.option("--method", metavar="PATH", help="The method.  [default: forward, or else all of the root's]")
@repeatable("--output", "outputs", "NAME", "Prepare just this output.")
@limits_option
@json_option
def command(
    models: tuple[str, ...], method: str | None, outputs: tuple[str, ...], limits: Limits, as_json: bool
) -> None:
    """Save plans for MODELS in the cache, so that all workers on this machine start sooner.

    The files stay as they are. To make one that holds its own plans, use `fbmodel convert --prepare`.
    A folder of .fbm files stands for every model that `fbmodel serve` would find in it.

    It goes on after a failure, and exits with the code of the first. JSON is a list, with the path and status
    ("prepared", "up to date" or "failed") of each method. A failure has error. The others have method, bytes,
    seconds and entry, which is the path in the cache, or null if the file needs none.
    """
    reports, failures = [], []
    for location in _expanded(models):
        try:
            with progress_bar(f"Preparing {location}", measured=False):
                made = _prepare(location, method, outputs, limits)
        except (FbmodelError, OSError) as error:
            failures.append(error)
            made = [{"status": "failed", "error": message(error)}]
            is_named = concealed(location) in message(error)
            print_error(message(error) if is_named else f"{location}: {message(error)}")
        else:
            for report in [] if as_json else made:
                which = f", {report['method']}" if len(made) > 1 else ""
                print_line(Styled(location, "bold"), f"{which}: {_outcome(report)}")
        reports += [{"path": location} | report for report in made]
    if as_json:
        print_json(reports)
    if failures:
        raise click.exceptions.Exit(exit_code(failures[0]))
    if any(report["entry"] and not os.path.exists(report["entry"]) for report in reports):
        raise cache.CacheError(
            f"these models do not all fit in the cache; raise FBMODEL_CACHE_LIMIT from {size(limit())}"
        )


def _outcome(report: dict[str, Any]) -> str:
    if report["entry"] is None:
        return "has a plan that fits, and needs no cache"
    done = f"prepared in {report['seconds']:.1f} s" if report["status"] == "prepared" else "up to date"
    return f"{done}, {size(report['bytes'])} in the cache"


def _expanded(models: tuple[str, ...]) -> Iterator[str]:
    for location in models:
        names = ModelStore(location).names() if os.path.isdir(location) else []
        yield from [os.path.join(location, name + SUFFIX) for name in names] or [location]


def _prepare(
    location: str, method: str | None, outputs: tuple[str, ...], limits: Limits
) -> list[dict[str, Any]]:
    """An encoder and a decoder have no `forward`. With outputs, it is the methods that have those."""
    model, origin = open_model(location, None, GraphLoadConfig(limits=limits))
    methods = [FORWARD if method is None else method]
    if method is None and model.module and FORWARD not in (own := model.module.methods):
        gives = {name: {value.name for value in own[name].graph.outputs} for name in own}
        methods = [name for name in own if gives[name].issuperset(outputs)] or methods
    return [_report(model, origin, CompileRequest.of(outputs or None, name)) for name in methods]


def _report(model: Model, origin: Origin, request: CompileRequest) -> dict[str, Any]:
    start = time.perf_counter()
    entry, is_new = compile_ahead(model, origin, request)
    return {
        "method": request.method,
        "status": "prepared" if is_new else "up to date",
        "entry": entry,
        "bytes": os.path.getsize(entry) if entry else 0,
        "seconds": time.perf_counter() - start,
    }
