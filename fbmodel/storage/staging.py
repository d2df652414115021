"""Put several files into a folder: a new one at once, and one that exists only when all are written."""

import contextlib
import errno
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from fbmodel.storage.atomic import new_folder
from fbmodel.storage.file_set import lock_of, locking_set
from fbmodel.storage.paths import is_inside_folder

_STAGE, _JOURNAL = ".fbmodel.stage", ".fbmodel.moves"


@contextlib.contextmanager
def staging_folder(
    path: str, check: Callable[[], None], order: Callable[[str], int] = lambda name: 0
) -> Iterator[str]:
    """Yield a folder whose files go into `path` if the `with` statement ends without an error.

    A folder that exists stays, since it may be a mount point or someone's working folder. Files enter it
    by `order`, and until the last has, the next call takes the new ones out again. `check` runs after that.
    """
    if not os.path.isdir(folder := os.path.realpath(path)):
        check()
        with new_folder(path) as stage:
            yield stage
        return
    with locking_set(os.path.join(folder, "fbmodel")):
        _take_back(Path(folder))
        check()
        try:
            os.mkdir(stage := os.path.join(folder, _STAGE))
            yield stage
            _move_in(Path(folder), order)
        finally:
            _take_back(Path(folder))


def check_empty(path: str) -> None:
    if os.path.exists(path) and set(os.listdir(path)) - {lock_of("fbmodel")}:
        raise IsADirectoryError(
            errno.EISDIR, "Is a directory with files in it; name a new or empty one", path
        )


def _move_in(folder: Path, order: Callable[[str], int]) -> None:
    stage = folder / _STAGE
    names = sorted(_files(stage), key=order)
    added = {name: _state(stage / name) for name in names if not os.path.lexists(folder / name)}
    (folder / _JOURNAL).write_text(json.dumps(added))
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(stage / name, folder / name)


def _take_back(folder: Path) -> None:
    stage, journal = folder / _STAGE, folder / _JOURNAL
    with contextlib.suppress(FileNotFoundError, ValueError):  # Nothing moves until the journal is whole.
        for name, state in _added(journal).items() if _files(stage) else ():
            # Only the very file that was moved in, and not one that was changed or put there since.
            with contextlib.suppress(OSError):
                if _state(folder / name) == state:
                    os.unlink(folder / name)
            for parent in Path(name).parents[:-1]:
                with contextlib.suppress(OSError):
                    if (stage / parent).is_dir() and (folder / parent).resolve().is_relative_to(folder):
                        os.rmdir(folder / parent)
    journal.unlink(missing_ok=True)
    shutil.rmtree(stage, ignore_errors=True)


def _added(journal: Path) -> dict[str, list[int]]:
    """The folder may have come from anyone."""
    added = json.loads(journal.read_text())
    return {name: added[name] for name in filter(is_inside_folder, added)} if isinstance(added, dict) else {}


def _files(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _state(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_ino, status.st_size, status.st_mtime_ns]
