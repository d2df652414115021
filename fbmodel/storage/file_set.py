"""Replace a head (a shard index or an ONNX graph) and its parts, so that a kill leaves the old or new set.

A part whose name the old head uses is written under an interim name, and one rename of the head commits
the set. The parts then get their proper names too, and a second rename moves over to those.

A file with an interim name, even an empty one, also marks the proper name as this set's. That is how the
next save tells what a killed one left from the files of others.
"""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import xxhash

from fbmodel.errors import CorruptFileError, FbmodelError, SerializationError, UnsupportedFormatError, warn
from fbmodel.storage.atomic import check_not_held, is_held
from fbmodel.storage.input import InputFile
from fbmodel.storage.locks import locked_if_possible
from fbmodel.storage.opening import open_input
from fbmodel.storage.output import HashingWriter, OutputFile, Written
from fbmodel.storage.paths import is_same_place, written_place
from fbmodel.storage.remote.filesystems import copy_object, list_files, remove_object
from fbmodel.storage.urls import is_url, without_credentials


class Kind(NamedTuple):
    """How to read the names in a head, and which files of a folder may be heads that share its parts."""

    parts_of: Callable[[InputFile], Iterable[str]]
    other_heads: Callable[[Collection[str]], Iterable[str]]
    takes_hard_links: bool


def head_place(path: str) -> str:
    return path if is_url(path) else written_place(path)


def lock_of(place: str) -> str:
    """It exists while a set is being saved, and after a kill."""
    folder, name = os.path.split(place)
    return os.path.join(folder, f".{name[:40]}.saving")


def locking_set(place: str) -> contextlib.AbstractContextManager[None]:
    """Keep other saves away from the set with this head. A remote store has no locks."""
    return contextlib.nullcontext() if is_url(place) else locked_if_possible(lock_of(place), place)


