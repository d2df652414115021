"""How commands print. All text goes through `inert`, and none is read as markup."""

import contextlib
import io
import json
import math
import os
import re
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import click
from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from fbmodel.inspection.wording import inert
from fbmodel.options import Progress

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

# Unchecked, since it may be a URL. The type still gives a shell its file completion.
LOCATION = click.Path(readable=False)

# One very long cell should not push every other row apart.
_WIDEST_PADDING = 72


class Styled(NamedTuple):
    """Text in a rich style, such as "bold red"."""

    text: str
    style: str


Cell = str | Styled


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


def print_line(*parts: Cell) -> None:
    _print([[_segment(part) for part in parts]])


def print_heading(title: str, note: str = "") -> None:
    print_line()
    print_line(Styled(title, "bold"), Styled(f"  {note}" if note else "", "dim"))


def print_table(rows: Iterable[Sequence[Cell]], align: str, indent: str = "") -> None:
    """Columns, aligned by one "<" or ">" each. A row stays one whole line, so that grep works on it."""
    # rich.table would wrap or cut long names, and takes a minute over 100,000 rows.
    cells = [[_segment(cell) for cell in row] for row in rows]
    widths = [
        min(max(cell_len(c.text) for c in column), _WIDEST_PADDING) for column in zip(*cells, strict=True)
    ]
    _print(_padded(row, widths, align, indent) for row in cells)


def print_json(report: Any) -> None:
    """Strict, ASCII JSON. NaN and the infinities become strings."""
    click.echo(json.dumps(_finite(report), indent=2))


@contextlib.contextmanager
def progress_bar(label: str, *, measured: bool = True) -> Iterator[Progress | None]:
    """Yield a `progress(done, total)` that draws on stderr, or None if that is not a terminal.

    Work that is not `measured` gets a bar that only shows it is alive.
    """
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress

    figures = (progress.DownloadColumn(), progress.TransferSpeedColumn(), progress.TimeRemainingColumn())
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        *(figures if measured else [progress.TimeElapsedColumn()]),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(inert(label, 40), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def step_reporter() -> Callable[[str], None]:
    """A function that says on stderr, a line for each, which step has begun and when."""
    start = time.monotonic()
    return lambda step: click.echo(f"{time.monotonic() - start:4.0f} s  {inert(step)}", err=True)


def print_piece(text: str) -> None:
    """Part of a model's text, at once. Its lines and tabs stay."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    click.echo(re.sub(r"[^\n\t]+", lambda run: inert(run[0]), text), nl=False)


@contextlib.contextmanager
def reporting_beside(target: str | None) -> Iterator[None]:
    """If `target` is where stdout goes, print to stderr instead, or nowhere if that goes there too."""
    if target is None or not _is_descriptor(target, 1):
        yield
        return
    with contextlib.redirect_stdout(io.StringIO() if _is_descriptor(target, 2) else sys.stderr):
        yield


def _is_descriptor(path: str, descriptor: int) -> bool:
    try:
        status = os.stat(path)
        return not stat.S_ISCHR(status.st_mode) and os.path.samestat(status, os.fstat(descriptor))
    except OSError:
        return False


def _segment(cell: Cell) -> Segment:
    if isinstance(cell, str):
        return Segment(inert(cell))
    return Segment(inert(cell.text), Style.parse(cell.style))


def _padded(row: list[Segment], widths: list[int], align: str, indent: str) -> list[Segment]:
    line, gap = [], indent
    for cell, width, side in zip(row, widths, align, strict=False):
        padding = " " * (width - cell_len(cell.text))
        if not cell.text:
            gap += padding + "  " if width else ""
            continue
        line += [Segment(gap + padding if side == ">" else gap), cell]
        gap = "  " if side == ">" else padding + "  "
    return line


def _print(lines: Iterable[list[Segment]]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    segments = [segment for line in lines for segment in (*line, Segment.line())]
    _Console().print(Segments(segments), crop=False, end="")


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
