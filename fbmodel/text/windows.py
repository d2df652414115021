"""A text of any length as tokens, and as overlapping windows that a model can take."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ValidationError
from fbmodel.text.encoding import ModelInput
from fbmodel.text.tokenizing import checked_text

# A token, the characters that it stands for, and whether the tokenizer begins a word with it.
TOKEN = np.dtype([("id", np.int64), ("start", np.int64), ("end", np.int64), ("opens_word", np.bool_)])
Tokens = NDArray[np.void]

# The library takes hundreds of bytes for a token, so it gets a long text in chunks. Each has a margin on both
# sides, so that only a word longer than that could be split otherwise than in the whole text.
_CHUNK, _MARGIN = 1 << 15, 1 << 10
_ANY_TEXT = "A text."


class InputTemplate:
    """What stands around a text in a model's input: special tokens, and a text `before` or `after` it."""

    def __init__(self, backend: Any, *, before: str | None = None, after: str | None = None) -> None:
        texts = [checked_text(text) for text in (before, _ANY_TEXT, after) if text is not None]
        encoding, wanted = backend.encode(*texts), int(before is not None)
        places = [place for place, sequence in enumerate(encoding.sequence_ids) if sequence == wanted]
        if not places:
            raise ValidationError(f"the model's tokenizer gives no token for {_ANY_TEXT!r}")
        self.start, stop = places[0], places[-1] + 1
        self._before = ModelInput(encoding.ids[: self.start], encoding.type_ids[: self.start])
        self._after = ModelInput(encoding.ids[stop:], encoding.type_ids[stop:])
        self._type_id = encoding.type_ids[self.start]
        # With a few words inside. A backend that truncates has cut nothing if this is under its limit.
        self.least_length = len(encoding)

    def __len__(self) -> int:
        return len(self._before.ids) + len(self._after.ids)

    def around(self, ids: list[int]) -> ModelInput:
        return ModelInput(
            self._before.ids + ids + self._after.ids,
            self._before.type_ids + [self._type_id] * len(ids) + self._after.type_ids,
        )

    def inside(self, tokens: Tokens) -> slice:
        """Where they are in the input."""
        return slice(self.start, self.start + len(tokens))


def tokens_of(backend: Any, text: str) -> Tokens:
    """Without special tokens."""
    return np.concatenate(list(_chunks(backend, text)))


def _chunks(backend: Any, text: str) -> Iterator[Tokens]:
    return (_chunk(backend, text, start) for start in range(0, len(text) or 1, _CHUNK))


def _chunk(backend: Any, text: str, start: int) -> Tokens:
    first, stop = max(start - _MARGIN, 0), start + _CHUNK
    encoding = backend.encode(checked_text(text[first : stop + _MARGIN], first), add_special_tokens=False)
    tokens = np.empty(len(encoding), TOKEN)
    tokens["id"] = encoding.ids
    tokens["start"], tokens["end"] = np.array(encoding.offsets, np.int64).reshape(-1, 2).T + first
    tokens["opens_word"] = np.diff(encoding.word_ids, prepend=-1) != 0
    # A space at the very end may be a token of no characters, after the last.
    is_own = (tokens["start"] >= start) & ((tokens["start"] < stop) | (stop >= len(text)))
    return tokens[is_own]


def windows_of(tokens: Tokens, room: int, overlap: int, *, from_end: bool) -> Iterator[Tokens]:
    """As the tokenizers library cuts them: the last may be short, but none is empty or padded."""
    for start in range(0, len(tokens), room - overlap):
        stop = min(start + room, len(tokens))
        yield tokens[len(tokens) - stop : len(tokens) - start] if from_end else tokens[start:stop]
        if stop == len(tokens):
            return


def is_longer(backend: Any, text: str, most: int) -> bool:
    """In tokens. No more of a huge text is read than it takes to tell."""
    return any(count > most for count in itertools.accumulate(map(len, _chunks(backend, text))))
