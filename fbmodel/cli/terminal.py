"""Write lines and columns of styled text."""

import io
import sys
from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

# Each a text and its style.
Cells = Sequence[tuple[str, str]]

# One very long cell should not push every other row apart.
_WIDEST_PADDING = 72


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


def write_line(parts: Cells) -> None:
    _print([_segments(parts)])


def write_table(rows: Iterable[Cells], align: str, indent: str) -> None:
    # rich.table would wrap or cut long names, and takes a minute over 100,000 rows.
    cells = list(map(_segments, rows))
    widths = [
        min(max(cell_len(c.text) for c in column), _WIDEST_PADDING) for column in zip(*cells, strict=True)
    ]
    _print(_padded(row, widths, align, indent) for row in cells)


def _segments(cells: Cells) -> list[Segment]:
    return [Segment(text, Style.parse(style) if style else None) for text, style in cells]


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
