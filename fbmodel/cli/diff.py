"""`fbmodel diff`."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

import click

from fbmodel.cli.arguments import limits_option
from fbmodel.cli.failures import ExitCode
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
)
from fbmodel.cli.shrinking import texts_option
from fbmodel.inspection.changes import Change, excerpts
from fbmodel.inspection.comparison import OTHER_PARTS, TensorChange, diff
from fbmodel.options import Limits
from fbmodel.wording import counted

_SHOWN_ROWS = 15
_SHOWN_CHARACTERS = 80


def _refuse_nan(ctx: click.Context, param: click.Parameter, gap: float) -> float:
    if math.isnan(gap):
        raise click.BadParameter("it must be a number")
    return gap


@click.command("diff")
@click.argument("first", type=LOCATION)
@click.argument("second", type=LOCATION)
@click.option(
    "--tolerance",
    default=0.0,
    type=click.FloatRange(min=0),
    callback=_refuse_nan,
    metavar="GAP",
    help="Count elements, or answers, as equal when they are at most this far apart.",
)
@click.option("--tensors-only", is_flag=True, help="Compare nothing but the tensors.")
@click.option("-a", "--all", "everything", is_flag=True, help="Show every difference, and values in full.")
@click.option("--answers", is_flag=True, help="Run both models, and compare what they answer instead.")
@texts_option
@limits_option
@json_option
def command(
    first: str,
    second: str,
    tolerance: float,
    tensors_only: bool,
    everything: bool,
    answers: bool,
    texts: tuple[Path, ...] | None,
    limits: Limits,
    as_json: bool,
) -> None:
    """Compare two models of any formats: their tensors, ties, graphs, modules, metadata, assets and plans.

    Tensors are matched by name, across dtypes, and NaN equals NaN. In graphs the order of nodes counts, but
    inner names and source locations do not.

    JSON has first, second, same, equal_tensors, largest_difference, and the lists tensors, ties, graph,
    modules, metadata, assets and plans. With --tensors-only it has just the first list. A change has name,
    first and second. A tensor's also has differing, largest_difference, relative_difference, nans and
    infinities, which fbmodel.DiffResult explains.

    With --answers, say how far the answers of SECOND are from those of FIRST. JSON then has first, second,
    same, distance, count, inputs, kl, top1, perplexity, cosine, least_cosine, order and gap, as
    fbmodel.text.compare gives them.

    Exits with 0 if they are the same and with 1 if they differ.
    """
    if answers and (tensors_only or everything):
        raise click.UsageError("--answers goes with neither --tensors-only nor --all")
    if answers:
        same = _compare_answers(first, second, texts, tolerance, limits, as_json)
        raise click.exceptions.Exit(0 if same else ExitCode.FOUND)
    if texts:
        raise click.UsageError("--texts goes with --answers")
    with progress_bar("Comparing") as progress:
        found = diff(
            first, second, tolerance=tolerance, tensors_only=tensors_only, progress=progress, limits=limits
        )
    parts = {part: getattr(found, part) for part in ("tensors", *(() if tensors_only else OTHER_PARTS))}
    same, equal, largest = found.same, found.equal_tensors, found.largest_difference
    if as_json:
        listed = {part: [change._asdict() for change in changes] for part, changes in parts.items()}
        totals = {"same": same, "equal_tensors": equal, "largest_difference": largest}
        print_json({"first": first, "second": second, **totals, **listed})
    elif same:
        print_line(
            Styled("No differences", "green"), Styled(f" ({counted(equal, 'tensor')} compared)", "dim")
        )
    else:
        print_line(Styled(f"- {first}", "red"))
        print_line(Styled(f"+ {second}", "green"))
        for part, changes in parts.items():
            _print_part(part.capitalize(), changes, everything)
        print_line()
        gap = f"; the largest difference is {largest:.3g}" if largest else ""
        print_line(f"{equal:,} of {counted(equal + len(found.tensors), 'tensor')} equal{gap}")
    raise click.exceptions.Exit(0 if same else ExitCode.FOUND)


def _compare_answers(
    first: str, second: str, texts: Sequence[Path] | None, tolerance: float, limits: Limits, as_json: bool
) -> bool:
    """Whether they are within the tolerance."""
    from fbmodel.text.comparing import compare  # It needs the extra [text].

    with progress_bar("Running both", measured=False):
        found = compare(first, second, texts, limits=limits)
    same = found.distance <= tolerance
    if as_json:
        totals = {"same": same, "distance": found.distance}
        print_json({"first": first, "second": second, **totals, **dataclasses.asdict(found)})
    else:
        print_line(Styled(f"- {first}", "red"))
        print_line(Styled(f"+ {second}", "green"))
        print_heading("Answers", f"on {found.inputs}")
        print_table(found.rows(), "<<", "  ")
    return same


def _print_part(title: str, changes: Sequence[Change | TensorChange], everything: bool) -> None:
    groups = {
        "changed": [change for change in changes if None not in (change.first, change.second)],
        "removed": [change for change in changes if change.second is None],
        "added": [change for change in changes if change.first is None],
    }
    shown = [change for group in groups.values() for change in group[: None if everything else _SHOWN_ROWS]]
    if title == "Metadata" and not everything:
        shown = [excerpts(Change(*change[:3]), _SHOWN_CHARACTERS) for change in shown]
    if changes:
        counts = ", ".join(f"{len(group):,} {verb}" for verb, group in groups.items() if group)
        print_heading(title, counts if len(shown) == len(changes) else f"{counts}; --all shows them all")
        print_table(map(_row, shown), "<<<", "  ")


def _row(change: Change | TensorChange) -> list[Cell]:
    if change.second is None:
        return [Styled(f"- {change.name}", "red"), change.first or "", ""]
    if change.first is None:
        return [Styled(f"+ {change.name}", "green"), change.second, ""]
    looks_alike = change.first == change.second
    note = "contents differ" if looks_alike else ""
    if isinstance(change, TensorChange) and change.differing is not None:
        note = f"differs in {counted(change.differing, 'element')}" if change.differing else "equal values"
        note += f", by up to {change.largest_difference:.3g}" if change.largest_difference else ""
        note += f", {100 * change.relative_difference:.3g}% of its norm" if change.relative_difference else ""
        for kind, counts in (("NaN", change.nans), ("infinite", change.infinities)):
            sides = zip(counts, ("first", "second"), strict=True)
            note += "".join(f"; {n:,} {kind} in the {side}" for n, side in sides if n)
    forms = change.first if looks_alike else f"{change.first} -> {change.second}"
    return [Styled(f"~ {change.name}", "yellow"), forms, note]
