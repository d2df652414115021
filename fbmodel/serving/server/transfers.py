"""The memory of bodies that are still arriving, or leaving, of which slow clients get only so much."""

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator

from fbmodel.serving.limits import ServingLimits

# A body of this size is not worth counting. The limit on connections bounds those.
SMALL = 64 << 10
# gRPC shows neither the size nor the progress of a message. One that takes this long is feared the largest.
_UNSEEN_SECONDS = 10
# Once the room is full, the oldest uploads go on, so that some end.
_EXEMPT_UPLOADS = 2
# So do those of a modest share of the room, in a little more, so that large ones cannot keep them out.
_MODEST_SHARE, _MORE_ROOM = 1 / 32, 1.25


class Transfer:
    """`since` is when it last got `SMALL` bytes further. It is infinite while the delay is the server's."""

    def __init__(self, abandon: Callable[[], object], size: int, is_seen: bool) -> None:
        self.abandon, self.size, self.is_seen = abandon, size, is_seen
        self.held = self._moved = 0
        self.since = time.monotonic()

    def moved(self, nbytes: int) -> None:
        self._moved += nbytes
        if self._moved >= SMALL:
            self._moved, self.since = 0, time.monotonic()

    def waits_for_server(self) -> None:
        self.since = math.inf


class Transfers:
    """One that has got no further for `stall_seconds` is dropped, but only when the room has run out."""

    def __init__(self, limits: ServingLimits, stall_seconds: float) -> None:
        self._budget, self._largest = limits.max_transfer_size, limits.max_request_size
        self._stall_seconds, self._used = stall_seconds, 0
        self._active: dict[Transfer, None] = {}
        self._waiting: dict[Transfer, asyncio.Future[None]] = {}

    @contextlib.contextmanager
    def tracking(
        self, abandon: Callable[[], object], size: int = 0, *, is_seen: bool = True
    ) -> Iterator[Transfer]:
        """A `size` of 0 is unknown."""
        transfer = Transfer(abandon, size, is_seen)
        self._active[transfer] = None
        try:
            yield transfer
        finally:
            self._end(transfer)

    def hold(self, transfer: Transfer, nbytes: int) -> None:
        self._used += nbytes - transfer.held
        transfer.held = nbytes

    async def room_to_grow(self, transfer: Transfer) -> None:
        if self._may_grow(transfer):
            return
        transfer.waits_for_server()
        self._waiting[transfer] = asyncio.get_running_loop().create_future()
        try:
            await self._waiting[transfer]
        finally:
            del self._waiting[transfer]
            transfer.since = time.monotonic()

    def sweep(self) -> None:
        now = time.monotonic()
        for transfer in self._active:
            if not transfer.is_seen and now - transfer.since > _UNSEEN_SECONDS:
                self.hold(transfer, self._largest)
        slow = [t for t in self._active if t.held and now - t.since > self._stall_seconds]
        is_busy = bool(self._waiting)
        for transfer in sorted(slow, key=lambda transfer: transfer.since):
            if is_busy or self._used > max(self._budget, transfer.held):
                transfer.abandon()
                self._end(transfer)

    def _may_grow(self, transfer: Transfer) -> bool:
        is_modest = (transfer.size or transfer.held) <= _MODEST_SHARE * self._budget
        if self._used < self._budget * (_MORE_ROOM if is_modest else 1):
            return True
        return transfer in itertools.islice(
            (other for other in self._active if other.is_seen), _EXEMPT_UPLOADS
        )

    def _end(self, transfer: Transfer) -> None:
        self._active.pop(transfer, None)
        if transfer.held:
            self.hold(transfer, 0)
            for other, turn in self._waiting.items():
                if not turn.done() and self._may_grow(other):
                    turn.set_result(None)
