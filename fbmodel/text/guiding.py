"""Hold a reply to its schema or to its tools, token by token."""

import codecs
import copy
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ValidationError
from fbmodel.text import grammars
from fbmodel.text.outlining import Outline
from fbmodel.text.pieces import Detokenizer, Until
from fbmodel.text.tool_calls import Part

# For each byte of a mask, the most that the logits of its eight tokens may be.
_CEILINGS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.inf, -np.inf).astype(np.float32)


class Guide:
    """For one reply. Reasoning is free, and so is text before a call that is not required."""

    def __init__(self, outline: Outline, ends: Sequence[int]) -> None:
        self._outline, self._vocabulary, self._ends = outline, outline.vocabulary, ends
        self._reader, self._unfinished = outline.reader(), b""
        # Those that the reply still satisfies. There are none while it is free.
        self._matchers: list[Any] = []
        self._thinks: int | None = None
        self._has_reasoned = False
        if outline.is_forced and self._reader.part is Part.START:
            self._matchers = self._begun("")
            self._thinks = outline.thinking and self._vocabulary.markers.get(outline.thinking.opening)

    @property
    def has_begun(self) -> bool:
        return bool(self._matchers)

    @property
    def is_in_text(self) -> bool:
        """Whether the last token was free text. Reasoning is none, nor is the space after it."""
        part = self._reader.part
        return not self.has_begun and (part is Part.TEXT or (part is Part.START and not self._has_reasoned))

    @property
    def is_complete(self) -> bool:
        """Nothing can follow, so no step is spent on an end token."""
        return self.has_begun and all(one.is_stopped() and one.is_accepting() for one in self._matchers)

    def restrict(self, logits: NDArray[np.float32]) -> None:
        """Make those of the tokens that cannot come next minus infinity."""
        ends = [token for token in self._ends if 0 <= token < len(logits)]
        if not self._matchers:
            if self._outline.is_forced:
                logits[ends] = -np.inf
            return
        masks = [np.frombuffer(matcher.compute_bitmask(), np.uint8) for matcher in self._matchers]
        for matcher in self._matchers:
            _check(matcher)
        ceilings = _CEILINGS.take(functools.reduce(np.bitwise_or, masks), axis=0).ravel()
        may_end = any(matcher.is_accepting() for matcher in self._matchers)
        spared = [*(ends if may_end else ()), *(() if self._thinks is None else [self._thinks])]
        # A model may have more tokens than its tokenizer, or fewer.
        known, kept = logits[: self._vocabulary.for_grammars().vocab_size - 1], logits[spared]
        np.minimum(known, ceilings[: len(known)], out=known)
        logits[len(known) :] = logits[ends] = -np.inf
        logits[spared] = kept
        if logits.max() == -np.inf:
            raise ValidationError(
                "no token can go on with the schema: the model lacks those that it needs, or a setting such "
                "as suppress_tokens or bad_words_ids bans them"
            )

    def advance(self, token: int) -> bool:
        """False if it cannot come next after all. Another is then chosen."""
        thinks, self._thinks = self._thinks, None
        if token in self._ends:
            return True
        if token == thinks:
            self._matchers = []
        if not self._matchers:
            return token in self._outline.hidden or self._read(self._vocabulary.bytes_of(token))
        going = [matcher for matcher in self._matchers if matcher.consume_token(token)]
        if not going:
            _check(self._matchers[0])
        self._matchers = going
        return True

    def _read(self, data: bytes) -> bool:
        """False for a token that runs on from free text into the grammar, and breaks it there."""
        reader, data = copy.copy(self._reader), self._unfinished + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        for count, character in enumerate(text, 1):
            was_reasoning = reader.part is Part.REASONING
            self._has_reasoned |= was_reasoning
            reader.add(character)
            if reader.opening or (self._outline.is_forced and was_reasoning and reader.part is Part.START):
                self._matchers = self._begun(reader.opening + text[count:]) if used == len(data) else []
                return self.has_begun
        self._reader, self._unfinished = reader, data[used:]
        reader.reasoning = ""
        return True

    def _begun(self, text: str) -> list[Any]:
        vocabulary, tokens = self._vocabulary, list[int]()
        for position, part in enumerate(vocabulary.parts(text)):
            tokens += (
                [vocabulary.markers[part]]
                if position % 2
                else vocabulary.for_grammars().greedy_tokenize(part)
            )
        matchers = (matcher.deep_copy() for matcher in self._outline.matchers)
        return [matcher for matcher in matchers if matcher.consume_tokens(tokens)]


def _check(matcher: Any) -> None:
    """One that has failed allows only its end token, which must not pass for the end of an answer."""
    if matcher.is_error():
        raise ValidationError(f"the schema cannot be followed: {grammars.reason(matcher.get_error())}")


class GuidedText(Detokenizer):
    """Just what the grammar saw, with no spaces cleaned up. A stop string counts only in free text."""

    def __init__(self, outline: Outline, guide: Guide, prompt: Sequence[int], stops: Sequence[str]) -> None:
        super().__init__(outline.vocabulary, outline.hidden, prompt, stops)
        self._guide, self._looks_for_stops = guide, True

    @property
    def has_stopped(self) -> bool:
        return super().has_stopped or self._guide.is_complete

    def add(self, token: int) -> str:
        held = ""
        if self._stops and (is_in_text := self._guide.is_in_text) != self._looks_for_stops:
            held = self._passed_on("", is_last=True)
            self._looks_for_stops, self._until = is_in_text, Until(self._stops if is_in_text else ())
        return held + super().add(token)
