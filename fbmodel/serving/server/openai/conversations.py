"""What a chat and a request for a response have in common: messages, tools and the template's variables."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from fbmodel.serving.server.errors import BadRequest
from fbmodel.serving.server.openai.generation_requests import Json
from fbmodel.serving.server.openai.requests import Strict
from fbmodel.text.generator import GenerationOptions

Mode = Literal["none", "auto", "required"]

ANY_OBJECT = {"type": "object"}
MOST_MESSAGES = 100_000
# Every value in JSON comes after one of these marks. No model reads so many.
_MARKS, _MOST_MARKS = (b",", b"[", b"{"), 1_000_000
_OF_FUNCTION = "description", "parameters", "strict"

UNSUPPORTED = {
    **dict.fromkeys(("add_generation_prompt", "include_reasoning"), (True,)),
    **dict.fromkeys(("continue_final_message", "add_special_tokens", "echo"), (False,)),
    "chat_template": (),
    "documents": ([],),
    "reasoning_format": ("none", "auto"),
}


class Allowed(NamedTuple):
    """A choice among some of the tools."""

    mode: str
    names: set[str]


class _Part(Strict, kw_only=True, tag_field="type"):
    cache_control: Any = None
    prompt_cache_breakpoint: Any = None


class TextPart(_Part, tag="text"):
    text: str


class RefusalPart(_Part, tag="refusal"):
    text: str = msgspec.field(name="refusal")


def check_size(body: bytearray) -> None:
    """A schema or a call's arguments may be any JSON, which takes many times its size once it is read."""
    if len(body) > _MOST_MARKS and sum(map(body.count, _MARKS)) > _MOST_MARKS:
        raise BadRequest(f"the request has over {_MOST_MARKS:,} commas and brackets; shorten it")


Content = str | Sequence[TextPart | RefusalPart] | None


def text_of(content: Content) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content or ())


def message(role: str, content: Content, **others: Any) -> Json:
    """For a template. Those know the developer by its older name, and many fail without a content."""
    given = {name: value for name, value in others.items() if value}
    return {"role": "system" if role == "developer" else role, "content": text_of(content), **given}


def call(identifier: str | None, name: str, arguments: str | Json) -> Json:
    """The arguments of a call that was cut short are no JSON, and so reach the template as a string."""
    if arguments and isinstance(arguments, str):
        try:
            msgspec.json.decode(arguments, type=msgspec.Raw)
        except (msgspec.DecodeError, RecursionError):
            arguments = msgspec.json.encode(arguments).decode()
    head = {"id": identifier} if identifier else {}
    return head | {"type": "function", "function": {"name": name, "arguments": arguments}}


def function(name: str, described: object = None) -> Json:
    """A tool as it is `described` in either API, or with only its name the choice of one."""
    given = {key: value for key in _OF_FUNCTION if (value := getattr(described, key, None)) is not None}
    return {"type": "function", "function": {"name": name, **given}}


def with_tools(
    options: GenerationOptions,
    tools: list[Json],
    choice: str | Json | Allowed | None,
    is_parallel: bool | None,
) -> GenerationOptions:
    if isinstance(choice, Allowed):
        tools, choice = _only(tools, choice.names), choice.mode
    return options._replace(tools=tools or None, tool_choice=choice, parallel_tool_calls=is_parallel)


def _only(tools: list[Json], names: set[str]) -> list[Json]:
    if unknown := names - {tool["function"]["name"] for tool in tools}:
        raise BadRequest(
            f"tool_choice allows {min(unknown)!r:.100}, which is not among the tools", "tool_choice"
        )
    return [tool for tool in tools if tool["function"]["name"] in names]


def variables(given: Json | None, effort: str | None, parameter: str) -> Json:
    """Templates agree on a name for turning reasoning off, but on none for its amount."""
    if effort not in (None, "none"):
        raise BadRequest(
            f'{parameter} may only have the effort "none" here; '
            "give the variables of this model's template in chat_template_kwargs",
            parameter,
        )
    return ({"enable_thinking": False} if effort else {}) | (given or {})
