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
from fbmodel.text.detokenizer import Detokenizer, StopMatcher
from fbmodel.text.reply_format import ReplyFormat
from fbmodel.text.tool_call_parser import ReplyPart

# For each byte of a mask, the most that the logits of its eight tokens may be.
_CEILINGS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.inf, -np.inf).astype(np.float32)


class Guide:
    """For one reply. Reasoning is free, and so is text before a call that is not required."""

    def __init__(self, reply_format: ReplyFormat, ends: Sequence[int]) -> None:
        self.format, self._vocabulary, self._ends = reply_format, reply_format.vocabulary, ends
        self._parser, self._unfinished = reply_format.parser(), b""
        # Those that the reply still satisfies. There are none while it is free.
        self._matchers: list[Any] = []
        # In place of its first token, a forced reply may begin to reason.
        self._reasoning_tokens: list[int] = []
        self._has_reasoned, markers = False, self._vocabulary.markers
        if reply_format.is_forced and self._parser.part is ReplyPart.START:
            self._matchers, tags = self._begun(""), reply_format.tags
            self._reasoning_tokens = [markers[tags.opening]] if tags and tags.opening in markers else []

    @property
    def has_begun(self) -> bool:
        return bool(self._matchers)

    @property
    def is_in_text(self) -> bool:
        """Whether the last token was free text. Reasoning is none, nor is the space after it."""
        part = self._parser.part
        is_free = part is ReplyPart.TEXT or (part is ReplyPart.START and not self._has_reasoned)
        return is_free and not self.has_begun

    @property
    def is_complete(self) -> bool:
        """Nothing can follow, so no step is spent on an end token."""
        return self.has_begun and all(one.is_stopped() and one.is_accepting() for one in self._matchers)

    def restrict(self, logits: NDArray[np.float32]) -> None:
        """Make those of the tokens that cannot come next minus infinity."""
        ends = [token for token in self._ends if 0 <= token < len(logits)]
        if not self._matchers:
            if self.format.is_forced:
                logits[ends] = -np.inf
            return
        masks = [np.frombuffer(matcher.compute_bitmask(), np.uint8) for matcher in self._matchers]
        for matcher in self._matchers:
            _check(matcher)
        ceilings = _CEILINGS.take(functools.reduce(np.bitwise_or, masks), axis=0).ravel()
        may_end = any(matcher.is_accepting() for matcher in self._matchers)
        spared = [*(ends if may_end else ()), *self._reasoning_tokens]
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
        begins_reasoning, self._reasoning_tokens = token in self._reasoning_tokens, []
        if token in self._ends:
            return True
        if begins_reasoning:
            self._matchers = []
        if not self._matchers:
            return token in self.format.hidden or self._read(self._vocabulary.bytes_of(token))
        going = [matcher for matcher in self._matchers if matcher.consume_token(token)]
        if not going:
            _check(self._matchers[0])
        self._matchers = going
        return True

    def _read(self, data: bytes) -> bool:
        """False for a token that runs on from free text into the grammar, and breaks it there."""
        parser, data = copy.copy(self._parser), self._unfinished + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        for count, character in enumerate(text, 1):
            was_reasoning = parser.part is ReplyPart.REASONING
            self._has_reasoned |= was_reasoning
            parser.add(character)
            ends_reasoning = was_reasoning and parser.part is ReplyPart.START
            if parser.opening or (self.format.is_forced and ends_reasoning):
                self._matchers = self._begun(parser.opening + text[count:]) if used == len(data) else []
                return self.has_begun
        self._parser, self._unfinished = parser, data[used:]
        parser.reasoning = ""
        return True

    def _begun(self, text: str) -> list[Any]:
        vocabulary, tokens, tokenizer = self._vocabulary, list[int](), self._vocabulary.for_grammars()
        for position, part in enumerate(vocabulary.parts(text)):
            tokens += [vocabulary.markers[part]] if position % 2 else tokenizer.greedy_tokenize(part)
        matchers = (matcher.deep_copy() for matcher in self.format.matchers)
        return [matcher for matcher in matchers if matcher.consume_tokens(tokens)]


def _check(matcher: Any) -> None:
    """One that has failed allows only its end token, which must not pass for the end of an answer."""
    if matcher.is_error():
        raise ValidationError(f"the schema cannot be followed: {grammars.reason(matcher.get_error())}")


class GuidedDetokenizer(Detokenizer):
    """Just what the grammar saw, with no spaces cleaned up. A stop string counts only in free text."""

    def __init__(self, guide: Guide, prompt: Sequence[int], stops: Sequence[str]) -> None:
        vocabulary, hidden = guide.format.vocabulary, guide.format.hidden
        super().__init__(vocabulary, hidden, prompt, () if guide.format.is_forced else stops)
        self._guide, self._looks_for_stops = guide, True

    @property
    def has_stopped(self) -> bool:
        return super().has_stopped or self._guide.is_complete

    def add(self, token: int) -> str:
        held = ""
        if self._stops and (is_in_text := self._guide.is_in_text) != self._looks_for_stops:
            held = self._passed_on("", is_last=True)
            self._looks_for_stops = is_in_text
            self._stop_matcher = StopMatcher(self._stops if is_in_text else ())
        return held + super().add(token)
