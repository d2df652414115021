"""Where each read is costly, a parser's many small ones are answered from whole chunks."""

from collections.abc import Callable

_CHUNK_BYTES = 64 << 10


class ReadCache:
    """The chunks of a file of `size` bytes that have been fetched so far."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._chunks: dict[int, bytes] = {}

    def read(self, offset: int, length: int, fetch: Callable[[int, int], bytes]) -> bytes:
        """Whatever is missing comes from one call of `fetch(offset, length)`."""
        numbers = range(offset // _CHUNK_BYTES, (offset + length - 1) // _CHUNK_BYTES + 1)
        if missing := [number for number in numbers if number not in self._chunks]:
            start, end = missing[0] * _CHUNK_BYTES, min((missing[-1] + 1) * _CHUNK_BYTES, self._size)
            data = fetch(start, end - start)
            for number, place in enumerate(range(0, end - start, _CHUNK_BYTES), missing[0]):
                self._chunks[number] = data[place : place + _CHUNK_BYTES]
        skipped = offset % _CHUNK_BYTES
        return b"".join(self._chunks[number] for number in numbers)[skipped : skipped + length]
