"""The files that a model was read from, as they were then, and what that means for the files made from it."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar

from fbmodel.storage import system
from fbmodel.storage.paths import is_same_place

Sources = Mapping[str, os.stat_result]

_sources: ContextVar[tuple[tuple[str, os.stat_result], ...]] = ContextVar("sources", default=())


class Provenance:
    """It holds no file open, so a model that a pass derives may keep it.

    `place` is the path or URL of the model's own file. `statuses` has the local files that went into the
    model, with None for one that was not opened yet. `base` is the place of an overlay's base.
    """

    # Set where one call reads and writes. Its caller cannot have meant to undo what others did in between.
    is_rewrite = False

    def __init__(
        self, place: str | None, statuses: Mapping[str, os.stat_result | None], base: str | None = None
    ) -> None:
        self.place, self.base = place, base
        self._statuses = statuses
        self._saved: os.stat_result | None = None

    def sources(self) -> Sources:
        unopened = statuses_of(path for path, status in self._statuses.items() if status is None)
        return unopened | {path: status for path, status in self._statuses.items() if status is not None}

    def has_part(self, path: str) -> bool:
        """Whether that is one of the model's shards, data files or assets."""
        parts = self._statuses.keys() - {self.place, self.base}
        return os.path.isfile(path) and any(is_same_place(path, part) for part in parts)

    def knows(self, now: os.stat_result) -> bool:
        """Whether this is the file that was read, or the one that the model last replaced it with."""
        read = self._statuses.get(self.place or "")
        # Not by ctime, which a chmod or a new link changes too.
        return read is None or any(
            os.path.samestat(then, now) and (then.st_size, then.st_mtime_ns) == (now.st_size, now.st_mtime_ns)
            for then in (read, self._saved or read)
        )

    def note_save(self, status: os.stat_result) -> None:
        self._saved = status


def statuses_of(paths: Iterable[str]) -> dict[str, os.stat_result]:
    """Of those that exist."""
    found = {}
    for path in paths:
        with contextlib.suppress(OSError):
            found[path] = os.stat(path)
    return found


@contextlib.contextmanager
def deriving_from(sources: Sources) -> Iterator[None]:
    """No file or folder that the block writes is open to a user who may not read all of `sources`."""
    token = _sources.set((*_sources.get(), *sources.items()))
    try:
        yield
    finally:
        _sources.reset(token)


def closed_bits(group: int | None = None) -> int:
    """The permissions that a new file of this group must not have. None stands for each source's own."""
    closed = 0
    for path, status in _sources.get():
        closed |= system.closed_bits(path, status, status.st_gid if group is None else group)
    return closed


def restrict(file: int | str) -> None:
    """For a new file or folder, before anything is written to it."""
    if _sources.get():
        status = os.stat(file)
        if status.st_mode & (closed := closed_bits(status.st_gid)):
            os.chmod(file, stat.S_IMODE(status.st_mode) & ~closed)
