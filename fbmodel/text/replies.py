"""What a Python user gets of a generation that has a schema or tools."""

import json
import secrets
from collections.abc import Iterable, Iterator
from typing import Any, Self

from fbmodel.errors import ValidationError
from fbmodel.text.generation import Generation
from fbmodel.text.tool_call_parser import ReplyPart, ToolCallDelta, ToolCallParser
from fbmodel.text.tools import ID_LENGTH


class Reply(str):
    """What `generate` returns when it is given tools: a string with the text before the calls.

    `tool_calls` is a list of dicts, each with an "id" and a "function" that has a "name" and a dict of
    "arguments". `reasoning` is what a reasoning model thought first.
    """

    tool_calls: list[dict[str, Any]]
    reasoning: str

    def __new__(cls, text: str = "", tool_calls: Iterable[dict[str, Any]] = (), reasoning: str = "") -> Self:
        reply = super().__new__(cls, text)
        reply.tool_calls, reply.reasoning = list(tool_calls), reasoning
        return reply

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's whole turn, to append to the messages."""
        others = {"tool_calls": self.tool_calls, "reasoning_content": self.reasoning}
        return {"role": "assistant", "content": str(self)} | {key: v for key, v in others.items() if v}


def contents(generation: Generation) -> Iterator[str]:
    return (part for part in _parts(generation) if isinstance(part, str))


def replies(generation: Generation, *, needs_call: bool) -> Iterator[Reply]:
    """Each chunk of content, and at last one with no text that has the calls and the reasoning."""
    names, arguments = list[str](), list[list[str]]()
    for part in _parts(generation):
        if isinstance(part, str):
            yield Reply(part)
            continue
        if part.name:
            names.append(part.name)
            arguments.append([])
        arguments[-1].append(part.arguments)
    parser = generation.parser or ToolCallParser(None)
    # Also between two calls, or the later ones would be lost without a word.
    if (needs_call or parser.opening) and generation.was_cut_short:
        raise _cut_short(generation, "its call was whole")
    yield Reply("", map(_call, names, map("".join, arguments)), parser.reasoning.strip())


def _parts(generation: Generation) -> Iterator[str | ToolCallDelta]:
    if (parser := generation.parser) is None:
        yield from generation
        return
    for text in generation:
        yield from parser.add(text)
    yield from parser.finish()
    if generation.was_cut_short and parser.part is ReplyPart.REASONING:
        raise _cut_short(generation, "the model's reasoning was over")


def _cut_short(generation: Generation, before: str) -> ValidationError:
    return ValidationError(
        f"the reply was cut short after {generation.new_tokens:,} tokens, before {before}; raise max_tokens"
    )


def _call(name: str, arguments: str) -> dict[str, Any]:
    function = {"name": name, "arguments": json.loads(arguments)}
    return {"id": secrets.token_hex(ID_LENGTH)[:ID_LENGTH], "type": "function", "function": function}