class FileSet:
    """The head at `place` and the files beside it, by name. Use it inside `locking_set`.

    `old` has the names in the present head, and `listing` those in the folder. Each is None if a store lets
    us write, but not look.
    """

    def __init__(self, place: str, kind: Kind, spared: Collection[str] = ()) -> None:
        self.name = os.path.basename(place)
        self._prefix, self._kind, self._spared = place.removesuffix(self.name), kind, spared
        self._mark = f".saving-{xxhash.xxh32_hexdigest(os.fsencode(self.name))}"
        self._interim = re.compile(rf"{re.escape(self._mark)}[0-9a-f]{{8}}(?=\.\w+$)")
        self._is_remote = is_url(place)
        self._homes: dict[str, str] = {}
        self.listing, self.old = self._list(), self._parts_of(self.name)
        self._names = set(self.listing or ())
        self._sweep(self.old)

    def place(self, name: str) -> str:
        return self._prefix + name

    def shown(self, name: str) -> str:
        return without_credentials(self.place(name))

    def has(self, name: str) -> bool:
        return name in self._names

    def proper(self, name: str) -> str:
        return self._interim.sub("", name)

    def is_shared(self, name: str) -> bool:
        """Whether the save's source, or another head in the folder, needs this file."""
        return self.has(name) and (
            self.is_named_elsewhere(name) or any(is_same_place(self.place(name), s) for s in self._spared)
        )

    def is_named_elsewhere(self, name: str) -> bool:
        return name in self._named_by_others

    @contextlib.contextmanager
    def replacing(
        self,
        head: OutputFile,
        render: Callable[[Mapping[str, str]], bytes],
        retired: Iterable[str],
        *,
        durable: bool,
        like: OutputFile | None = None,
    ) -> Iterator[list[Written]]:
        """Write each `part` inside the `with` statement. `render` makes the head from their names.

        The files in `retired` are then removed. New parts are open to the same users as `like`, or the head.
        The list gets what was written of the head.
        """
        # Windows refuses a mapped head at once, or puts off every rename until its reader has let go.
        self._waits = self.has(self.name) and not self._is_remote and is_held(self.place(self.name))
        for name in () if self._waits or self._is_remote else sorted(self.old or ()):
            if self.has(name) and is_held(self.place(name)) and not self.is_shared(name):
                check_not_held(self.place(name))
        # The old files go for good, so the new ones must be on disk first.
        retired = [name for name in retired if self.has(name) and not self.is_shared(name)]
        self._head, self._durable = head, durable or bool(retired) or self.has(self.name)
        self._like = like or head
        written: list[Written] = []
        known = None
        try:
            with head.sequential(durable=self._durable) as stream:
                yield written
                self._claim(retired)
                self._check_parts()
                stream.write(render(self._homes))
            written.append(stream.written(0))
            known = set(self._homes.values())
            if known != self._homes.keys():
                known = None
                written[0] = self._settle(render) or written[0]
        finally:
            now = self._parts_of(self.name) if known is None or self._is_remote else known
            self._sweep(now if now is None or not self._waits else now | self._homes.keys())

    @contextlib.contextmanager
    def part(self, name: str) -> Iterator[HashingWriter]:
        path = self.place(name)
        if not self._waits and (self.old is None or name in self.old):
            home = self._interim_name(name)
        else:
            self._claim([home := name])
            self._unlink_if_link(name)
        self._homes[name] = home
        self._names.add(home)
        is_new = home == name or not self.has(name)
        like = self._like if is_new else OutputFile(path)
        with like.companion(self.place(home)).sequential(durable=self._durable) as stream:
            yield stream

    def dissolve(self, retired: Iterable[str]) -> None:
        """Remove the head, and then these parts."""
        self._claim(name for name in retired if self.has(name) and not self.is_shared(name))
        try:
            self.remove(self.name)
        finally:
            self._sweep(self.old if self.has(self.name) else set())

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            if self._is_remote:
                remove_object(self.place(name))
            else:
                os.unlink(self.place(name))
        self._names.discard(name)

    def _settle(self, render: Callable[[Mapping[str, str]], bytes]) -> Written | None:
        """The save has succeeded by now, so a failure only leaves the interim names."""
        try:
            for name, home in self._homes.items():
                if home != name:
                    self._duplicate(home, name)
            with self._head.sequential(durable=self._durable) as stream:
                stream.write(render({name: name for name in self._homes}))
        except (OSError, SerializationError) as error:
            place = self.shown(self.name)
            warn("%s: is saved, but its parts keep interim names until the next save: %s", place, error)
            return None
        return stream.written(0)

    def _duplicate(self, home: str, name: str) -> None:
        source, target = self.place(home), self.place(name)
        if self._is_remote:
            self._names.add(name)
            copy_object(source, target)
            return
        self.remove(name)
        self._names.add(name)
        if self._kind.takes_hard_links:
            with contextlib.suppress(OSError):  # Not every file system has them.
                os.link(source, target)
                return
        with (
            open(source, "rb") as data,
            OutputFile(source).companion(target).seekable(durable=True) as stream,
        ):
            stream.writelines(iter(lambda: data.read(1 << 20), b""))

    def _check_parts(self) -> None:
        """A store has no locks, so a save that began later may have taken our parts for leftovers."""
        if self._is_remote and (now := self._list()) is not None and not now >= set(self._homes.values()):
            place = self.shown(self.name)
            raise SerializationError(f"{place}: another save is replacing it; try again when that is done")

    def _interim_name(self, name: str) -> str:
        root, suffix = os.path.splitext(name)  # Libraries tell a part's format by its suffix.
        return f"{root}{self._mark}{os.urandom(4).hex()}{suffix}"

    def _claim(self, names: Iterable[str]) -> None:
        for name in list(names):
            self._names.add(marker := self._interim_name(self.proper(name)))
            if self._is_remote:
                with OutputFile(self.place(marker)).seekable():
                    pass
            else:
                open(self.place(marker), "xb").close()

    def _unlink_if_link(self, name: str) -> None:
        """Writing would follow it, to a file that may be another model's."""
        if not self._is_remote and os.path.islink(self.place(name)):
            self.remove(name)

    def _sweep(self, needed: set[str] | None) -> None:
        """Remove the marked files that the head does not name, each before its mark."""
        if needed is None:
            return
        for marker in sorted(filter(self._interim.search, self._names)):
            with contextlib.suppress(OSError, SerializationError):  # The next save tries again.
                for name in (self.proper(marker), marker):
                    if self.has(name) and name not in needed and not self._is_kept(name):
                        self.remove(name)

    def _is_kept(self, name: str) -> bool:
        return name in (self.listing or ()) and self.is_shared(name)

    @functools.cached_property
    def _named_by_others(self) -> set[str]:
        heads = (name for name in self._kind.other_heads(self.listing or ()) if name != self.name)
        others = (name for name in heads if not is_same_place(self.place(name), self.place(self.name)))
        return {part for name in others for part in self._parts_of(name) or ()}

    def _list(self) -> set[str] | None:
        try:
            if not self._is_remote:
                return set(os.listdir(self._prefix))
            return set(list_files(self._prefix, recursive=False))
        except FileNotFoundError:
            return set()
        except (OSError, SerializationError):
            return None

    def _parts_of(self, name: str) -> set[str] | None:
        if not self._is_remote and not os.path.isfile(self.place(name)):
            return set()
        try:
            source = open_input(self.place(name))
        except (FileNotFoundError, IsADirectoryError):
            return set()
        except (OSError, SerializationError):
            return None
        try:
            return {os.path.normpath(part) for part in self._kind.parts_of(source)}
        except (CorruptFileError, UnsupportedFormatError):
            return set()
        except FbmodelError:
            return None
