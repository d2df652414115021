"""The files that a model was read from, as they were then."""

import contextlib
import os
from collections.abc import Iterable, Mapping

from fbmodel.storage.paths import is_same_place

Sources = Mapping[str, os.stat_result]


class Provenance:
    """Unlike a `Watch`, it outlives the mapping and holds no file open, so a derived model may keep it.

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
