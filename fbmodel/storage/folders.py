"""List and open the files of a local or remote folder."""

import os
import posixpath
from collections.abc import Iterator

from fbmodel.options import Mode
from fbmodel.storage.input import InputFile
from fbmodel.storage.opening import open_input
from fbmodel.storage.urls import is_url, without_credentials

# The remote modules are imported on first use, since a local folder must not wait for asyncio.


class Folder:
    """`name` is for messages. `place` is absolute, since the working folder may change.

    A folder of the hub stays at the commit that it had at first.
    """

    def __init__(self, location: str) -> None:
        self.place = location if is_url(location) else os.path.realpath(location)
        self.name = without_credentials(self.place)
        self._commit: str | None = None
        if is_url(location):
            from fbmodel.storage.remote.hub import commit_of
            from fbmodel.storage.remote.transport import translated_errors

            with translated_errors(location, "list"):
                self._commit = commit_of(location)

    def files(self, *, recursive: bool) -> dict[str, int]:
        """Sizes by relative name, in order. Hidden files and caches are left out."""
        if not is_url(self.place):
            return dict(sorted(_local_files(self.place, "", recursive)))
        from fbmodel.storage.remote.filesystems import list_files
        from fbmodel.storage.remote.hub import at_commit

        found = list_files(at_commit(self.place, self._commit), recursive=recursive).items()
        return {name: size for name, size in sorted(found) if not any(map(_is_hidden, name.split("/")))}

    def location(self, name: str) -> str:
        return (
            posixpath.join(self.place, name)
            if is_url(self.place)
            else os.path.join(self.place, *name.split("/"))
        )

    def open(self, name: str, mode: Mode) -> InputFile:
        if self._commit is None:
            return open_input(self.location(name), mode)
        from fbmodel.storage.remote.input import RemoteInputFile

        return RemoteInputFile(self.location(name), mode, self._commit)


def _local_files(path: str, prefix: str, recursive: bool) -> Iterator[tuple[str, int]]:
    with os.scandir(path) as entries:
        for entry in entries:
            if _is_hidden(entry.name):
                continue
            # Links to files are followed, as a hub cache is made of them. Links to folders could loop.
            if entry.is_file():
                yield prefix + entry.name, entry.stat().st_size
            elif recursive and entry.is_dir(follow_symlinks=False):
                yield from _local_files(entry.path, f"{prefix}{entry.name}/", recursive)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("", "__pycache__", "__MACOSX")
