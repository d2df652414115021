"""Split a reply into its reasoning, its content and its calls, as its text comes."""

import enum
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from fbmodel.text.arguments import BadArgument
from fbmodel.text.tool_call_format import ID, ToolCallFormat


class ToolCallDelta(NamedTuple):
    """Only a call's first delta has its `name`. The `arguments` of all add up to its JSON text."""

    index: int  # type: ignore[assignment]
    name: str | None
    arguments: str


class ReasoningTags(NamedTuple):
    """The marks around a model's reasoning. If it `is_open`, the prompt has the first already."""

    opening: str
    closing: str
    is_open: bool


class ReplyPart(enum.Enum):
    START = enum.auto()
    REASONING = enum.auto()
    TEXT = enum.auto()
    # The two below are written under a grammar, and so can be taken on trust.
    CALL_SYNTAX = enum.auto()
    ARGUMENTS = enum.auto()


class ToolCallParser:
    """It gives content as strings, and calls as `ToolCallDelta`s. Reasoning only adds up in `reasoning`.

    Where the content `is_json`, nothing inside it begins a call, and any of `stops` inside it is an error.
    A shallow copy goes on by itself.
    """

    def __init__(
        self,
        form: ToolCallFormat | None,
        names: Collection[str] = (),
        reasoning_tags: ReasoningTags | None = None,
        *,
        is_json: bool = False,
        stops: Sequence[str] = (),
    ) -> None:
        self._form, self._names, self._tags = form, names, reasoning_tags
        self.part = ReplyPart.REASONING if reasoning_tags and reasoning_tags.is_open else ReplyPart.START
        self.reasoning, self.calls = "", 0
        # The text that began the calls, as the form has it.
        self.opening = ""
        self._marker = form.marker if form and not is_json else ""
        self._openings = _openings(form, names) if form else {}
        self._held, self._spaces = "", ""
        self._stops, self._last_said = stops if is_json else (), ""
        self._depth, self._is_quoted, self._is_escaped = 0, False, False

    def add(self, text: str) -> list[str | ToolCallDelta]:
        deltas: list[str | ToolCallDelta] = []
        for character in text:
            match deltas[-1:], delta := self._read(character):
                case [str(last)], str(more):
                    deltas[-1] = last + more
                case [ToolCallDelta() as call], ToolCallDelta(name=None):
                    deltas[-1] = call._replace(arguments=call.arguments + character)
                case _ if delta:
                    deltas.append(delta)
        if self._stops:
            self._check_uncut("".join(delta for delta in deltas if isinstance(delta, str)))
        return deltas

    def finish(self) -> list[str | ToolCallDelta]:
        """What was held back, since it might have begun a call."""
        held, self._held, self._spaces = self._spaces + self._held, "", ""
        if self.part is ReplyPart.REASONING:
            self.reasoning += held
        return [held] if held and self.part in (ReplyPart.START, ReplyPart.TEXT) else []

    def _check_uncut(self, content: str) -> None:
        """To end there would pass broken JSON off as a whole answer."""
        said = self._last_said + content
        if stop := next((stop for stop in self._stops if stop in said), None):
            raise BadArgument(
                f"the stop string {stop!r:.80} came up inside the JSON, and would cut it; leave it out",
                "stop",
            )
        self._last_said = said[-max(map(len, self._stops)) :]

    def _read(self, character: str) -> str | ToolCallDelta:
        match self.part:
            case ReplyPart.START:
                return self._at_start(character)
            case ReplyPart.REASONING:
                return self._in_reasoning(character)
            case ReplyPart.TEXT:
                return self._in_text(character)
            case ReplyPart.CALL_SYNTAX:
                return self._in_call_syntax(character)
        return self._in_arguments(character)

    def _at_start(self, character: str) -> str | ToolCallDelta:
        self._held = (self._held + character).lstrip()
        opening_tag = self._tags.opening if self._tags else ""
        if opening_tag and self._held == opening_tag:
            self.part, self._held = ReplyPart.REASONING, ""
        elif (begun := _squeezed(self._held)) in self._openings:
            self.part, self.opening, self._held = ReplyPart.CALL_SYNTAX, self._openings[begun], begun[:-1]
            return self._in_call_syntax(character)
        elif not (opening_tag.startswith(self._held) or any(one.startswith(begun) for one in self._openings)):
            self.part, held, self._held = ReplyPart.TEXT, self._held, ""
            return "".join(map(self._in_text, held))
        return ""

    def _in_reasoning(self, character: str) -> str:
        assert self._tags
        self.reasoning += self._released(character, self._tags.closing)
        if self._held == self._tags.closing:
            self.part, self._held, self._tags = ReplyPart.START, "", None
        return ""

    def _in_text(self, character: str) -> str:
        text = self._spaces + self._released(character, self._marker)
        # The spaces before a call belong to its form.
        said = text.rstrip() if self._marker else text
        self._spaces = text[len(said) :]
        if self._marker and self._held == self._marker:
            self.part, self.opening, self._spaces = ReplyPart.CALL_SYNTAX, self._marker, ""
        return said

    def _released(self, character: str, sought: str) -> str:
        """It holds on to what may be the start of `sought`."""
        text = self._held = self._held + character
        while not sought.startswith(self._held):
            self._held = self._held[1:]
        return text[: len(text) - len(self._held)]

    def _in_call_syntax(self, character: str) -> str | ToolCallDelta:
        assert self._form
        self._held += character.strip()
        before = self._form.between if self.calls else self._form.first
        if character != "{" or before is None:
            return ""
        found = re.fullmatch(rf"{_pattern(before)}(.+){_pattern(self._form.middle)}\{{", self._held)
        if not found or found[1] not in self._names:
            return ""
        self.part, self._held, self._depth, self.calls = ReplyPart.ARGUMENTS, "", 1, self.calls + 1
        return ToolCallDelta(self.calls - 1, found[1], character)

    def _in_arguments(self, character: str) -> ToolCallDelta:
        if self._is_escaped:
            self._is_escaped = False
        elif character == '"':
            self._is_quoted = not self._is_quoted
        elif self._is_quoted:
            self._is_escaped = character == "\\"
        else:
            self._depth += (character == "{") - (character == "}")
            self.part = ReplyPart.ARGUMENTS if self._depth else ReplyPart.CALL_SYNTAX
        return ToolCallDelta(self.calls - 1, None, character)


def _openings(form: ToolCallFormat, names: Collection[str]) -> dict[str, str]:
    """By their text without spaces. With no marker, only a tool's name tells a call from other JSON."""
    texts = [form.marker] if form.marker else [f"{form.first}{name}{form.middle}{{" for name in names]
    return {_squeezed(text): text for text in texts}


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _pattern(syntax: str) -> str:
    return r"\w+".join(map(re.escape, _squeezed(syntax).split(ID)))
