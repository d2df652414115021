"""Tell a source that is one file from a checkpoint's folder or repository."""

import os
import re
from urllib.parse import quote

from fbmodel.identification import identify
from fbmodel.storage.urls import is_url, local_path

BUILT, GGUF = "fbmodel", "gguf"
_HUB_FILE = re.compile(r"(hf://[^/@]+/[^/@]+)(@[^/]+)?(/.*[^/])")


def file_kind(source: str | os.PathLike[str], revision: str | None = None) -> str | None:
    """By its content, wherever it lies. None for what is no file."""
    location = location_of(source, revision)
    if location.startswith("hf://"):
        is_file = bool(_HUB_FILE.fullmatch(location))
    else:
        is_file = is_url(location) or os.path.isfile(location)
    return identify(location).kind if is_file else None


def location_of(source: str | os.PathLike[str], revision: str | None) -> str:
    location = local_path(os.fspath(source))
    if revision is not None and (parts := _HUB_FILE.fullmatch(location)):
        return f"{parts[1]}@{quote(revision, safe='')}{parts[3]}"
    return location
