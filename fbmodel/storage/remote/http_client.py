"""Requests for one URL: its credentials, where it redirects to, and trying again."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

from fbmodel.errors import SerializationError, require
from fbmodel.storage.urls import without_credentials

T = TypeVar("T")

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_ATTEMPTS, _FIRST_DELAY = 6, 0.1
_SILENCE_SECONDS, _SILENT_ATTEMPTS = 60, 3
# The hub counts requests in windows of five minutes.
_LONGEST_WAIT = 330
# A shortcut would take these along to the other server, while a redirect leaves them behind.
_PRIVATE_OPTIONS = {"auth", "cookies", "params"}
_PRIVATE_CLIENT_OPTIONS = {"auth", "cookies", "headers"}
_NEEDS_ESCAPING = re.compile(r"[^\w.~!$&'()*+,;=:@/?%-]+|%(?![0-9A-Fa-f]{2})", re.ASCII)


class _Transient(Exception):
    def __init__(self, response: Any) -> None:
        super().__init__(f"the server answered {response.status} {response.reason}")
        self.seconds = _asked_wait(response.headers)


class HttpClient:
    """Once redirected, it asks there for as long as that works, since the hub limits its redirects."""

    def __init__(self, name: str, url: str, headers: Mapping[str, str]) -> None:
        self._name, self._headers = name, dict(headers)
        self._url = self._shortcut = _as_given(url)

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
        try:
            result: T = fsspec.asyn.sync(
                filesystem.loop, retrying, self._attempt, filesystem, options, headers, receive
            )
        except _Transient as error:
            when = f"in {error.seconds:,.0f} s" if error.seconds else "later"
            raise SerializationError(f"{self._name}: {error}; try again {when}") from None
        except aiohttp.TooManyRedirects:
            raise SerializationError(f"{self._name}: the server redirects without end") from None
        return result

    async def _attempt(
        self,
        filesystem: Any,
        options: dict[str, Any],
        headers: Mapping[str, str],
        receive: Callable[[Any], Awaitable[T]],
    ) -> T:
        session, url = await filesystem.set_session(), self._shortcut
        given = {name.lower(): value for name, value in (options.get("headers", {}) | self._headers).items()}
        secrets = {name: given.pop(name) for name in ("authorization", "cookie") if name in given}

        async def authorize(request: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
            """As an ordinary header, aiohttp would refuse a token beside an entry in .netrc."""
            if request.url.origin() == self._url.origin():
                request.headers.update(secrets)
            return await send(request)

        client = filesystem.client_kwargs
        sent = options | {
            "headers": given | dict(headers),
            "middlewares": [*client.get("middlewares", ()), authorize],
        }
        has_settings = _PRIVATE_OPTIONS & options.keys() or _PRIVATE_CLIENT_OPTIONS & client.keys()
        async with session.get(url, **sent) as response:
            if response.status in _TRANSIENT_STATUSES:
                raise _Transient(response)
            has_expired = url != self._url and 400 <= response.status < 500 and response.status != 416
            if not has_expired:
                if response.history and response.ok and not has_settings:
                    self._shortcut = response.url
                return await receive(response)
        self._shortcut = self._url
        return await self._attempt(filesystem, options, headers, receive)

    def _announce(self, state: Any) -> None:
        if (seconds := _wait_of(state)) > 2:
            logging.getLogger("fbmodel").warning(
                "%s: waiting %.0f s, as the server asks", without_credentials(self._name), seconds
            )


def _as_given(url: str) -> Any:
    """A signature covers the URL's own spelling, so only what cannot be sent is escaped."""
    yarl, parts = require("yarl", "http"), urlsplit(url)
    path, query = (_NEEDS_ESCAPING.sub(lambda found: quote(found[0]), text) for text in parts[2:4])
    origin = yarl.URL(f"{parts.scheme}://{parts.netloc}")
    return yarl.URL(f"{origin}{path}{'?' * bool(query)}{query}", encoded=True)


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
