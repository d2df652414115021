"""Choose the kind of `InputFile` for whatever a caller gave."""

import io
import os
import stat
from typing import IO, cast

from fbmodel.options import Mode
from fbmodel.storage.input import PATH_TYPES, InputFile, Source, is_seekable
from fbmodel.storage.unmapped import UnmappedFile, UnmappedStream
from fbmodel.storage.urls import is_url, without_credentials


def open_input(file: Source, mode: Mode = "mmap") -> InputFile:
    """An `InputFile` keeps the mode that it was opened with."""
    if isinstance(file, InputFile):
        return file
    if isinstance(file, str) and is_url(file):
        # These import asyncio, which a local load must not wait for.
        from fbmodel.storage.remote.hub import offline_path
        from fbmodel.storage.remote.input import RemoteInputFile

        if (path := offline_path(file)) is None:
            return RemoteInputFile(file, mode)
        cached = InputFile(path, mode)
        # So that an edit goes to the hub, and never into its cache.
        cached.name, cached._url = without_credentials(file), file
        return cached
    return InputFile(file, mode)


def open_to_peek(file: Source) -> InputFile:
    """For a few small reads. Call `release` afterwards."""
    if isinstance(file, PATH_TYPES):
        try:
            status = os.stat(file)
        except OSError:
            pass  # It may be a URL, which this error quotes whole. If not, opening it raises the error again.
        else:
            if stat.S_ISREG(status.st_mode):
                return UnmappedFile(os.fspath(file), status.st_size)
    elif is_seekable(file) and not isinstance(file, io.TextIOBase):
        return UnmappedStream(cast("IO[bytes]", file))
    return open_input(file)
