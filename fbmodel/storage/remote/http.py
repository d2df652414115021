"""Ranges over HTTP. fsspec's own reads hide the response's headers, which are what tell a wrong answer."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import IO, Any, TypeVar

import numpy as np

from fbmodel.errors import SerializationError, require
from fbmodel.storage.mapping import Bytes
from fbmodel.storage.remote.transport import HEAD_BYTES, RangesIgnored, changed

T = TypeVar("T")

_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)")
_TRANSIENT_STATUSES = (429, 500, 502, 503, 504)
_RETRY_DELAYS = (0.1, 0.5)
_SILENCE_SECONDS = 60


class HttpTransport:
    """Every response must carry the size and validators of the first."""

    def __init__(self, name: str, url: str, headers: Mapping[str, str] | None = None) -> None:
        self._name, self._url, self._headers = name, url, dict(headers or {})
        self.size: int | None = None
        self.version = ""
        self.head = b""
        self._validator: str | None = None
        self._request(f"bytes=0-{HEAD_BYTES - 1}", self._open)

    def fetch(self, offset: int, length: int) -> Bytes:
        async def receive(response: Any) -> Bytes:
            self._check_unchanged(response)
            if response.status == 200 and length != self.size:
                raise RangesIgnored
            if response.status != 200 and _span(response)[:2] != (offset, offset + length):
                raise RangesIgnored
            data, filled = np.empty(length, np.uint8), 0
            async for chunk in response.content.iter_any():
                data[filled : filled + len(chunk)] = np.frombuffer(chunk, np.uint8)
                filled += len(chunk)
            if filled != length:
                raise ConnectionError(f"the server sent {filled:,} of {length:,} bytes")
            return data

        return self._request(f"bytes={offset}-{offset + length - 1}", receive)

    def download(self, stream: IO[bytes]) -> None:
        async def receive(response: Any) -> None:
            self._check_unchanged(response)
            stream.seek(0)
            stream.truncate()
            async for chunk in response.content.iter_any():
                stream.write(chunk)

        self._request(None, receive)

    async def _open(self, response: Any) -> None:
        if response.status == 416:
            self.size = 0
            return
        self._validator, self.version = _validator(response.headers), _version(response.headers)
        self.size = _total_size(response)
        start, end, _ = _span(response) if response.status == 206 else (0, self.size, None)
        if start == 0 and end is not None:
            self.head = await response.content.readexactly(min(end, HEAD_BYTES))

    def _check_unchanged(self, response: Any) -> None:
        size = _total_size(response)
        resized = None not in (size, self.size) and size != self.size
        if response.status == 416 or resized or _validator(response.headers) != self._validator:
            raise changed(self._name)

    def _request(self, span: str | None, receive: Callable[[Any], Awaitable[T]]) -> T:
        fsspec, aiohttp = require("fsspec", "remote"), require("aiohttp", "remote")
        # Looked up each time, since fsspec's instances do not survive a fork.
        client = {"trust_env": True} | fsspec.config.conf.get("https", {}).get("client_kwargs", {})
        filesystem = fsspec.filesystem("https", client_kwargs=client)
        # aiohttp's default limits the whole transfer to five minutes.
        patience = aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
        options = {"timeout": client.get("timeout", patience)} | filesystem.kwargs
        headers = options.pop("headers", {}) | self._headers | {"Accept-Encoding": "identity"}
        if span is not None:
            headers["Range"] = span

        async def attempt() -> T:
            session = await filesystem.set_session()
            async with session.get(filesystem.encode_url(self._url), headers=headers, **options) as response:
                self._check_status(response)
                return await receive(response)

        async def retrying() -> T:
            broken = aiohttp.ClientPayloadError, aiohttp.ServerDisconnectedError, aiohttp.ClientOSError
            for delay in _RETRY_DELAYS:
                try:
                    return await attempt()
                except (ConnectionError, asyncio.IncompleteReadError, *broken):
                    await asyncio.sleep(delay)
            return await attempt()

        result: T = fsspec.asyn.sync(filesystem.loop, retrying)
        return result

    def _check_status(self, response: Any) -> None:
        answer = f"the server answered {response.status} {response.reason}"
        if response.status in (404, 410):
            raise FileNotFoundError(self._name)
        if response.status in _TRANSIENT_STATUSES:
            raise ConnectionError(answer)
        if response.status not in (200, 206, 416):
            raise SerializationError(f"{self._name}: {answer}; check the address and your credentials")


def _is_encoded(response: Any) -> bool:
    """Sizes and ranges then count compressed bytes, and are of no use."""
    return response.headers.get("Content-Encoding", "").lower() not in ("", "identity")


def _span(response: Any) -> tuple[int | None, int | None, int | None]:
    """Where a partial response starts and ends, and the size of the whole."""
    match = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    if match is None or _is_encoded(response):
        return None, None, None
    return int(match[1]), int(match[2]) + 1, None if match[3] == "*" else int(match[3])


def _total_size(response: Any) -> int | None:
    if response.status == 206:
        return _span(response)[2]
    return None if _is_encoded(response) else response.content_length


def _validator(headers: Mapping[str, str]) -> str | None:
    return headers.get("ETag") or headers.get("Last-Modified")


def _version(headers: Mapping[str, str]) -> str:
    """The validator, if any change of the bytes is sure to change it."""
    if tag := headers.get("ETag"):
        return "" if tag.startswith("W/") else tag
    try:
        age = parsedate_to_datetime(headers["Date"]) - parsedate_to_datetime(headers["Last-Modified"])
    except (KeyError, ValueError, TypeError):
        return ""
    # A file written in this very second could be written again under the same date.
    return headers["Last-Modified"] if age.total_seconds() > 1 else ""
