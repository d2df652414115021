"""Fetch ranges that are about to be read: neighbours in one request, and several requests at once."""

import bisect
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from fbmodel.storage.mapping import Bytes
from fbmodel.storage.strided_reads import MERGED_BYTES, NEAR_BYTES, REQUESTS_AT_ONCE

_ALIGNMENT = 64
_MOST_HELD = 3 * REQUESTS_AT_ONCE


class _Chunk:
    """`unread` is how much of it is still wanted. At 0 it has been let go, and is never fetched again."""

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end, self.unread = start - start % _ALIGNMENT, end, end - start
        self.first_wanted = start
        self.data: Future[Bytes] | None = None


class ReadAhead:
    """Reading one chunk starts the next few. Reads in any other order are right too, and only slower."""

    def __init__(self, ranges: Iterable[tuple[int, int]], fetch: Callable[[int, int], Bytes]) -> None:
        self._chunks, self._fetch = _merged(ranges), fetch
        self._starts = [chunk.first_wanted for chunk in self._chunks]
        self._held: dict[_Chunk, None] = {}
        self._lock, self._threads = threading.Lock(), ThreadPoolExecutor(REQUESTS_AT_ONCE)

    def read(self, offset: int, length: int) -> Bytes:
        parts = self._parts(offset, length)
        if (first := next(parts)).size == length:
            return first
        data, filled = np.empty(length, np.uint8), first.size
        data[:filled] = first
        for part in parts:
            data[filled : (filled := filled + part.size)] = part
        return data

    def _parts(self, offset: int, length: int) -> Iterator[Bytes]:
        end = offset + length
        while offset < end:
            position = bisect.bisect_right(self._starts, offset) - 1
            chunk = self._chunks[position] if position >= 0 else None
            stop = min(end, chunk.end) if chunk else offset
            if chunk is None or stop <= offset or (data := self._take(position, stop - offset)) is None:
                yield self._fetch(offset, end - offset)
                return
            yield data.result()[offset - chunk.start : stop - chunk.start]
            offset = stop

    def close(self) -> None:
        with self._lock:
            for chunk in self._chunks:
                chunk.data, chunk.unread = None, 0
        self._threads.shutdown(cancel_futures=True)

    def _take(self, position: int, count: int) -> Future[Bytes] | None:
        with self._lock:
            if not (wanted := self._chunks[position]).unread:
                return None
            for chunk in self._chunks[position : position + REQUESTS_AT_ONCE]:
                if chunk.unread and chunk.data is None:
                    chunk.data = self._threads.submit(self._fetch, chunk.start, chunk.end - chunk.start)
                    self._held[chunk] = None
            data, wanted.unread = wanted.data, max(wanted.unread - count, 0)
            # The one in use is the last to be let go for want of room.
            self._held[wanted] = self._held.pop(wanted)
            for chunk in (*([] if wanted.unread else [wanted]), *list(self._held)[:-_MOST_HELD]):
                del self._held[chunk]
                chunk.data, chunk.unread = None, 0
            return data


def _merged(ranges: Iterable[tuple[int, int]]) -> list[_Chunk]:
    """From offsets and sizes, which may overlap."""
    chunks: list[_Chunk] = []
    for offset, size in sorted(set(ranges)):
        end, last = offset + size, chunks[-1] if chunks else None
        if last is not None:
            offset = max(offset, last.end)
            if offset < end and offset - last.end <= NEAR_BYTES and end - last.start <= MERGED_BYTES:
                last.end, last.unread = end, last.unread + end - offset
                continue
        chunks += [
            _Chunk(start, min(start + MERGED_BYTES, end)) for start in range(offset, end, MERGED_BYTES)
        ]
    return chunks
