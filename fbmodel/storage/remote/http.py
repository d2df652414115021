"""Ranges over HTTP. fsspec's own reads hide the response's headers, which are what tell a wrong answer."""

import re
from collections.abc import Awaitable, Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import IO, Any, TypeVar

import numpy as np

from fbmodel.errors import SerializationError
from fbmodel.storage.mapping import Bytes
from fbmodel.storage.remote.http_client import HttpClient
from fbmodel.storage.remote.transport import HEAD_BYTES, RangesIgnored, changed
from fbmodel.storage.urls import redacted

T = TypeVar("T")

_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)")


class HttpTransport:
    """Every response must carry the size and validators of the first."""

    def __init__(self, name: str, url: str, headers: Mapping[str, str] | None = None) -> None:
        self._name, self._url, self._client = name, url, HttpClient(name, url, headers or {})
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
            view = data.data
            async for chunk, _ in response.content.iter_chunks():
                view[filled : (filled := filled + len(chunk))] = chunk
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
        async def checked(response: Any) -> T:
            self._check_status(response)
            return await receive(response)

        return self._client.get({"Accept-Encoding": "identity"} | ({"Range": span} if span else {}), checked)

    def _check_status(self, response: Any) -> None:
        if response.status in (404, 410):
            raise FileNotFoundError(self._name)
        if response.status not in (200, 206, 416):
            # The hub says here what to do, as for a gated repository.
            remedy = response.headers.get("X-Error-Message", "check the address and your credentials")
            answer = redacted(redacted(f"{response.reason}; {remedy}", self._url), str(response.url))
            raise SerializationError(f"{self._name}: the server answered {response.status} {answer}")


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
