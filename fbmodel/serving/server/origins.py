"""Keep web pages out. A browser sends a page's requests to any address, loopback included.

`Origin` gives most of them away. A page whose own name has been pointed at this address sends none with a
GET, and is known by that name in `Host`.
"""

import fnmatch
import functools
import ipaddress
import re
import socket
from collections.abc import Iterable, Sequence

from fbmodel.errors import ValidationError
from fbmodel.serving.server.errors import Forbidden

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)(?:%[\w.%-]+)?]|([a-z0-9._-]+?)\.?)(?::\d*)?")
_PATTERN = re.compile(r"[a-z0-9._*-]+")
_LOCAL = ("localhost", "*.localhost")
# No one can register these, nor a name without a dot.
_PRIVATE = ("*.local", "*.internal", "*.svc", "*.home.arpa")
_REMEDY = "if it is yours, start the server with --allow-host"


class Origins:
    """For a server on `host`. It `is_guarded` if a page would lack its key, or reject its certificate."""

    def __init__(self, host: str, allowed: Sequence[str], *, is_guarded: bool) -> None:
        self._allowed = (*_LOCAL, *map(_pattern, allowed))
        self._own, self._is_guarded = (host.lower(), socket.gethostname().lower()), is_guarded
        self._is_loopback = _is_loopback(host)
        # Clients send the same few, and an address takes microseconds to parse.
        self._answers_to = functools.lru_cache(64)(self._is_ours)

    def check(self, headers: Iterable[tuple[bytes, bytes]]) -> None:
        """The names are in lower case."""
        has_origin = is_cross_site = is_visit = False
        for name, value in headers:
            if name == b"host" and not self._answers_to(value):
                raise Forbidden(f"this server does not answer to the Host {_shown(value)}; {_REMEDY}")
            if name == b"origin":
                self.check_origin(value.decode("latin-1"))
                has_origin = True
            elif name == b"sec-fetch-site":
                is_cross_site = value == b"cross-site"
            elif name == b"sec-fetch-dest":
                is_visit = value == b"document"
        # As for an image. The page could not read the answer, but could load models and tell which exist.
        if is_cross_site and not has_origin and not is_visit:
            raise Forbidden("this server does not answer a web page that sends no Origin")

    def check_origin(self, origin: str) -> None:
        """Any page can make its origin `null`, which has no name to allow."""
        name = _name_in(origin.partition("://")[2])
        address = _address(name)
        if not (address and address.is_loopback) and not _matches(name, self._allowed):
            raise Forbidden(f"this server does not answer web pages from {origin[:256]!r}; {_REMEDY}")

    def _is_ours(self, host: bytes) -> bool:
        name = _name_in(host.decode("latin-1"))
        if not host or name in self._own or _matches(name, self._allowed):
            return True
        if address := _address(name):
            return not self._is_loopback or address.is_loopback or address.is_unspecified
        is_private = bool(name) and ("." not in name or _matches(name, _PRIVATE))
        return not self._is_loopback and (self._is_guarded or is_private)


def _pattern(text: str) -> str:
    if address := _address(text.strip("[]")):
        return str(address)
    if not _PATTERN.fullmatch(pattern := text.lower().removesuffix(".")):
        raise ValidationError(
            f"--allow-host takes a name or a pattern, such as '*.example.com', with no scheme or port; "
            f"{text!r} is neither"
        )
    return pattern


def _name_in(authority: str) -> str:
    """Empty if it is malformed."""
    found = _AUTHORITY.fullmatch(authority.strip().lower())
    return found[1] or found[2] if found else ""


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return bool(name) and any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(host: str) -> bool:
    try:
        resolved = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][4][0]
    except OSError:  # Binding it will fail too, and say why.
        return True
    return ipaddress.ip_address(resolved).is_loopback


def _shown(value: bytes) -> str:
    return repr(value[:256].decode("latin-1"))
