"""Requests for one URL: its credentials, where it redirects to, and trying again."""

import asyncio
import contextlib
import functools
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

from fbmodel.errors import SerializationError, require, warn
from fbmodel.storage.remote.transport import RangesIgnored
from fbmodel.storage.urls import redacted

T = TypeVar("T")

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_ATTEMPTS, _FIRST_DELAY = 6, 0.1
_SILENCE_SECONDS, _SILENT_ATTEMPTS = 60, 3
# The hub counts requests in windows of five minutes.
_LONGEST_WAIT = 330
# A shortcut would take these along to the other server, while a redirect leaves them behind.
_PRIVATE_OPTIONS = {"auth", "cookies", "params"}
_PRIVATE_CLIENT_OPTIONS = {"auth", "cookies", "headers"}
_SESSION_CREDENTIALS = {"auth": "authorization", "cookies": "cookie"}
# Of the configured headers, only these go to another origin.
_PUBLIC_HEADERS = ("user-agent", "accept")
_NEEDS_ESCAPING = re.compile(r"[^\w.~!$&'()*+,;=:@/?%-]+|%(?![0-9A-Fa-f]{2})", re.ASCII)


class _Transient(Exception):
    def __init__(self, response: Any) -> None:
        super().__init__(f"the server answered {response.status} {response.reason}")
        self.seconds = _asked_wait(response.headers)


class HttpClient:
    """Once redirected, it asks there for as long as that works, since the hub limits its redirects."""

    def __init__(self, name: str, url: str, headers: Mapping[str, str]) -> None:
        self._name, self._headers = name, dict(headers)
        self._url = _as_given(url)
        self._shortcut: Any = None

    def get(self, headers: Mapping[str, str], receive: Callable[[Any], Awaitable[T]]) -> T:
        fsspec, aiohttp, tenacity = (
            require(package, "http") for package in ("fsspec", "aiohttp", "tenacity")
        )
        # Looked up each time, since fsspec's instances do not survive a fork.
        client = {"trust_env": True, "requote_redirect_url": False}
        client |= fsspec.config.conf.get("https", {}).get("client_kwargs", {})
        filesystem = fsspec.filesystem("https", client_kwargs=client)
        # aiohttp's default limits the whole transfer to five minutes.
        patience = aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
        options = {"timeout": client.get("timeout", patience)} | filesystem.kwargs
        broken = aiohttp.ClientPayloadError, aiohttp.ServerDisconnectedError, aiohttp.ClientOSError
        backoff = tenacity.wait_exponential(_FIRST_DELAY) + tenacity.wait_random(0, _FIRST_DELAY)
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(
                (_Transient, ConnectionError, TimeoutError, asyncio.IncompleteReadError, *broken)
            ),
            wait=lambda state: max(_wait_of(state), backoff(state)),
            stop=_is_hopeless,
            before_sleep=self._announce,
            reraise=True,
        )
        ask = functools.partial(self._ask, filesystem, options, headers, receive)
        try:
            result: T = fsspec.asyn.sync(filesystem.loop, retrying, self._attempt, ask)
        except _Transient as error:
            when = f"in {error.seconds:,.0f} s" if error.seconds else "later"
            answer = redacted(str(error), str(self._url))
            raise SerializationError(f"{self._name}: {answer}; try again {when}") from None
        except aiohttp.TooManyRedirects:
            raise SerializationError(f"{self._name}: the server redirects without end") from None
        return result

    async def _attempt(self, ask: Callable[[Any], Awaitable[T]]) -> T:
        if (shortcut := self._shortcut) is not None:
            try:
                return await ask(shortcut)
            except RangesIgnored:
                raise
            except Exception:
                # It is down or has expired, which servers say in many ways. The first URL may know another.
                self._shortcut = None
        return await ask(self._url)

    async def _ask(
        self,
        filesystem: Any,
        options: dict[str, Any],
        headers: Mapping[str, str],
        receive: Callable[[Any], Awaitable[T]],
        url: Any,
    ) -> T:
        session, client = await filesystem.set_session(), filesystem.client_kwargs
        given = {name.lower(): value for name, value in (options.get("headers", {}) | self._headers).items()}
        public = {name: given.pop(name) for name in _PUBLIC_HEADERS if name in given}
        # A session adds these to every request, wherever it goes.
        defaults = {name.lower() for name in session.headers}.difference(_PUBLIC_HEADERS)
        defaults |= {header for option, header in _SESSION_CREDENTIALS.items() if client.get(option)}

        async def authorize(request: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
            """Any header may be a credential. Set earlier, a token would also clash with one in .netrc."""
            if _origin(request.url) == _origin(self._url):
                request.headers.update(given)
            else:
                self._refuse_exposure(request.url)
                for name in defaults:
                    request.headers.popall(name, None)
            request.headers.update(headers)
            return await send(request)

        sent = options | {"headers": public, "middlewares": [*client.get("middlewares", ()), authorize]}
        has_settings = _PRIVATE_OPTIONS & options.keys() or _PRIVATE_CLIENT_OPTIONS & client.keys()
        async with session.get(url, **sent) as response:
            if response.status in _TRANSIENT_STATUSES:
                raise _Transient(response)
            # A shortcut lacks the first URL's password, which its own server would miss.
            needs_password = self._url.user and _origin(response.url) == _origin(self._url)
            if response.history and response.ok and not has_settings and not needs_password:
                self._shortcut = response.url
            return await receive(response)

    def _refuse_exposure(self, target: Any) -> None:
        """A proxy that ends TLS often redirects like this by mistake."""
        is_downgrade = (self._url.scheme, target.scheme) == ("https", "http")
        if is_downgrade and not set(self._url.query.items()).isdisjoint(target.query.items()):
            raise SerializationError(
                f"{self._name}: the server redirects to plain HTTP, which would send the URL's query "
                "unencrypted; have it redirect to HTTPS"
            )

    def _announce(self, state: Any) -> None:
        if (seconds := _wait_of(state)) > 2:
            warn("%s: waiting %.0f s, as the server asks", self._name, seconds)


def _as_given(url: str) -> Any:
    """A signature covers the URL's own spelling, so only what cannot be sent is escaped."""
    yarl, parts = require("yarl", "http"), urlsplit(url)
    path, query = (_NEEDS_ESCAPING.sub(lambda found: quote(found[0]), text) for text in parts[2:4])
    origin = yarl.URL(f"{parts.scheme}://{parts.netloc}")
    return yarl.URL(f"{origin}{path}{'?' * bool(query)}{query}", encoded=True)


def _origin(url: Any) -> tuple[str, str, int]:
    return url.scheme, url.host, url.port


def _wait_of(state: Any) -> float:
    return float(getattr(state.outcome.exception(), "seconds", 0))


def _is_hopeless(state: Any) -> bool:
    most = _SILENT_ATTEMPTS if isinstance(state.outcome.exception(), TimeoutError) else _ATTEMPTS
    return bool(state.attempt_number >= most or _wait_of(state) > _LONGEST_WAIT)


def _asked_wait(headers: Mapping[str, str]) -> float:
    """From Retry-After, as seconds or a date, or else from the hub's RateLimit."""
    if (asked := headers.get("Retry-After", "").strip()).isdecimal():
        return float(asked)
    with contextlib.suppress(ValueError, OverflowError):
        return max(parsedate_to_datetime(asked).timestamp() - time.time(), 0)
    reset = re.search(r"\br=0; ?t=(\d+)", headers.get("RateLimit", ""))
    return float(reset[1]) if reset else 0
