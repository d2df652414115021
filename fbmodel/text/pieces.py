"""Turn tokens into pieces of text as they come. The pieces add up to what decoding all at once gives."""

import itertools
import re
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

_BROKEN = "\ufffd"
_BYTE, _LATER_BYTE = re.compile("<0x[0-9A-Fa-f]{2}>"), re.compile("<0x[89ABab].>")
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
        *,
        cleans_spaces: bool = False,
    ) -> None:
        self._backend, self._special, self._cleans_spaces = backend, special, cleans_spaces
        self._context = self._context_for(prompt)
        spelled = [token for token, text in special.items() if any(text in stop for stop in stops)]
        spelled.sort(key=lambda token: -len(special[token]))
        self._marks = dict(zip(spelled, map(chr, _SURROGATES), strict=False))
        self._stops = list({*stops, *map(self._marked, stops)})
        # A token has at least a byte, and the clean-up takes at most two spaces for a character.
        self._reach = 3 * max((len(stop.encode(errors="replace")) for stop in stops), default=0) + 1

    def pieces(self, tokens: Iterable[int]) -> Generator[str, None, bool]:
        """Each is whole characters. Returns whether there was a stop string."""
        pieces = until(self._cleaned(self._decoded(tokens)), self._stops)
        unmarked = dict.fromkeys(map(ord, self._marks.values()))
        while True:
            try:
                if piece := next(pieces).translate(unmarked):
                    yield piece
            except StopIteration as end:
                return bool(end.value)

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
        text = "".join(self._cleaned(parts))
        # The last character may yet be completed.
        return any(stop in text for stop in self._stops if _BROKEN not in stop)

    def _decoded(self, tokens: Iterable[int]) -> Iterator[str]:
        context, held, given = self._context, list[int](), 0
        for token in tokens:
            if token in self._marks:
                yield self._after(context, held)[given:] + self._marks[token]
                context, held, given = self._context_for([*context, *held]), [], 0
            if token in self._special or (spelling := self._backend.id_to_token(token)) is None:
                continue
            held.append(token)
            # With SentencePiece, a byte that makes no character spoils all the bytes next to it.
            if _BYTE.fullmatch(spelling):
                continue
            text = self._after(context, held)
            yield (whole := text.removesuffix(_BROKEN))[given:]
            context, held, given = (held, [], 0) if whole == text else (context, held, len(whole))
        yield self._after(context, held)[given:]

    def _after(self, context: list[int], tokens: list[int]) -> str:
        decode = self._backend.decode
        return str(decode(context + tokens)[len(decode(context)) :])

    def _context_for(self, prompt: Sequence[int]) -> list[int]:
        """A token after which the first new word keeps its space, and which no new byte can join."""
        if not (words := [token for token in prompt if token not in self._special]):
            return []
        for token in itertools.chain(reversed(words), range(self._backend.get_vocab_size(False))):
            spelling = self._backend.id_to_token(token)
            is_word = spelling and token not in self._special and not _BYTE.fullmatch(spelling)
            if is_word and _BROKEN not in self._backend.decode([token]):
                return [token]
        return []

    def _cleaned(self, pieces: Iterable[str]) -> Iterable[str]:
        for spaced in _SPACED if self._cleans_spaces else ():
            pieces = _replaced(pieces, spaced, spaced.strip())
        return pieces

    def _marked(self, stop: str) -> str:
        for token, mark in self._marks.items():
            stop = stop.replace(self._special[token], mark)
        return stop


def until(pieces: Iterable[str], stops: Sequence[str]) -> Generator[str, None, bool]:
    """Text that could be the start of a stop string waits until it is known not to be.

    Returns whether there was one.
    """
    held, found = "", list[int]()
    for piece in pieces:
        held += piece
        if found := [position for stop in stops if (position := held.find(stop)) >= 0]:
            held = held[: min(found)]
            break
        if safe := _safe(held, stops):
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held
    return bool(found)


def _replaced(pieces: Iterable[str], old: str, new: str) -> Iterator[str]:
    held = ""
    for piece in pieces:
        *parts, last = (held + piece).split(old)
        safe = _safe(last, [old])
        yield new.join([*parts, last[:safe]])
        held = last[safe:]
    yield held


def _safe(text: str, sought: Sequence[str]) -> int:
    """How much of it cannot be the start of any of those."""
    first = max(len(text) - max(map(len, sought), default=0), 0)
    starts = (n for n in range(first, len(text)) if any(one.startswith(text[n:]) for one in sought))
    return next(starts, len(text))
