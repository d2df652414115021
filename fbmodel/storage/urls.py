"""Tell the URL of a remote file from a local path."""

import os
import re

from fbmodel.storage.system import path_of_url

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_LOCAL = ("file:///", "file://localhost/")
_CREDENTIALS = re.compile(r"(?<=://)[^/?]*@|\?.*", re.DOTALL)


def is_url(location: str) -> bool:
    return "://" in location and bool(_SCHEME.match(location)) and not location.startswith(_LOCAL)


def is_http(location: str) -> bool:
    """Only in such a URL are "?" and "%" taken for a query and an escape."""
    return location.lower().startswith(("http://", "https://"))


def file_name(location: str) -> str:
    """The last part of a path or URL, as a file beside it would spell it."""
    if not is_http(location):
        return os.path.basename(location)
    from urllib.parse import unquote, urlsplit

    return unquote(urlsplit(location).path.rpartition("/")[2])


def without_credentials(location: str) -> str:
    """For logs, lists and pages. A URL's query may be a credential, like its password."""
    return _CREDENTIALS.sub("", location, count=2) if is_url(location) else location


def local_path(location: str) -> str:
    """The path that a file:// URL names. Anything else is returned as it is."""
    if not location.startswith(_LOCAL):
        return location
    from urllib.parse import unquote

    return path_of_url(unquote(location.removeprefix("file://").removeprefix("localhost")))
