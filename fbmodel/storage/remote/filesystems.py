"""Reading, listing and writing on fsspec's file systems, S3 among them."""

import contextlib
import os
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from fbmodel.errors import MissingDependencyError, SerializationError, require
from fbmodel.storage.mapping import Bytes
from fbmodel.storage.remote.transport import HEAD_BYTES, RangesIgnored, a_folder, changed, translated_errors
from fbmodel.storage.scratch import scratch_folder
from fbmodel.storage.urls import is_http, without_credentials

S3_SCHEMES = ("s3", "s3a")
# Where an object appears only once it is whole. Elsewhere an upload goes under another name first.
_OBJECT_STORES = (*S3_SCHEMES, "gs", "gcs", "az", "abfs", "abfss", "hf", "oci", "oss")
_VERSION_FIELDS = ("ETag", "etag", "generation", "mtime", "last_modified", "LastModified", "created")


def scheme_of(url: str) -> str:
    return url.partition("://")[0].lower()


def resolve(url: str) -> tuple[Any, str]:
    """The file system of a URL, and the path on it."""
    name, scheme = without_credentials(url), scheme_of(url)
    if "::" in scheme:
        raise SerializationError(f"{name}: chained URLs are not supported; give the file's own URL")
    fsspec = require("fsspec", "hub" if scheme == "hf" else "remote")
    options = _s3_options(fsspec.config.conf.get("s3", {})) if scheme in S3_SCHEMES else {}
    try:
        kind = fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        remedy = "; install fbmodel with the extra [remote]" * (scheme in S3_SCHEMES)
        raise MissingDependencyError(f"{name}: {scheme}:// needs another package: {error}{remedy}") from error
    except ValueError:
        raise SerializationError(f"{name}: fsspec knows no protocol {scheme!r}") from None
    # Not url_to_fs, which takes "::" in a name for a chain of URLs, and a model file can supply names.
    return kind(**kind._get_kwargs_from_urls(url) | options), kind._strip_protocol(url)


def _s3_options(configured: dict[str, Any]) -> dict[str, Any]:
    # Some servers send the whole object's checksum with a range, which the client would then reject.
    client = {"response_checksum_validation": "when_required"} | configured.get("config_kwargs", {})
    # With this check s3fs compares the ETag of each response, rather than trust the server with If-Match.
    return {"local_expiry_check": True, "config_kwargs": client}


class FilesystemTransport:
    """Looks at the file's version again after each read."""

    def __init__(self, url: str) -> None:
        self._url = url
        (self._filesystem, self._path), self._process = resolve(url), os.getpid()
        self.size, self.version = self._open()
        self.head = self._checked(0, min(self.size, HEAD_BYTES)) if self.size else b""

    def fetch(self, offset: int, length: int) -> Bytes:
        self._follow_fork()
        data = self._checked(offset, length)
        if len(data) != length:
            raise RangesIgnored
        return np.frombuffer(data, np.uint8)

    def download(self, stream: IO[bytes]) -> None:
        self._follow_fork()
        with self._filesystem.open(self._path, "rb") as remote:
            stream.writelines(iter(lambda: remote.read(1 << 20), b""))
        self._check_unchanged()

    def _open(self) -> tuple[int | None, str]:
        self._filesystem.invalidate_cache(self._path)
        return self._state(self._filesystem.info(self._path))

    def _follow_fork(self) -> None:
        """A child has none of the parent's connections, nor the thread that drives them."""
        if self._process != os.getpid():
            self._filesystem = resolve(self._url)[0]
            if self._open() != (self.size, self.version):
                raise changed(self._url)
            self._process = os.getpid()

    def _state(self, info: dict[str, Any]) -> tuple[int | None, str]:
        if info["type"] == "directory":
            raise a_folder(self._url)
        return info["size"], next((str(info[field]) for field in _VERSION_FIELDS if info.get(field)), "")

    def _checked(self, offset: int, length: int) -> bytes:
        data: bytes = self._filesystem.cat_file(self._path, start=offset, end=offset + length)
        self._check_unchanged()
        return data

    def _check_unchanged(self) -> None:
        if FilesystemTransport._open(self) != (self.size, self.version):
            raise changed(self._url)


class S3Transport(FilesystemTransport):
    """Each response has the object's ETag, so a read needs no second request."""

    def _open(self) -> tuple[int | None, str]:
        self._filesystem.invalidate_cache(self._path)
        self._file = self._filesystem.open(self._path, "rb", cache_type="none")
        return self._state(self._file.details)

    def _checked(self, offset: int, length: int) -> bytes:
        try:
            # What seek and read come down to, without a position for threads to share.
            data: bytes = self._file._fetch_range(offset, offset + length)
        except OSError:
            self._check_unchanged()
            raise
        if not self._file.details.get("ETag"):
            self._check_unchanged()
        return data


def list_files(url: str, *, recursive: bool) -> dict[str, int]:
    """The sizes of a folder's files, by relative name."""
    with translated_errors(url, "list"):
        filesystem, path = resolve(url)
        filesystem.invalidate_cache(path)
        found = filesystem.find(path, maxdepth=None if recursive else 1, detail=True)
        prefix = path.rstrip("/") + "/"
        return {name.removeprefix(prefix): info["size"] for name, info in found.items()}


@contextlib.contextmanager
def uploading(url: str) -> Iterator[IO[bytes]]:
    """Yield a local file that is uploaded if the `with` statement ends without an error."""
    if is_http(url):
        raise SerializationError(
            f"{without_credentials(url)}: HTTP is read-only; save to a path, or to a store such as s3://"
        )
    if url.endswith("/"):
        raise a_folder(url)
    with translated_errors(url, "write"):
        filesystem, path = resolve(url)
    with scratch_folder() as folder:
        with open(f"{folder}/upload", "w+b") as spool:
            yield spool
        with translated_errors(url, "write"):
            if scheme_of(url) in _OBJECT_STORES:
                filesystem.put_file(spool.name, path)
            else:
                _put_and_rename(filesystem, spool.name, path)


def _put_and_rename(filesystem: Any, local: str, path: str) -> None:
    if filesystem.isdir(path):
        raise a_folder(path)
    temporary = f"{path}.{os.urandom(8).hex()}.tmp"
    try:
        filesystem.put_file(local, temporary)
        filesystem.mv(temporary, path)
    except BaseException:
        with contextlib.suppress(Exception):
            filesystem.rm_file(temporary)
        raise


def object_size(url: str) -> int | None:
    """None without a file, if the store lets us write but not look, and for HTTP, which is not written to."""
    if is_http(url):
        return None
    try:
        with translated_errors(url, "read"):
            filesystem, path = resolve(url)
            filesystem.invalidate_cache(path)
            info = filesystem.info(path)
    except (OSError, SerializationError):
        return None
    return int(info["size"] or 0) if info["type"] == "file" else None


def copy_object(source: str, target: str) -> None:
    with translated_errors(target, "write"):
        filesystem, path = resolve(target)
        filesystem.cp_file(resolve(source)[1], path)


def remove_object(url: str) -> None:
    with translated_errors(url, "remove"):
        filesystem, path = resolve(url)
        filesystem.rm_file(path)
