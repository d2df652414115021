"""`fbmodel run` on arrays, given or generated."""

import math
import time
from collections.abc import Sequence
from typing import Any

from fbmodel.cli import output
from fbmodel.cli.output import Cell, Styled, print_heading, print_line, print_table
from fbmodel.errors import ValidationError
from fbmodel.inspection.output_files import check_replaceable
from fbmodel.inspection.trial_inputs import read_inputs
from fbmodel.inspection.trial_outputs import describe, flattened, save_arrays
from fbmodel.options import Limits
from fbmodel.passes.sample_inputs import generate_inputs
from fbmodel.serializer.overwriting import check_elsewhere
from fbmodel.serializer.result import LoadResult
from fbmodel.storage.permissions import deriving_from


def run_once(
    loaded: LoadResult,
    model: str,
    *,
    files: Sequence[str],
    sizes: Sequence[tuple[str, int]],
    outputs: Sequence[str],
    target: str | None,
    method: str,
    providers: Sequence[str],
    seed: int,
    threads: int | None,
    limits: Limits,
    as_json: bool,
) -> None:
    """`loaded` is closed once it has run. `model` is its place as the user gave it."""
    with loaded, output.progress_bar(f"Running {model}", measured=False):
        if target is not None:
            check_elsewhere(loaded.origin, target)
        start = time.perf_counter()
        try:
            executable = loaded.graph_compile(outputs or None, method, threads, providers or None)
        except ValidationError:
            from fbmodel.cli.run_built import check_takes_tensors  # It imports all of `text`.

            check_takes_tensors(loaded.model, method)
            raise
        compile_seconds = time.perf_counter() - start
        if target is not None:
            check_replaceable(target, loaded.model, outputs, files)
        sources = loaded.provenance().sources()
        given = read_inputs(files, executable.inputs, limits)
        inputs = given | generate_inputs(executable.inputs, given, dict(sizes), seed)
        start = time.perf_counter()
        results = executable.run(inputs)
        run_seconds = time.perf_counter() - start
    arrays = flattened(results)
    report = {
        "path": model,
        "inputs": [
            describe(name, array) | {"generated": name not in given} for name, array in inputs.items()
        ],
        "outputs": [describe(name, array) for name, array in arrays.items()],
        "compile_seconds": compile_seconds,
        "run_seconds": run_seconds,
        "saved": target,
    }
    with output.reporting_beside(target):
        if target is not None:
            with deriving_from(sources):
                save_arrays(arrays, target)
        (output.print_json if as_json else _print_report)(report)


def _print_report(report: dict[str, Any]) -> None:
    fed, got, target = report["inputs"], report["outputs"], report["saved"]
    compiling, running = report["compile_seconds"] * 1000, report["run_seconds"] * 1000
    times = f"  compiled in {compiling:,.0f} ms, ran in {running:,.1f} ms"
    print_line(Styled(report["path"], "bold"), Styled(times, "dim"))
    if fed:
        print_heading("Inputs")
        print_table(
            ([*_named(a), Styled("generated" if a["generated"] else "", "dim")] for a in fed), "<<<", "  "
        )
    print_heading("Outputs")
    for array in got:
        print_table([[*_named(array), _figures(array)]], "<<<", "  ")
        print_line(Styled(f"    {_first_values(array)}", "dim"))
    if target is not None:
        print_line()
        output.print_written(target)


def _named(array: dict[str, Any]) -> list[Cell]:
    return [array["name"], Styled(f"{array['dtype']}{list(array['shape'])}", "cyan")]


def _figures(array: dict[str, Any]) -> str:
    return ", ".join(
        f"{key} {_number(array[key])}" for key in ("min", "max", "mean") if array[key] is not None
    )


def _first_values(array: dict[str, Any]) -> str:
    shown = [_number(value) for value in array["first_values"]]
    return f"[{', '.join(shown)}{', ...' if math.prod(array['shape']) > len(shown) else ''}]"


def _number(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, float) else repr(value)
