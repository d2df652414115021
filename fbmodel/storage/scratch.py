"""Temporary files and folders that outlive a killed process only until the next one comes by.

Each has a lock file beside it. The system lets go of a lock when its holder ends, however that happens.
"""

import contextlib
import os
import re
from collections.abc import Iterator

from fbmodel.storage import system
from fbmodel.storage.locks import locked, locked_if_possible

# tempfile and shutil are imported on first use, to keep them out of `import fbmodel`.

_LOCK = ".lock"
_LOCK_NAME = re.compile(r"(fbmodel-|\..*\.)[0-9a-f]{16}\.tmp\.lock", re.DOTALL)


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    """An empty, private folder among the system's temporary files."""
    import tempfile

    remove_abandoned(parent := tempfile.gettempdir())
    with _temporary(os.path.join(parent, "fbmodel-")) as path:
        os.mkdir(path, 0o700)
        yield path


def temporary_name(folder: str, stem: str) -> contextlib.AbstractContextManager[str]:
    """A new hidden path in `folder`. Whatever still lies there afterwards is removed."""
    return _temporary(os.path.join(folder, f".{stem[:40]}."))


@contextlib.contextmanager
def _temporary(start: str) -> Iterator[str]:
    path = f"{start}{os.urandom(8).hex()}.tmp"
    with locked_if_possible(path + _LOCK):
        try:
            yield path
        finally:
            _remove(path)


def remove_abandoned(folder: str) -> None:
    """Remove what this user's killed processes left in `folder`."""
    try:
        names = [name for name in os.listdir(folder) if name.endswith(_LOCK)]
    except OSError:
        return
    for name in filter(_LOCK_NAME.fullmatch, names):
        with contextlib.suppress(OSError):
            if system.is_own(lock := os.path.join(folder, name)):
                with locked(lock, wait=False):
                    _remove(lock.removesuffix(_LOCK))


def _remove(path: str) -> None:
    try:
        os.unlink(path)
    except OSError:
        if os.path.isdir(path):
            import shutil

            shutil.rmtree(path, ignore_errors=True)
