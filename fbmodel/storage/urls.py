"""Tell the URL of a remote file from a local path, and show it without its credentials."""

import errno
import os
import re

from fbmodel.storage.system import path_of_url

# Also a chain of fsspec's, such as "simplecache::s3://".
_SCHEME = re.compile(r"(?:\w+::)*[A-Za-z][A-Za-z0-9+.-]+://")
_LOCAL = ("file:///", "file://localhost/")
# These are compiled, and urllib is imported, on first use, since most programs meet no URL.
# A password may have a bare "/", "?" or "#". What follows a host's colon is digits instead.
_PASSWORD = r"(?<=://)(?:[^/?#:]*:[^/?#]*@|[^/?#:@\[]*:(?!:|\d*(?:[/?#]|$))[^@]{0,4096}@)"
_HTTP_CREDENTIALS = rf"(?s){_PASSWORD}|(?<=://)[^/?#]*@|[?#].*"
# Elsewhere "@" may come before a revision or an account, and "?" or "#" be part of a name.
_OTHER_CREDENTIALS = rf"(?s){_PASSWORD}|[?#][^/=]*=.*"
_URL_IN_TEXT = r"""[A-Za-z][A-Za-z0-9+.-]{1,30}://\S*[^\s.,:;)'"]"""
_SHORTEST_SECRET = 4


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
    """A location as it may be shown or stored. A URL's query or fragment may be as secret as its password."""
    return _credentials(location).sub("", location) if is_url(location) else location


def redacted(text: str, url: str = "") -> str:
    """A library's or a server's words, which may quote any URL, or any part of the credentials in `url`."""
    from urllib.parse import unquote

    text = text.replace(url, without_credentials(url))
    text = re.sub(_URL_IN_TEXT, lambda found: without_credentials(found[0]), text)
    # Without the names in a query, which are ordinary words.
    values = re.sub(r"[?#&][\w.-]+=", "&", "&".join(_credentials(url).findall(url)))
    secrets = {form for part in re.split(r"[?#&:@/]", values) for form in (part, unquote(part))}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "...")
    return text


def _credentials(url: str) -> re.Pattern[str]:
    has_http = "http://" in url.lower() or "https://" in url.lower()
    return re.compile(_HTTP_CREDENTIALS if has_http else _OTHER_CREDENTIALS)


def refuse_url(path: "str | os.PathLike[str]") -> None:
    """For where only a local path will do. The system's own error would quote the URL whole."""
    # A `Path` has made one slash of the two.
    location = re.sub(r"(?i)^(https?:)[/\\](?!/)", r"\1//", os.fsdecode(path))
    if is_url(location):
        hint = "" if location == os.fsdecode(path) else " (a Path cannot hold a URL)"
        reason = f"is a URL, where a local path is needed{hint}"
        raise FileNotFoundError(errno.ENOENT, reason, without_credentials(location))


def local_path(location: str) -> str:
    """The path that a file:// URL names. Anything else is returned as it is."""
    if not location.startswith(_LOCAL):
        return location
    from urllib.parse import unquote

    return path_of_url(unquote(location.removeprefix("file://").removeprefix("localhost")))
