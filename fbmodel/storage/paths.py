"""What a path really names."""

import itertools
import os
import re
from collections.abc import Iterator

from fbmodel.storage.urls import is_http, is_url, local_path

_MOST_LINKS = 40
# Compiled on first use.
_IN_STORE = r".*/(blobs/(\w\w/)?(sha256-)?[0-9a-f]{40,64}|annex/objects/.+--[0-9a-f]{32}[^/]*)"


def link_chain(path: str) -> list[str]:
    """`path`, and where each link leads in turn, all with their folders resolved."""
    chain: list[str] = []
    while len(chain) < _MOST_LINKS:
        folder, name = os.path.split(path)
        chain.append(path := os.path.join(folder := os.path.realpath(folder), name))
        if not os.path.islink(path):
            break
        path = os.path.join(folder, os.readlink(path))
    return chain


def written_place(path: str) -> str:
    """The file that a save replaces. A link is followed, as open() would, unless it leads to a blob."""
    chain = link_chain(path)
    return next((link for link, end in itertools.pairwise(chain) if is_blob(end)), chain[-1])


def is_named_by_content(path: str) -> bool:
    """As in the hub's cache and git-annex. Only those who have such a file can link to it."""
    return ("blobs" in path or "annex" in path) and bool(re.fullmatch(_IN_STORE, path.replace(os.sep, "/")))


def is_blob(path: str) -> bool:
    """Whether all who have the same content share this file, as the revisions in the hub's cache do."""
    above, folder = os.path.split(os.path.dirname(path))
    return is_named_by_content(path) or (
        folder == "blobs" and os.path.isdir(os.path.join(above, "snapshots"))
    )


def is_same_place(first: str, second: str) -> bool:
    """For paths and URLs. Two hard links are two places, since replacing one leaves the other as it was."""
    if is_url(first) or is_url(second):
        return first == second
    first, second = local_path(first), local_path(second)
    try:
        status = os.stat(first)
        if not os.path.samestat(status, os.stat(second)):
            return False
    except OSError:
        return False
    return status.st_nlink == 1 or os.path.realpath(first) == os.path.realpath(second)


def is_inside_folder(location: str) -> bool:
    """Whether a path that a file gives stays in that file's folder, on any platform."""
    parts = set(location.replace("\\", "/").split("/"))
    is_absolute = location.startswith(("/", "\\")) or location[1:2] == ":"
    return not (is_absolute or parts <= {"", "."} or ".." in parts or "\0" in location)


def paths_beside(path: str, location: str) -> Iterator[str]:
    """Where to look for a file that the one at `path` refers to.

    Symlinks are followed: a hub cache is made of them, and a model file cannot create one.
    """
    yield os.path.join(os.path.dirname(path), location)
    if os.path.islink(path):
        yield from (os.path.join(os.path.dirname(link), location) for link in link_chain(path)[1:])


def signature_place(file: str) -> str:
    """FILE.sig, for a path or a URL. A query stays at the end."""
    path, mark, query = file.partition("#")[0].partition("?") if is_http(file) else (file, "", "")
    return f"{path}.sig{mark}{query}"


def location_from(file: str, other: str) -> str | None:
    """How `file`, a path or URL, can refer to `other`. None unless that lies in its folder or below."""
    if is_url(file) or is_url(other):
        from urllib.parse import unquote  # Kept out of `import fbmodel`.

        file, other = (unquote(url.partition("?")[0]) if is_http(url) else url for url in (file, other))
        folder = file.rpartition("/")[0] + "/"
        location = other.removeprefix(folder)
        return location if other.startswith(folder) and is_inside_folder(location) else None
    # Writing follows a link, and the file behind it should work by itself.
    resolved = os.path.join(os.path.realpath(os.path.dirname(other)), os.path.basename(other))
    written = written_place(file)
    for own, path in itertools.product((written, file), (other, resolved, os.path.realpath(other))):
        try:
            location = os.path.relpath(path, os.path.dirname(own) or os.curdir)
        except ValueError:  # They are on different drives.
            continue
        if is_inside_folder(location) and any(
            is_same_place(os.path.join(os.path.dirname(place), location), other) for place in (file, written)
        ):
            return location.replace(os.sep, "/")
    return None


def named_descriptor(path: str) -> int | None:
    """This process's descriptor that a path such as /dev/stdout or /dev/fd/3 stands for."""
    for _ in range(_MOST_LINKS):
        folder, name = os.path.split(path)
        if name.isdecimal() and os.path.realpath(folder) in ("/dev/fd", f"/proc/{os.getpid()}/fd"):
            return int(name)
        if not os.path.islink(path):
            break
        path = os.path.join(folder, os.readlink(path))
    return None
