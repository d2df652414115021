"""One model's remembered texts, from which a prompt takes the keys and values of its longest known start."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from fbmodel.text.stepping.keys_values import KeysValues, Layout, Place, token_bytes
from fbmodel.text.stepping.memory import KeyValueMemory, Known

_LEAST_SPARE, _ROOM_MULTIPLE = 128, 16


class PromptCache:
    """No text has over `longest` tokens. What is remembered goes when this does."""

    def __init__(self, memory: KeyValueMemory, layout: Layout, longest: int) -> None:
        self.memory, self._layout, self._longest = memory, layout, longest
        self.token_bytes = token_bytes(layout)
        with memory.lock:
            self._texts = memory.remembered[self] = []

    def room_for(self, length: int, *, spare: float = 0.125) -> int:
        """With some to grow in, so that a text is seldom moved."""
        room = length + max(int(spare * length), _LEAST_SPARE)
        most = min(self._longest, self.memory.limit // self.token_bytes)
        return max(min(room + -room % _ROOM_MULTIPLE, most), length)

    def new_store(self, room: int, rows: int = 1) -> KeysValues | None:
        claim = self.memory.claim(rows * room * self.token_bytes)
        return KeysValues(self._layout, rows, room, claim) if claim else None

    def recall(
        self, scope: Hashable, prompt: list[int], running: Sequence[Known]
    ) -> tuple[Place, int] | None:
        """A place for the prompt, and how many of its tokens are there already. None for want of memory."""
        with self.memory.lock:
            if found := self._recalled(scope, prompt, running):
                return found
            # What it would have copied from may have been in the way.
            store = self.new_store(self.room_for(len(prompt)))
            return (Place(store), 0) if store else None

    def remember(self, scope: Hashable, text: list[int], place: Place) -> None:
        """As much of its start as the budget holds. A place with a store to itself may be kept as it is."""
        most = self.memory.prompt_cache // self.token_bytes
        if self.memory.is_being_changed or not len(tokens := np.array(text[:most], np.int64)):
            return
        with self.memory.lock:
            if self._has_already(scope, tokens):
                return
            if place.store.rows > 1 or place.store.room > most:
                if not (store := self.new_store(min(self.room_for(len(tokens)), most))):
                    return
                Place(store).fill(place, 0, len(tokens))
                place = Place(store)
            self._texts.append(Known(scope, tokens, place))
            self.memory.trim()

    def _has_already(self, scope: Hashable, tokens: NDArray[np.int64]) -> bool:
        """Texts that it goes on from are forgotten."""
        for known in [known for known in self._texts if known.scope == scope]:
            if (same := common_length(known.tokens, tokens)) == len(tokens) and not known.place.start:
                known.touch()
                return True
            if same == len(known.tokens):
                self._texts.remove(known)
        return False

    def _recalled(
        self, scope: Hashable, prompt: list[int], running: Sequence[Known]
    ) -> tuple[Place, int] | None:
        # The last token is always read, for its logits.
        if not (parts := _parts(scope, np.array(prompt[:-1], np.int64), [*self._texts, *running])):
            return None
        length = parts[-1][2]
        for known, _, _ in reversed(parts):
            known.touch()
        first, _, same = parts[0]
        if first in self._texts and len(prompt) <= first.place.store.room and len(first.tokens) <= 2 * same:
            place = self._taken_over(first, same)
            del parts[0]
        elif store := self.new_store(self.room_for(len(prompt))):
            place = Place(store)
        else:
            return None
        for known, begin, end in parts:
            place.fill(known.place, begin, end)
        return place, length

    def _taken_over(self, known: Known, same: int) -> Place:
        """So a conversation's next turn copies nothing. Only the end in which the two differ is set aside."""
        self._texts.remove(known)
        if (rest := len(known.tokens) - same) and (store := self.new_store(rest)):
            (place := Place(store, start=same)).fill(known.place, same, len(known.tokens))
            self._texts.append(Known(known.scope, known.tokens, place))
        return known.place


def _parts(scope: Hashable, sought: NDArray[np.int64], texts: list[Known]) -> list[tuple[Known, int, int]]:
    """The texts that have its longest start between them, each with where its part begins and ends."""
    alike = {known: common_length(known.tokens, sought) for known in texts if known.scope == scope}
    parts, length = [], 0
    while useful := [known for known, same in alike.items() if known.place.start <= length < same]:
        best = max(useful, key=alike.__getitem__)
        parts.append((best, length, length := alike[best]))
    return parts


def common_length(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    size = min(len(first), len(second))
    differs = first[:size] != second[:size]
    return int(differs.argmax()) if differs.any() else size
