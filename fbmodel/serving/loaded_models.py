"""The models that a store keeps compiled, within its budget."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from fbmodel.serving.file_state import FileState
from fbmodel.serving.served import ServedFile
from fbmodel.storage.input import FileIdentity


class LoadedModel(NamedTuple):
    """`held` has the files whose bytes it uses, by path: its own and those of its base."""

    file: ServedFile
    state: FileState
    held: dict[str, FileIdentity]


class LoadedModels:
    """Models that are still loading count too. A file that several use counts once."""

    def __init__(self, budget: int | None, most: int) -> None:
        self._budget, self._most = budget, most
        self._changed = threading.Condition()
        self._resident: OrderedDict[str, LoadedModel] = OrderedDict()
        self._arriving: dict[str, Collection[FileIdentity]] = {}

    def use(self, name: str) -> LoadedModel | None:
        with self._changed:
            if name in self._resident:
                self._resident.move_to_end(name)
            return self._resident.get(name)

    def peek(self, name: str) -> LoadedModel | None:
        """Without counting as a use."""
        with self._changed:
            return self._resident.get(name)

    def put(self, name: str, resident: LoadedModel) -> None:
        with self._changed:
            replaced = self._resident.pop(name, None)
            self._resident[name] = resident
        del replaced  # Only now, as ending a session takes a while.

    def drop(self, name: str) -> LoadedModel | None:
        with self._changed:
            return self._resident.pop(name, None)

    def sizes(self) -> dict[str, int]:
        with self._changed:
            users = {
                file: name for name, resident in self._resident.items() for file in resident.held.values()
            }
            taken = dict.fromkeys(self._resident, 0)
        for file, name in users.items():
            taken[name] += file.size
        return taken

    @contextlib.contextmanager
    def room_for(self, name: str, files: Collection[FileIdentity]) -> Iterator[None]:
        """Wait until `files` fit beside the other loads, and evict until they fit beside the rest too."""
        with self._changed:
            self._changed.wait_for(lambda: self._fit([files, *self._arriving.values()]))
            self._arriving[name] = files
            others = [other for other in self._resident if other not in self._arriving]
            evicted = []
            while not self._fit(
                [*self._arriving.values(), *(self._resident[other].held.values() for other in others)]
            ):
                evicted.append(self._resident.pop(others.pop(0)))
        evicted.clear()
        try:
            yield
        finally:
            with self._changed:
                del self._arriving[name]
                self._changed.notify_all()

    def _fit(self, models: list[Iterable[FileIdentity]]) -> bool:
        if len(models) > self._most:
            return False
        return (
            self._budget is None
            or sum(file.size for file in set[FileIdentity]().union(*models)) <= self._budget
        )
