"""Identify many files and the contents of folders."""

import os
from collections.abc import Iterable, Iterator

from fbmodel.errors import FbmodelError
from fbmodel.identification import Identification, identify

Finding = tuple[str, Identification | OSError | FbmodelError]


def survey(paths: Iterable[str]) -> Iterator[Finding]:
    """Each file with what it is, or with why it could not be read."""
    for path in paths:
        if os.path.isdir(path):
            yield from _folder(path)
        else:
            yield _file(path)


def _folder(top: str) -> Iterator[Finding]:
    unreadable: list[OSError] = []
    for folder, children, names in os.walk(top, onerror=unreadable.append):
        children[:] = sorted(name for name in children if not name.startswith("."))
        for name in sorted(names):
            path = os.path.join(folder, name)
            # Opening a pipe would wait for ever, but a dangling link is worth hearing about.
            if os.path.isfile(path) or not os.path.exists(path):
                yield _file(path)
    yield from ((error.filename, error) for error in unreadable)


def _file(path: str) -> Finding:
    try:
        return path, identify(path)
    except (OSError, FbmodelError) as error:
        return path, error
