"""How commands print. All text goes through `concealed` and `inert`, and none is read as markup.

rich is imported on need: it would hold up a server's start, and JSON does without it.
"""

import contextlib
import io
import json
import os
import re
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import click

from fbmodel.cli.credentials import concealed
from fbmodel.inspection.values import finite
from fbmodel.options import Progress
from fbmodel.storage.atomic import make_folders
from fbmodel.storage.urls import is_url, local_path
from fbmodel.wording import inert

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

# Unchecked, since it may be a URL. The type still gives a shell its file completion.
LOCATION = click.Path(readable=False)


class Styled(NamedTuple):
    """Text in a rich style, such as "bold red"."""

    text: str
    style: str


Cell = str | Styled


def print_line(*parts: Cell) -> None:
    from fbmodel.cli import terminal

    terminal.write_line(list(map(_inert, parts)))


def print_heading(title: str, note: str = "") -> None:
    print_line()
    print_line(Styled(title, "bold"), Styled(f"  {note}" if note else "", "dim"))


def print_written(target: str, *facts: str) -> None:
    print_line("Wrote ", Styled(target, "bold"), Styled(f" ({', '.join(facts)})" if facts else "", "dim"))


def print_table(rows: Iterable[Sequence[Cell]], align: str, indent: str = "") -> None:
    """Columns, aligned by one "<" or ">" each. A row stays one whole line, so that grep works on it."""
    from fbmodel.cli import terminal

    terminal.write_table([list(map(_inert, row)) for row in rows], align, indent)


def print_json(report: Any) -> None:
    """Strict, ASCII JSON. NaN and the infinities become strings."""
    click.echo(concealed(json.dumps(finite(report), indent=2), lambda url: json.dumps(url)[1:-1]))


@contextlib.contextmanager
def progress_bar(label: str, *, measured: bool = True) -> Iterator[Progress | None]:
    """Yield a `progress(done, total)` that draws on stderr, or None if that is not a terminal.

    Work that is not `measured` gets a bar that only shows it is alive.
    """
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    figures = (progress.DownloadColumn(), progress.TransferSpeedColumn(), progress.TimeRemainingColumn())
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        *(figures if measured else [progress.TimeElapsedColumn()]),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(inert(concealed(label), 40), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


class StepProgress(contextlib.ExitStack):
    """A bar for one step after another. It shows bytes once the step reports some."""

    def __init__(self) -> None:
        super().__init__()
        self._label = ""
        self._bars: list[Progress | None] = []

    def begin(self, label: str) -> None:
        self.close()
        self._label, self._bars = label, []
        self.enter_context(progress_bar(label, measured=False))

    def progress(self, done: int, total: int) -> None:
        if not self._bars:
            self.close()
            self._bars = [self.enter_context(progress_bar(self._label))]
        if bar := self._bars[0]:
            bar(done, total)


def step_reporter() -> Callable[[str], None]:
    """A function that says on stderr, a line for each, which step has begun and when."""
    start = time.monotonic()
    return lambda step: click.echo(f"{time.monotonic() - start:4.0f} s  {inert(concealed(step))}", err=True)


def print_piece(text: str) -> None:
    """Part of a model's text, at once. Its lines and tabs stay."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    click.echo(re.sub(r"[^\n\t]+", lambda run: inert(run[0]), text), nl=False)


@contextlib.contextmanager
def making_folder_of(target: str) -> Iterator[None]:
    """If the `with` statement fails, a folder that was made for it goes again."""
    missing, folder = [], "" if is_url(target) else os.path.dirname(local_path(target).rstrip("/"))
    while folder and not os.path.lexists(folder) and folder not in missing:
        missing.append(folder)
        folder = os.path.dirname(folder)
    if missing:
        make_folders(missing[0])
    try:
        yield
    except BaseException:
        for made in missing:
            with contextlib.suppress(OSError):
                os.rmdir(made)
        raise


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


def _inert(cell: Cell) -> Styled:
    text, style = (cell, "") if isinstance(cell, str) else cell
    return Styled(inert(concealed(text)), style)
