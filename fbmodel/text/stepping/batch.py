"""The texts whose keys and values lie side by side, so that one step serves them all."""

from fbmodel.text.stepping.jobs import Text
from fbmodel.text.stepping.keys_values import KeysValues, Place
from fbmodel.text.stepping.prompt_cache import PromptCache

# Rows and room that are not used cost no memory, and to grow means to copy all texts.
_ROWS_MULTIPLE, _SPARE = 8, 1


class Batch:
    """Text n has row n."""

    def __init__(self, cache: PromptCache) -> None:
        self._cache = cache
        self.store: KeysValues | None = None
        self.texts: list[Text] = []

    def add(self, text: Text) -> None:
        """For want of memory it stays where it is."""
        if self.make_room(len(self.texts) + 1, len(text.tokens)):
            self._move(text, len(self.texts))
            self.texts.append(text)

    def remove(self, text: Text) -> None:
        """Its row is written over."""
        row, last = self.texts.index(text), self.texts.pop()
        if last is not text:
            self.texts[row] = last
            self._move(last, row)
        if not self.texts:
            self.store = None

    def make_room(self, rows: int, length: int) -> bool:
        if self.store and rows <= self.store.rows and length <= self.store.room:
            return True
        cache, length = self._cache, max([length, *(len(text.tokens) for text in self.texts)])
        ample = cache.room_for(length, spare=_SPARE), rows + -rows % _ROWS_MULTIPLE
        # Unused room counts against the limit all the same, and must not push out what is remembered.
        has_plenty = cache.memory.used + 2 * ample[0] * ample[1] * cache.token_bytes <= cache.memory.limit
        if not (store := cache.new_store(*(ample if has_plenty else (cache.room_for(length), max(rows, 2))))):
            return False
        self.store = store
        for row, text in enumerate(self.texts):
            self._move(text, row)
        return True

    def _move(self, text: Text, row: int) -> None:
        assert self.store
        assert text.place
        (place := Place(self.store, row)).fill(text.place, 0, text.read)
        text.place = place
