"""`fbmodel run`."""

import math
import sys
import time
from typing import Any

import click

from fbmodel.api import load
from fbmodel.cli.arguments import Assignment, key_option, limits_option, whole_number
from fbmodel.cli.output import (
    LOCATION,
    Cell,
    Styled,
    json_option,
    print_heading,
    print_json,
    print_line,
    print_table,
    progress_bar,
    reporting_beside,
)
from fbmodel.inspection.output_files import check_replaceable
from fbmodel.inspection.trial_inputs import read_inputs
from fbmodel.inspection.trial_outputs import describe, flattened, save_arrays
from fbmodel.options import Limits
from fbmodel.passes.made_up import generate_inputs
from fbmodel.serializer.overwriting import check_elsewhere
from fbmodel.storage.provenance import deriving_from


@click.command("run")
@click.argument("model", type=LOCATION)
@click.option(
    "--text", "texts", multiple=True, metavar="TEXT", help="For a built model. - is stdin. Repeatable."
)
@click.option("--max-tokens", type=click.IntRange(min=0), metavar="N", help="The most tokens to generate.")
@click.option(
    "--temperature", default=0.0, type=click.FloatRange(0, 100), metavar="T", help="Sample; 0 is greedy."
)
@click.option("--raw", is_flag=True, help="Continue the text itself, without the chat template.")
@click.option(
    "-i",
    "--input",
    "files",
    multiple=True,
    type=LOCATION,
    metavar="[NAME=]FILE",
    help="An .npy file for one input, or an .npz of several by name. Repeatable.",
)
@click.option(
    "--dim",
    "sizes",
    multiple=True,
    type=Assignment(whole_number),
    metavar="NAME=SIZE",
    help="A symbolic size of the generated inputs, otherwise 1. Repeatable.",
)
@click.option(
    "--seed", default=0, type=click.IntRange(min=0), metavar="N", help="Seed of sampling, and of inputs."
)
@click.option(
    "--output", "outputs", multiple=True, metavar="NAME", help="Compute just this output. Repeatable."
)
@click.option(
    "--save", "target", type=LOCATION, metavar="FILE", help="Save the outputs, as .npz for example."
)
@click.option("--method", default="forward", show_default=True, metavar="PATH", help="The method to run.")
@click.option("--threads", type=click.IntRange(min=1), metavar="N", help="Threads for each operator.")
@click.option(
    "--provider", "providers", multiple=True, metavar="NAME", help="An ONNX Runtime provider. Repeatable."
)
@key_option
@limits_option
@json_option
def command(
    model: str,
    texts: tuple[str, ...],
    max_tokens: int | None,
    temperature: float,
    raw: bool,
    files: tuple[str, ...],
    sizes: tuple[tuple[str, int], ...],
    seed: int,
    outputs: tuple[str, ...],
    target: str | None,
    method: str,
    threads: int | None,
    providers: tuple[str, ...],
    key: str | None,
    limits: Limits,
    as_json: bool,
) -> None:
    """Run MODEL once and describe its outputs. Inputs that are not given are generated.

    With --text, a model from `fbmodel build` embeds, classifies or answers each text. One that ranks takes
    the first as its query.
    """
    if math.isnan(temperature):
        raise click.BadParameter("it must be a number", param_hint="--temperature")
    if not texts and (max_tokens is not None or temperature or raw):
        raise click.UsageError("--max-tokens, --temperature and --raw go with --text")
    if texts:
        if files or sizes or outputs or target or providers or method != "forward":
            raise click.UsageError(
                "--text goes with none of -i, --dim, --output, --save, --method and --provider"
            )
        from fbmodel.cli.run_text import answer

        texts = tuple(
            sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape") if t == "-" else t for t in texts
        )
        with load(model, limits=limits, key=key) as loaded:
            answer(
                loaded,
                texts,
                threads,
                as_json,
                raw=raw,
                max_tokens=max_tokens,
                temperature=temperature,
                seed=seed,
            )
        return
    with (
        load(model, limits=limits, key=key) as loaded,
        progress_bar(f"Running {model}", measured=False),
    ):
        if target is not None:
            check_elsewhere(loaded._state()[1], target)
        start = time.perf_counter()
        executable = loaded.graph_compile(outputs or None, method, threads, providers or None)
        compile_seconds = time.perf_counter() - start
        if target is not None:
            check_replaceable(target, loaded.model, outputs, files)
        sources = loaded._provenance().sources()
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
    with reporting_beside(target):
        if target is not None:
            with deriving_from(sources):
                save_arrays(arrays, target)
        (print_json if as_json else _print_report)(report)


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
        print_line("Wrote ", Styled(target, "bold"))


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
