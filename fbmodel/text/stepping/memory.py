"""The limits on keys and values, which several models may share."""

import functools
import itertools
import threading
import weakref
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ExecutionError, LimitError
from fbmodel.runtime.cores import usable_memory
from fbmodel.storage.system import after_fork
from fbmodel.text.stepping.kv_cache import KVSlot, Reservation

_PROMPT_CACHE = 2 << 30
# Each prompt is compared with all of them.
_MOST_CACHED = 256
_clock = itertools.count()


class MemoryInUse(ExecutionError):
    """Other generations hold the memory, so a later try may succeed."""


class CachedText:
    """Tokens, whose keys and values are at `slot` from its `start` on. Only their `scope` may use them."""

    def __init__(self, scope: Hashable, tokens: NDArray[np.int64], slot: KVSlot) -> None:
        self.scope, self.tokens, self.slot = scope, tokens, slot
        self.touch()

    def touch(self) -> None:
        self.last_use = next(_clock)


class KeyValueMemory:
    """All keys and values take at most `limit` bytes, and those of finished texts at most `prompt_cache`.

    The defaults are for one of so many `processes`. Hold `lock` to use `cached_texts`.
    """

    def __init__(self, prompt_cache: int | None = None, limit: int | None = None, processes: int = 1) -> None:
        for name, value, least in (("prompt_cache", prompt_cache, 0), ("key_value_memory", limit, 1)):
            if value is not None and not (isinstance(value, int) and value >= least):
                raise ValueError(f"{name} must be a number of bytes, {least} or more, and not {value!r}")
        share = usable_memory() // processes
        self.limit = limit or max(share // 2, prompt_cache or 0)
        self.prompt_cache = min(_PROMPT_CACHE, share // 8) if prompt_cache is None else prompt_cache
        self.lock = threading.RLock()
        # By the model, with which they go.
        self.cached_texts: weakref.WeakKeyDictionary[object, list[CachedText]] = weakref.WeakKeyDictionary()
        self._reservations: weakref.WeakSet[Reservation] = weakref.WeakSet()
        _memories.add(self)

    @property
    def is_being_changed(self) -> bool:
        """By this very thread. The collector may close a dropped stream at any line."""
        return bool(self.lock._is_owned())  # type: ignore[attr-defined]

    @property
    def used(self) -> int:
        with self.lock:
            return sum(reservation.nbytes for reservation in self._reservations)

    def reserve(self, nbytes: int) -> Reservation | None:
        """Finished texts are forgotten to make room, if that can help."""
        with self.lock:
            if self.used - self._cached_bytes() + nbytes > self.limit:
                return None
            while self.used + nbytes > self.limit:
                if not self._evict_oldest():
                    return None
            self._reservations.add(reservation := Reservation(nbytes))
            return reservation

    def trim(self) -> None:
        with self.lock:
            while self._cached_bytes() > self.prompt_cache:
                self._evict_oldest()
            for texts in self.cached_texts.values():
                while len(texts) > _MOST_CACHED:
                    texts.remove(min(texts, key=lambda text: text.last_use))

    def shortage(self, nbytes: int) -> ExecutionError | LimitError:
        """What to raise for a reservation that failed, and cannot wait."""
        if nbytes <= self.limit:
            return MemoryInUse("other generations hold all the memory for keys and values")
        return LimitError(
            f"this text's keys and values take {nbytes:,} bytes, and the limit is {self.limit:,}; "
            "shorten it, or raise key_value_memory, which is --key-value-memory to the server"
        )

    def _cached_bytes(self) -> int:
        return sum(text.slot.kv.nbytes for texts in self.cached_texts.values() for text in texts)

    def _evict_oldest(self) -> bool:
        if not (lists := list(filter(None, self.cached_texts.values()))):
            return False
        oldest = [(min(texts, key=lambda text: text.last_use), texts) for texts in lists]
        text, texts = min(oldest, key=lambda pair: pair[0].last_use)
        texts.remove(text)
        return True


@functools.cache
def common_memory() -> KeyValueMemory:
    """For all the models of this process that were given no limits of their own."""
    return KeyValueMemory()


_memories: weakref.WeakSet[KeyValueMemory] = weakref.WeakSet()


def _start_afresh() -> None:
    """A forked child lacks the thread that may have held a lock."""
    common_memory.cache_clear()
    for memory in _memories:
        memory.lock = threading.RLock()


after_fork(_start_afresh)
