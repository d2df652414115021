"""A server's models take turns at the cores, and the one that has had them least goes next.

Runs that go on side by side each wait for threads of their own that the others have pushed off a core.
So a short run beside a long one takes many times as long, and neither gains.
"""

import collections
import math
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from fbmodel.runtime.executable import in_turn

T = TypeVar("T")

# A run keeps other models from the cores for this long at most, and then goes on beside theirs.
LONGEST_TURN = 0.1
# The cores wait this long at most for a model that is behind and should be back, such as for a lone client.
LONGEST_GAP = 0.015
# Runs that usually take less than this take no turns, since handing one over would cost as much.
SHORTEST_TURN = 0.001
# Beside runs of twice their length, short ones pay less for their time, since those leave the caches cold.
_PRICE_OF_SHORT_RUNS = 0.8
_WEIGHT_OF_LATEST = 0.25
# For so long after a model had to wait for another, it is likely to again.
_CONTENDED_SECONDS = 1


class Turn:
    def __init__(self, account: "CpuAccount") -> None:
        self.account, self.began = account, math.inf
        self.wake: Callable[[], object] = lambda: None

    @property
    def has_begun(self) -> bool:
        return self.began < math.inf


class CpuAccount:
    """One model's time on the cores. `used` is the time of its turns, and of the short gaps between them."""

    def __init__(self, cores: "CoreScheduler") -> None:
        self._cores = cores
        self.used = self.usual_run = self.last_run = self.charged_until = 0.0
        self.ended = -math.inf
        # Two, so that one pause of a client does not cost it a turn.
        self.gaps = collections.deque([math.inf], maxlen=2)
        self.running: list[Turn] = []
        self.waiting: collections.deque[Turn] = collections.deque()

    @property
    def is_contended(self) -> bool:
        """Whether any model has had to wait for its turn, during this one's last run or lately."""
        return time.monotonic() < self._cores.last_wait + self.last_run + _CONTENDED_SECONDS

    def call(self, function: Callable[[], T]) -> T:
        """Every run that `function` makes waits for its turn."""
        token = in_turn.set(self.in_turn)
        try:
            return function()
        finally:
            in_turn.reset(token)

    def in_turn(self, run: Callable[[], T]) -> T:
        turn = self._cores.wait_for_turn(self) if self.usual_run >= SHORTEST_TURN else None
        began = time.monotonic()
        try:
            return run()
        finally:
            self.last_run = time.monotonic() - began
            seconds = min(self.last_run, LONGEST_TURN)
            self.usual_run += (seconds - self.usual_run) * (_WEIGHT_OF_LATEST if self.usual_run else 1)
            if turn:
                self._cores.give_back(turn)


class FairQueue:
    """Whose turn it is, where `places` runs at once keep the cores busy. It has no clock and no lock."""

    def __init__(self, places: int) -> None:
        self._places = places
        self._active: dict[CpuAccount, None] = {}
        # What the last to begin had used. A model saves up nothing while it has no work.
        self._level = 0.0

    @property
    def first(self) -> Turn | None:
        waiting = [account for account in self._active if account.waiting]
        return min(waiting, key=lambda account: account.used).waiting[0] if waiting else None

    def ask(self, account: CpuAccount, now: float) -> Turn:
        if not account.running and not account.waiting:
            account.gaps.append(gap := now - account.ended)
            # In a short one it chose tokens or answered a client, or the cores waited for it.
            account.used += self._price(account) * gap if gap < LONGEST_GAP else 0
        self._charge(account, now)
        account.used = max(account.used, self._level)
        account.waiting.append(turn := Turn(account))
        self._active[account] = None
        return turn

    def end(self, turn: Turn, now: float) -> None:
        self._charge(turn.account, now)
        turn.account.running.remove(turn)
        turn.account.ended = now

    def advance(self, now: float) -> float:
        """Begin the turns that are due. Gives the time at which to look again, if nothing ends before."""
        for account in list(self._active):
            if account.running:
                self._charge(account, now)
            elif not account.waiting and now >= account.ended + LONGEST_GAP:
                del self._active[account]
        while turn := self.first:
            if (until := self._held_until(account := turn.account, now)) > now:
                return until
            account.running.append(account.waiting.popleft())
            turn.began = account.charged_until = now
            self._level = max(self._level, account.used)
            turn.wake()
        return math.inf

    def _held_until(self, asking: CpuAccount, now: float) -> float:
        others = [account for account in self._active if account is not asking]
        awaited = [account for account in others if _is_worth_awaiting(account, asking)]
        ends = [end for account in others for end in _ends(account, now)]
        if not (ends or awaited):
            return now  # How many of its own go on at once is for its queue to say.
        ends += _ends(asking, now)
        if len(ends) + len(awaited) < self._places:
            return now
        return min(ends + [account.ended + LONGEST_GAP for account in awaited])

    def _charge(self, account: CpuAccount, now: float) -> None:
        since, account.charged_until = account.charged_until, now
        spans = [max(min(now, turn.began + LONGEST_TURN) - since, 0) for turn in account.running]
        account.used += self._price(account) * min(sum(spans), self._places * max(spans, default=0))

    def _price(self, account: CpuAccount) -> float:
        is_short = any(other.usual_run > 2 * account.usual_run for other in self._active)
        return _PRICE_OF_SHORT_RUNS if is_short else 1


def _ends(account: CpuAccount, now: float) -> list[float]:
    """When its runs cease to keep others out."""
    return [end for turn in account.running if (end := turn.began + LONGEST_TURN) > now]


def _is_worth_awaiting(account: CpuAccount, asking: CpuAccount) -> bool:
    """Where the other's run is no longer than its own round, it keeps half of its rate without that."""
    if account.running or account.waiting or account.used >= asking.used:
        return False
    return (gap := min(account.gaps)) < LONGEST_GAP and account.usual_run + gap < asking.usual_run


class CoreScheduler:
    """A `FairQueue` for threads. Of those that wait, only the first watches the time."""

    def __init__(self, places: int) -> None:
        self._queue, self._lock = FairQueue(places), threading.Lock()
        self.last_wait = -math.inf

    def wait_for_turn(self, account: CpuAccount) -> Turn:
        with self._lock:
            turn = self._queue.ask(account, now := time.monotonic())
            until = self._advance(now, turn)
            if not turn.has_begun:
                self.last_wait = now
                turn.wake = (changed := threading.Condition(self._lock)).notify
            while not turn.has_begun:
                changed.wait(until - now if turn is self._queue.first else None)
                if not turn.has_begun:
                    until = self._advance(now := time.monotonic(), turn)
            return turn

    def give_back(self, turn: Turn) -> None:
        with self._lock:
            self._queue.end(turn, now := time.monotonic())
            self._advance(now, turn)

    def _advance(self, now: float, own: Turn) -> float:
        until = self._queue.advance(now)
        if until < math.inf and (first := self._queue.first) and first is not own:
            first.wake()
        return until
