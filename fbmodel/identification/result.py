"""What `identify` answers."""

from typing import NamedTuple

from fbmodel.options import GraphDumpFormat


class Identification(NamedTuple):
    """What a file is. `format` is set if fbmodel can load it, and `problem` if something is wrong with it."""

    kind: str
    format: GraphDumpFormat | None = None
    version: str | None = None
    problem: str | None = None
