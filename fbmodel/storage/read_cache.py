"""Where each read is costly, a parser's many small ones are answered from whole blocks."""

from collections.abc import Callable

_BLOCK_BYTES = 64 << 10


class ReadCache:
    """The blocks of a file of `size` bytes that have been fetched so far."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._blocks: dict[int, bytes] = {}

    def read(self, offset: int, length: int, fetch: Callable[[int, int], bytes]) -> bytes:
        """Whatever is missing comes from one call of `fetch(offset, length)`."""
        numbers = range(offset // _BLOCK_BYTES, (offset + length - 1) // _BLOCK_BYTES + 1)
        if missing := [number for number in numbers if number not in self._blocks]:
            start, end = missing[0] * _BLOCK_BYTES, min((missing[-1] + 1) * _BLOCK_BYTES, self._size)
            data = fetch(start, end - start)
            for number, place in enumerate(range(0, end - start, _BLOCK_BYTES), missing[0]):
                self._blocks[number] = data[place : place + _BLOCK_BYTES]
        skipped = offset % _BLOCK_BYTES
        return b"".join(self._blocks[number] for number in numbers)[skipped : skipped + length]
