"""What a Python user gets of a generation that has a schema or tools."""

import json
import secrets
from collections.abc import Iterable, Iterator
from typing import Any, Self

from fbmodel.errors import ValidationError
from fbmodel.text.generation import Generation
from fbmodel.text.tool_calls import CallPiece, CallReader, Part
from fbmodel.text.tools import ID_LENGTH


class Reply(str):
    """The text of a reply, its `tool_calls`, whose arguments are dicts, and the `reasoning` before both."""

    tool_calls: list[dict[str, Any]]
    reasoning: str

    def __new__(cls, text: str = "", tool_calls: Iterable[dict[str, Any]] = (), reasoning: str = "") -> Self:
        reply = super().__new__(cls, text)
        reply.tool_calls, reply.reasoning = list(tool_calls), reasoning
        return reply

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to add to the conversation."""
        others = {"tool_calls": self.tool_calls, "reasoning_content": self.reasoning}
        return {"role": "assistant", "content": str(self)} | {key: v for key, v in others.items() if v}


def contents(generation: Generation) -> Iterator[str]:
    return (part for part in _parts(generation) if isinstance(part, str))


def replies(generation: Generation, *, needs_call: bool) -> Iterator[Reply]:
    """Each piece of content, and at last one with no text that has the calls and the reasoning."""
    names, arguments = list[str](), list[list[str]]()
    for part in _parts(generation):
        if isinstance(part, str):
            yield Reply(part)
            continue
        if part.name:
            names.append(part.name)
            arguments.append([])
        arguments[-1].append(part.arguments)
    reader = generation.reader or CallReader(None)
    # Also between two calls, or the later ones would be lost without a word.
    if (needs_call or reader.opening) and generation.was_cut_short:
        raise _cut_short(generation, "its call was whole")
    yield Reply("", map(_call, names, map("".join, arguments)), reader.reasoning.strip())


def _parts(generation: Generation) -> Iterator[str | CallPiece]:
    if (reader := generation.reader) is None:
        yield from generation
        return
    for text in generation:
        yield from reader.add(text)
    yield from reader.finish()
    if generation.was_cut_short and reader.part is Part.REASONING:
        raise _cut_short(generation, "the model's reasoning was over")


def _cut_short(generation: Generation, before: str) -> ValidationError:
    return ValidationError(
        f"the reply was cut short after {generation.new_tokens:,} tokens, before {before}; raise max_tokens"
    )


def _call(name: str, arguments: str) -> dict[str, Any]:
    function = {"name": name, "arguments": json.loads(arguments)}
    return {"id": secrets.token_hex(ID_LENGTH)[:ID_LENGTH], "type": "function", "function": function}
