"""One model's finished texts, from which a prompt takes the keys and values of its longest cached prefix."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from fbmodel.text.stepping.kv_cache import KVCache, KVSlot, Layout, token_bytes
from fbmodel.text.stepping.memory import CachedText, KeyValueMemory

_LEAST_SPARE, _CAPACITY_MULTIPLE = 128, 16


class PromptCache:
    """No text has over `longest` tokens. What is cached goes when this does."""

    def __init__(self, memory: KeyValueMemory, layout: Layout, longest: int) -> None:
        self.memory, self._layout, self._longest = memory, layout, longest
        self.token_bytes = token_bytes(layout)
        with memory.lock:
            self._texts = memory.cached_texts[self] = []

    def capacity_for(self, length: int, *, spare: float = 0.125) -> int:
        """With some to grow in, so that a text is seldom moved."""
        capacity = length + max(int(spare * length), _LEAST_SPARE)
        most = min(self._longest, self.memory.limit // self.token_bytes)
        return max(min(capacity + -capacity % _CAPACITY_MULTIPLE, most), length)

    def new_slot(self, capacity: int, rows: int = 1) -> KVSlot | None:
        """The first row of a new `KVCache`. None for want of memory."""
        reservation = self.memory.reserve(rows * capacity * self.token_bytes)
        return KVSlot(KVCache(self._layout, rows, capacity, reservation)) if reservation else None

    def lookup(
        self, scope: Hashable, prompt: list[int], running: Sequence[CachedText]
    ) -> tuple[KVSlot, int] | None:
        """A slot for the prompt, and how many of its tokens are there already. None for want of memory."""
        with self.memory.lock:
            if found := self._found(scope, prompt, running):
                return found
            # What it would have copied from may have been in the way.
            slot = self.new_slot(self.capacity_for(len(prompt)))
            return (slot, 0) if slot else None

    def insert(self, scope: Hashable, text: list[int], slot: KVSlot) -> None:
        """As much of its start as the budget holds. A slot that is alone in its array may be kept."""
        most = self.memory.prompt_cache // self.token_bytes
        if self.memory.is_being_changed or not len(tokens := np.array(text[:most], np.int64)):
            return
        with self.memory.lock:
            if self._has_already(scope, tokens):
                return
            if slot.kv.rows > 1 or slot.kv.capacity > most:
                if not (smaller := self.new_slot(min(self.capacity_for(len(tokens)), most))):
                    return
                slot = smaller.fill(slot, 0, len(tokens))
            self._texts.append(CachedText(scope, tokens, slot))
            self.memory.trim()

    def _has_already(self, scope: Hashable, tokens: NDArray[np.int64]) -> bool:
        """Texts that it goes on from are forgotten."""
        for cached in [cached for cached in self._texts if cached.scope == scope]:
            if (same := common_length(cached.tokens, tokens)) == len(tokens) and not cached.slot.start:
                cached.touch()
                return True
            if same == len(cached.tokens):
                self._texts.remove(cached)
        return False

    def _found(
        self, scope: Hashable, prompt: list[int], running: Sequence[CachedText]
    ) -> tuple[KVSlot, int] | None:
        # The last token is always read, for its logits.
        if not (parts := _parts(scope, np.array(prompt[:-1], np.int64), [*self._texts, *running])):
            return None
        length = parts[-1][2]
        for cached, _, _ in reversed(parts):
            cached.touch()
        first, _, same = parts[0]
        if first in self._texts and len(prompt) <= first.slot.kv.capacity and len(first.tokens) <= 2 * same:
            slot = self._taken_over(first, same)
            del parts[0]
        elif new := self.new_slot(self.capacity_for(len(prompt))):
            slot = new
        else:
            return None
        for cached, begin, end in parts:
            slot.fill(cached.slot, begin, end)
        return slot, length

    def _taken_over(self, cached: CachedText, same: int) -> KVSlot:
        """So a conversation's next turn copies nothing. Only the end in which the two differ is set aside."""
        self._texts.remove(cached)
        if (rest := len(cached.tokens) - same) and (slot := self.new_slot(rest)):
            slot = slot._replace(start=same).fill(cached.slot, same, len(cached.tokens))
            self._texts.append(CachedText(cached.scope, cached.tokens, slot))
        return cached.slot


def _parts(
    scope: Hashable, sought: NDArray[np.int64], texts: list[CachedText]
) -> list[tuple[CachedText, int, int]]:
    """The texts that have its longest prefix between them, each with where its part begins and ends."""
    alike = {cached: common_length(cached.tokens, sought) for cached in texts if cached.scope == scope}
    parts, length = [], 0
    while useful := [cached for cached, same in alike.items() if cached.slot.start <= length < same]:
        best = max(useful, key=alike.__getitem__)
        parts.append((best, length, length := alike[best]))
    return parts


def common_length(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    size = min(len(first), len(second))
    differs = first[:size] != second[:size]
    return int(differs.argmax()) if differs.any() else size
