"""Part a reply into its reasoning, its content and its calls, as its text comes."""

import enum
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from fbmodel.text.arguments import BadArgument
from fbmodel.text.call_forms import ID, CallForm


class CallPiece(NamedTuple):
    """Only a call's first piece has its `name`. The `arguments` of all add up to its JSON text."""

    index: int  # type: ignore[assignment]
    name: str | None
    arguments: str


class Thinking(NamedTuple):
    """The marks around a model's reasoning. If it `is_open`, the prompt has the first already."""

    opening: str
    closing: str
    is_open: bool


class Part(enum.Enum):
    START = enum.auto()
    REASONING = enum.auto()
    TEXT = enum.auto()
    # The two below are written under a grammar, and so can be taken on trust.
    FRAME = enum.auto()
    ARGUMENTS = enum.auto()


class CallReader:
    """It gives content as strings, and calls as `CallPiece`s. Reasoning only adds up in `reasoning`.

    Where the content `is_json`, nothing inside it begins a call, and any of `stops` inside it is an error.
    A shallow copy goes on by itself.
    """

    def __init__(
        self,
        form: CallForm | None,
        names: Collection[str] = (),
        thinking: Thinking | None = None,
        *,
        is_json: bool = False,
        stops: Sequence[str] = (),
    ) -> None:
        self._form, self._names, self._thinking = form, names, thinking
        self.part = Part.REASONING if thinking and thinking.is_open else Part.START
        self.reasoning, self.calls = "", 0
        # The text that began the calls, as the form has it.
        self.opening = ""
        self._marker = form.marker if form and not is_json else ""
        self._openings = _openings(form, names) if form else {}
        self._held, self._spaces = "", ""
        self._stops, self._last_said = stops if is_json else (), ""
        self._depth, self._is_quoted, self._is_escaped = 0, False, False

    def add(self, text: str) -> list[str | CallPiece]:
        pieces: list[str | CallPiece] = []
        for character in text:
            match pieces[-1:], piece := self._read(character):
                case [str(last)], str(more):
                    pieces[-1] = last + more
                case [CallPiece() as call], CallPiece(name=None):
                    pieces[-1] = call._replace(arguments=call.arguments + character)
                case _ if piece:
                    pieces.append(piece)
        if self._stops:
            self._check_uncut("".join(piece for piece in pieces if isinstance(piece, str)))
        return pieces

    def finish(self) -> list[str | CallPiece]:
        """What was held back, since it might have begun a call."""
        held, self._held, self._spaces = self._spaces + self._held, "", ""
        if self.part is Part.REASONING:
            self.reasoning += held
        return [held] if held and self.part in (Part.START, Part.TEXT) else []

    def _check_uncut(self, content: str) -> None:
        """To end there would pass broken JSON off as a whole answer."""
        said = self._last_said + content
        if stop := next((stop for stop in self._stops if stop in said), None):
            raise BadArgument(
                f"the stop string {stop!r:.80} came up inside the JSON, and would cut it; leave it out",
                "stop",
            )
        self._last_said = said[-max(map(len, self._stops)) :]

    def _read(self, character: str) -> str | CallPiece:
        match self.part:
            case Part.START:
                return self._at_start(character)
            case Part.REASONING:
                return self._in_reasoning(character)
            case Part.TEXT:
                return self._in_text(character)
            case Part.FRAME:
                return self._in_frame(character)
        return self._in_arguments(character)

    def _at_start(self, character: str) -> str | CallPiece:
        self._held = (self._held + character).lstrip()
        thinks = self._thinking.opening if self._thinking else ""
        if thinks and self._held == thinks:
            self.part, self._held = Part.REASONING, ""
        elif (begun := _squeezed(self._held)) in self._openings:
            self.part, self.opening, self._held = Part.FRAME, self._openings[begun], begun[:-1]
            return self._in_frame(character)
        elif not (thinks.startswith(self._held) or any(one.startswith(begun) for one in self._openings)):
            self.part, held, self._held = Part.TEXT, self._held, ""
            return "".join(map(self._in_text, held))
        return ""

    def _in_reasoning(self, character: str) -> str:
        assert self._thinking
        self.reasoning += self._released(character, self._thinking.closing)
        if self._held == self._thinking.closing:
            self.part, self._held, self._thinking = Part.START, "", None
        return ""

    def _in_text(self, character: str) -> str:
        text = self._spaces + self._released(character, self._marker)
        # The spaces before a call belong to its form.
        said = text.rstrip() if self._marker else text
        self._spaces = text[len(said) :]
        if self._marker and self._held == self._marker:
            self.part, self.opening, self._spaces = Part.FRAME, self._marker, ""
        return said

    def _released(self, character: str, sought: str) -> str:
        """It holds on to what may be the start of `sought`."""
        text = self._held = self._held + character
        while not sought.startswith(self._held):
            self._held = self._held[1:]
        return text[: len(text) - len(self._held)]

    def _in_frame(self, character: str) -> str | CallPiece:
        assert self._form
        self._held += character.strip()
        before = self._form.between if self.calls else self._form.first
        if character != "{" or before is None:
            return ""
        found = re.fullmatch(rf"{_pattern(before)}(.+){_pattern(self._form.middle)}\{{", self._held)
        if not found or found[1] not in self._names:
            return ""
        self.part, self._held, self._depth, self.calls = Part.ARGUMENTS, "", 1, self.calls + 1
        return CallPiece(self.calls - 1, found[1], character)

    def _in_arguments(self, character: str) -> CallPiece:
        if self._is_escaped:
            self._is_escaped = False
        elif character == '"':
            self._is_quoted = not self._is_quoted
        elif self._is_quoted:
            self._is_escaped = character == "\\"
        else:
            self._depth += (character == "{") - (character == "}")
            self.part = Part.ARGUMENTS if self._depth else Part.FRAME
        return CallPiece(self.calls - 1, None, character)


def _openings(form: CallForm, names: Collection[str]) -> dict[str, str]:
    """By their text without spaces. With no marker, only a tool's name tells a call from other JSON."""
    texts = [form.marker] if form.marker else [f"{form.first}{name}{form.middle}{{" for name in names]
    return {_squeezed(text): text for text in texts}


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _pattern(frame: str) -> str:
    return r"\w+".join(map(re.escape, _squeezed(frame).split(ID)))
