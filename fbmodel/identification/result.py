"""What `identify` answers."""

from typing import NamedTuple

from fbmodel.options import GraphDumpFormat

FETCH_AGAIN = "fetch or copy it again"


class Identification(NamedTuple):
    """What a file is. `format` is set if fbmodel can load it, and `problem` if something is wrong with it."""

    kind: str
    format: GraphDumpFormat | None = None
    version: str | None = None
    problem: str | None = None


def truncation(size: int, needed: int, *, exact: bool = True) -> str | None:
    """The problem with a file of `size` bytes whose content calls for `needed`, if it has one."""
    if size >= needed:
        return None
    return f"truncated, {size:,} of {'' if exact else 'at least '}{needed:,} bytes; {FETCH_AGAIN}"
