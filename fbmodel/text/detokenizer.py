"""Turn tokens into chunks of text as they come. The chunks add up to what decoding all at once gives."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

_BROKEN = "\ufffd"
BYTE_TOKEN, _LATER_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>"), re.compile("<0x[89ABab].>")
# What `clean_up_tokenization_spaces` takes the spaces from, in its order.
_SPACED = " .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"
# No text has these code points, so each can stand for a special token.
_SURROGATES = range(0xD800, 0xE000)


class Detokenizer:
    """For one generation, which continues `prompt` and ends before any of `stops`.

    `special` has the special tokens by id. They give no text, but a stop string may spell them.
    """

    def __init__(
        self,
        backend: Any,
        special: Mapping[int, str],
        prompt: Sequence[int] = (),
        stops: Sequence[str] = (),
        cleans_spaces: bool = False,
    ) -> None:
        self._backend, self._special = backend, special
        self._context = self._context_for(prompt)
        spelled = [token for token, text in special.items() if any(text in stop for stop in stops)]
        spelled.sort(key=lambda token: -len(special[token]))
        self._marks = dict(zip(spelled, map(chr, _SURROGATES), strict=False))
        self._stops = list({*stops, *map(self._marked, stops)})
        # A token has at least a byte, and the clean-up takes at most two spaces for a character.
        self._reach = 3 * max((len(stop.encode(errors="replace")) for stop in stops), default=0) + 1
        self._unmarked = dict.fromkeys(map(ord, self._marks.values()))
        self._last, self._held, self._given = self._context, list[int](), 0
        self._cleaners = [_Replacer(spaced, spaced.strip()) for spaced in _SPACED if cleans_spaces]
        self._stop_matcher = StopMatcher(self._stops)

    @property
    def has_stopped(self) -> bool:
        return self._stop_matcher.was_found

    def add(self, token: int) -> str:
        """The whole characters that are certain now."""
        return self._passed_on(self._decoded(token), is_last=False)

    def finish(self) -> str:
        """What was held back."""
        return self._passed_on(self._pending_text(), is_last=True)

    def has_stop(self, tokens: Sequence[int]) -> bool:
        """Whether the last of these new tokens completed one."""
        if not self._stops:
            return False
        first = max(len(tokens) - self._reach, 0)
        # A cut inside a character would spoil the bytes after it.
        for _ in range(min(first, 3)):
            first -= bool(_LATER_BYTE.fullmatch(self._backend.id_to_token(tokens[first]) or ""))
        # The last few are quick to decode, but may give another text without those before them.
        return self._spell_stop(tokens[first:]) and self._spell_stop(tokens)

    def _spell_stop(self, tokens: Sequence[int]) -> bool:
        runs = itertools.groupby(tokens, self._marks.get)
        parts = (
            mark * len(list(run)) if mark else self._after(self._context, list(run)) for mark, run in runs
        )
        text = "".join(parts)
        for cleaner in self._cleaners:
            text = text.replace(cleaner.old, cleaner.new)
        # The last character may yet be completed.
        return any(stop in text for stop in self._stops if _BROKEN not in stop)

    def _passed_on(self, text: str, *, is_last: bool) -> str:
        for cleaner in self._cleaners:
            text = cleaner.add(text, is_last=is_last)
        return self._stop_matcher.add(text, is_last=is_last).translate(self._unmarked)

    def _decoded(self, token: int) -> str:
        if token in self._marks:
            text = self._pending_text() + self._marks[token]
            self._last, self._held, self._given = self._context_for([*self._last, *self._held]), [], 0
            return text
        if token in self._special or (spelling := self._backend.id_to_token(token)) is None:
            return ""
        self._held.append(token)
        # With SentencePiece, a byte that makes no character spoils all the bytes next to it.
        if BYTE_TOKEN.fullmatch(spelling):
            return ""
        if (text := self._pending_text()).endswith(_BROKEN):
            self._given += len(text) - 1
            return text[:-1]
        self._last, self._held, self._given = self._held, [], 0
        return text

    def _pending_text(self) -> str:
        return self._after(self._last, self._held)[self._given :]

    def _after(self, context: list[int], tokens: list[int]) -> str:
        decode = self._backend.decode
        return str(decode(context + tokens)[len(decode(context)) :])

    def _context_for(self, prompt: Sequence[int]) -> list[int]:
        """A token after which the first new word keeps its space, and which no new byte can join."""
        if not (words := [token for token in prompt if token not in self._special]):
            return []
        for token in itertools.chain(reversed(words), range(self._backend.get_vocab_size(False))):
            spelling = self._backend.id_to_token(token)
            is_word = spelling and token not in self._special and not BYTE_TOKEN.fullmatch(spelling)
            if is_word and _BROKEN not in self._backend.decode([token]):
                return [token]
        return []

    def _marked(self, stop: str) -> str:
        for token, mark in self._marks.items():
            stop = stop.replace(self._special[token], mark)
        return stop


class StopMatcher:
    """Passes text on up to the first of `stops`. What could be the start of one waits until that is known."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held, self.was_found = stops, "", False

    def add(self, text: str, *, is_last: bool = False) -> str:
        if self.was_found:
            return ""
        text = self._held + text
        if found := [position for stop in self._stops if (position := text.find(stop)) >= 0]:
            self.was_found = True
            return text[: min(found)]
        safe = len(text) if is_last else _safe(text, self._stops)
        self._held = text[safe:]
        return text[:safe]


class _Replacer:
    def __init__(self, old: str, new: str) -> None:
        self.old, self.new, self._held = old, new, ""

    def add(self, text: str, *, is_last: bool) -> str:
        *parts, last = (self._held + text).split(self.old)
        safe = len(last) if is_last else _safe(last, [self.old])
        self._held = last[safe:]
        return self.new.join([*parts, last[:safe]])


def _safe(text: str, sought: Sequence[str]) -> int:
    """How much of it cannot be the start of any of those."""
    first = max(len(text) - max(map(len, sought), default=0), 0)
    starts = (n for n in range(first, len(text)) if any(one.startswith(text[n:]) for one in sought))
    return next(starts, len(text))
