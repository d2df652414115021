"""The memory of bodies that are still arriving or leaving, of which slow clients get only so much."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Iterator

# A body of this size is not worth counting. The limit on connections bounds those.
SMALL = 64 << 10
# A transfer is slow once `SMALL` bytes have taken this long.
_SLOW_SECONDS = 2
# gRPC shows neither the size nor the progress of a message. One that takes this long is feared the largest.
_UNSEEN_SECONDS = 10


class Transfer:
    def __init__(self, abandon: Callable[[], object], is_seen: bool) -> None:
        self.abandon, self.is_seen = abandon, is_seen
        self.nbytes = self._moved = 0
        self.since = time.monotonic()

    def moved(self, nbytes: int) -> None:
        self._moved += nbytes
        if self._moved >= SMALL:
            self._moved, self.since = 0, time.monotonic()

    def has_arrived(self) -> None:
        """Any further delay is the server's."""
        self.since = math.inf


class Transfers:
    """An upload waits its turn for room. The slow lose theirs only when the room has run out."""

    def __init__(self, budget: int, largest: int) -> None:
        self._budget, self._largest, self._used = budget, largest, 0
        self._active: set[Transfer] = set()
        self._waiting: dict[asyncio.Future[None], tuple[Transfer, int]] = {}

    @contextlib.contextmanager
    def watching(
        self, abandon: Callable[[], object], nbytes: int = 0, *, is_seen: bool = True
    ) -> Iterator[Transfer]:
        """`nbytes` are held already."""
        self._active.add(transfer := Transfer(abandon, is_seen))
        self._charge(transfer, nbytes)
        try:
            yield transfer
        finally:
            self._end(transfer)

    async def reserve(self, transfer: Transfer, nbytes: int) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._waiting[turn] = transfer, nbytes
        self._grant()
        try:
            await turn
        finally:
            self._waiting.pop(turn, None)

    def sweep(self) -> None:
        now = time.monotonic()
        for transfer in self._active:
            if not transfer.is_seen and now - transfer.since > _UNSEEN_SECONDS:
                self._charge(transfer, self._largest)
        slow = [t for t in self._active if t.nbytes and now - t.since > _SLOW_SECONDS]
        for transfer in sorted(slow, key=lambda transfer: transfer.since):
            if self._waiting or self._used > max(self._budget, transfer.nbytes):
                transfer.abandon()
                self._end(transfer)

    def _charge(self, transfer: Transfer, nbytes: int) -> None:
        self._used += nbytes - transfer.nbytes
        transfer.nbytes = nbytes

    def _end(self, transfer: Transfer) -> None:
        self._active.discard(transfer)
        self._charge(transfer, 0)
        self._grant()

    def _grant(self) -> None:
        while self._waiting:
            turn, (transfer, nbytes) = next(iter(self._waiting.items()))
            if not turn.cancelled():
                if self._used and self._used + nbytes > self._budget:
                    return
                self._charge(transfer, nbytes)
                transfer.since = time.monotonic()
                turn.set_result(None)
            del self._waiting[turn]
