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
    def __init__(self, share: "Share") -> None:
        self.share, self.began = share, math.inf
        self.wake: Callable[[], object] = lambda: None

    @property
    def has_begun(self) -> bool:
        return self.began < math.inf


class Share:
    """One model's account. `used` is the time of its turns, and of the short gaps between them."""

    def __init__(self, cores: "Cores") -> None:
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


class Rota:
    """Whose turn it is, where `places` runs at once keep the cores busy. It has no clock and no lock."""

    def __init__(self, places: int) -> None:
        self._places = places
        self._active: dict[Share, None] = {}
        # What the last to begin had used. A model saves up nothing while it has no work.
        self._level = 0.0

    @property
    def first(self) -> Turn | None:
        waiting = [share for share in self._active if share.waiting]
        return min(waiting, key=lambda share: share.used).waiting[0] if waiting else None

    def ask(self, share: Share, now: float) -> Turn:
        if not share.running and not share.waiting:
            share.gaps.append(gap := now - share.ended)
            # In a short one it chose tokens or answered a client, or the cores waited for it.
            share.used += self._price(share) * gap if gap < LONGEST_GAP else 0
        self._charge(share, now)
        share.used = max(share.used, self._level)
        share.waiting.append(turn := Turn(share))
        self._active[share] = None
        return turn

    def end(self, turn: Turn, now: float) -> None:
        self._charge(turn.share, now)
        turn.share.running.remove(turn)
        turn.share.ended = now

    def advance(self, now: float) -> float:
        """Begin the turns that are due. Gives the time at which to look again, if nothing ends before."""
        for share in list(self._active):
            if share.running:
                self._charge(share, now)
            elif not share.waiting and now >= share.ended + LONGEST_GAP:
                del self._active[share]
        while turn := self.first:
            if (until := self._held_until(share := turn.share, now)) > now:
                return until
            share.running.append(share.waiting.popleft())
            turn.began = share.charged_until = now
            self._level = max(self._level, share.used)
            turn.wake()
        return math.inf

    def _held_until(self, asking: Share, now: float) -> float:
        others = [share for share in self._active if share is not asking]
        awaited = [share for share in others if _is_worth_awaiting(share, asking)]
        ends = [end for share in others for end in _ends(share, now)]
        if not (ends or awaited):
            return now  # How many of its own go on at once is for its queue to say.
        ends += _ends(asking, now)
        if len(ends) + len(awaited) < self._places:
            return now
        return min(ends + [share.ended + LONGEST_GAP for share in awaited])

    def _charge(self, share: Share, now: float) -> None:
        since, share.charged_until = share.charged_until, now
        spans = [max(min(now, turn.began + LONGEST_TURN) - since, 0) for turn in share.running]
        share.used += self._price(share) * min(sum(spans), self._places * max(spans, default=0))

    def _price(self, share: Share) -> float:
        is_short = any(other.usual_run > 2 * share.usual_run for other in self._active)
        return _PRICE_OF_SHORT_RUNS if is_short else 1


def _ends(share: Share, now: float) -> list[float]:
    """When its runs cease to keep others out."""
    return [end for turn in share.running if (end := turn.began + LONGEST_TURN) > now]


def _is_worth_awaiting(share: Share, asking: Share) -> bool:
    """Where the other's run is no longer than its own round, it keeps half of its rate without that."""
    if share.running or share.waiting or share.used >= asking.used:
        return False
    return (gap := min(share.gaps)) < LONGEST_GAP and share.usual_run + gap < asking.usual_run


class Cores:
    """A rota for threads. Of those that wait, only the first watches the time."""

    def __init__(self, places: int) -> None:
        self._rota, self._lock = Rota(places), threading.Lock()
        self.last_wait = -math.inf

    def wait_for_turn(self, share: Share) -> Turn:
        with self._lock:
            turn = self._rota.ask(share, now := time.monotonic())
            until = self._advance(now, turn)
            if not turn.has_begun:
                self.last_wait = now
                turn.wake = (changed := threading.Condition(self._lock)).notify
            while not turn.has_begun:
                changed.wait(until - now if turn is self._rota.first else None)
                if not turn.has_begun:
                    until = self._advance(now := time.monotonic(), turn)
            return turn

    def give_back(self, turn: Turn) -> None:
        with self._lock:
            self._rota.end(turn, now := time.monotonic())
            self._advance(now, turn)

    def _advance(self, now: float, own: Turn) -> float:
        until = self._rota.advance(now)
        if until < math.inf and (first := self._rota.first) and first is not own:
            first.wake()
        return until
