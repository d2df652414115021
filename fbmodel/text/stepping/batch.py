"""The texts whose keys and values lie side by side, so that one step serves them all.

The engine's attention wants one array, so texts are copied into its rows when they join, and back out.
"""

from fbmodel.text.stepping.jobs import BatchableJob
from fbmodel.text.stepping.kv_cache import KVCache, KVSlot
from fbmodel.text.stepping.prompt_cache import PromptCache

# Rows and capacity that are not used cost no memory, and to grow means to copy all texts.
_ROWS_MULTIPLE, _SPARE = 8, 1


class Batch:
    """Text n has row n."""

    def __init__(self, cache: PromptCache) -> None:
        self._cache = cache
        self.kv: KVCache | None = None
        self.texts: list[BatchableJob] = []

    def add(self, text: BatchableJob) -> None:
        """For want of memory it stays where it is."""
        if self.ensure_capacity(len(self.texts) + 1, len(text.tokens)):
            self._move(text, len(self.texts))
            self.texts.append(text)

    def remove(self, text: BatchableJob) -> None:
        """Its row is written over."""
        row, last = self.texts.index(text), self.texts.pop()
        if last is not text:
            self.texts[row] = last
            self._move(last, row)
        if not self.texts:
            self.kv = None

    def ensure_capacity(self, rows: int, length: int) -> bool:
        if self.kv and rows <= self.kv.rows and length <= self.kv.capacity:
            return True
        cache, length = self._cache, max([length, *(len(text.tokens) for text in self.texts)])
        ample = cache.capacity_for(length, spare=_SPARE), rows + -rows % _ROWS_MULTIPLE
        # Unused capacity counts against the limit all the same, and must not push out cached texts.
        has_plenty = cache.memory.used + 2 * ample[0] * ample[1] * cache.token_bytes <= cache.memory.limit
        size = ample if has_plenty else (cache.capacity_for(length), max(rows, 2))
        if not (slot := cache.new_slot(*size)):
            return False
        self.kv = slot.kv
        for row, text in enumerate(self.texts):
            self._move(text, row)
        return True

    def _move(self, text: BatchableJob, row: int) -> None:
        assert self.kv
        assert text.slot
        text.slot = KVSlot(self.kv, row).fill(text.slot, 0, text.read)
