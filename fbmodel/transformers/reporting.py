"""Say how far a long step has come, in the lines of text that a build's `progress` takes."""

import time
from collections.abc import Callable

from fbmodel.formats.progress import ProgressMeter
from fbmodel.options import Progress
from fbmodel.wording import size

_SECONDS_BETWEEN = 5


def in_lines(tell: Callable[[str], None], step: str) -> Progress:
    """A step that is over quickly says nothing of its bytes."""
    last = time.monotonic()

    def report(done: int, total: int) -> None:
        nonlocal last
        if (now := time.monotonic()) - last >= _SECONDS_BETWEEN:
            last = now
            tell(f"{step}: {size(min(done, total))} of {size(total)}")

    return report


def byte_counter(tell: Callable[[str], None], step: str, total: int) -> Callable[[int], None]:
    tell(step)
    return ProgressMeter(in_lines(tell, step), total).advance
