"""Files behind a URL, through fsspec."""

from fbmodel.storage.remote.filesystems import list_files, uploading
from fbmodel.storage.remote.input import RemoteInputFile

__all__ = ["RemoteInputFile", "list_files", "uploading"]
