"""The tools of a request, and the earlier calls in its messages."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from fbmodel.errors import ValidationError
from fbmodel.text.arguments import BadArgument
from fbmodel.text.schemas import as_json

MOST_TOOLS = 512
# Mistral's templates take no other length.
ID_LENGTH = 9

_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_SHAPE = '{"type": "function", "function": {"name": ..., "parameters": {...}}}'


class Tools(NamedTuple):
    """The template sees all that are `shown`. The model may call the `functions`, which are by name."""

    shown: list[dict[str, Any]]
    functions: dict[str, dict[str, Any]]
    is_required: bool
    is_parallel: bool


def offered(tools: Any, choice: Any, is_parallel: bool | None) -> Tools | None:
    """None if no tool may be called."""
    if not isinstance(tools, list | tuple | None):
        raise ValidationError(f"tools must be a list of dicts such as {_SHAPE}")
    if len(tools or ()) > MOST_TOOLS:
        raise ValidationError(f"there are {len(tools or ()):,} tools; give at most {MOST_TOOLS}")
    shown, functions = as_json(tools or [], "the list of tools"), dict[str, Any]()
    for position, tool in enumerate(shown):
        match tool:
            case {"type": "function", "function": {"name": str(name)} as function}:
                if not _NAME.fullmatch(name) or name in functions:
                    raise ValidationError(
                        f"tool {position} is named {name!r:.80}; give each a name of its own, of at most "
                        "128 letters, digits and _-.:/"
                    )
                functions[name] = function
            case _:
                raise ValidationError(f"tool {position} must be a dict such as {_SHAPE}")
    match choice:
        case None | "auto" | "none":
            is_offered = functions and choice != "none"
            return Tools(shown, functions, False, is_parallel is not False) if is_offered else None
        case "required" if functions:
            return Tools(shown, functions, True, is_parallel is not False)
        case {"type": "function", "function": {"name": str(name)}} if name in functions:
            return Tools(shown, {name: functions[name]}, True, False)
        case "required" | {"type": "function", "function": {"name": str()}}:
            raise BadArgument(f"tool_choice is {choice!r:.200}, but tools has no such tool", "tool_choice")
    raise BadArgument(
        'tool_choice must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}, '
        f"not {choice!r:.80}",
        "tool_choice",
    )


def for_template(calls: Any) -> list[dict[str, Any]]:
    """Templates are written for arguments that are a dict."""
    if not isinstance(calls, list | tuple):
        raise ValidationError("a message's tool_calls must be a list")
    return list(map(_with_parsed_arguments, calls))


def _with_parsed_arguments(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise ValidationError(
            'a call must be a dict such as {"type": "function", "function": {"name": ..., "arguments": ...}}'
        )
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise ValidationError(
            f"the arguments of an earlier call of {function['name']!r:.80} are not JSON: {error}"
        ) from None
    function = {**function, "arguments": arguments}
    return {**call, "function": function} if "function" in call else function


def for_strict_template(message: dict[str, Any]) -> dict[str, Any]:
    """Some templates want content beside calls, or ids of one length, which clients cannot know."""
    if "tool_call_id" in message:
        return message | {"tool_call_id": _short(message["tool_call_id"])}
    if "tool_calls" in message:
        calls = [call | {"id": _short(call.get("id"))} for call in message["tool_calls"]]
        return {"content": ""} | message | {"tool_calls": calls}
    return message


def _short(name: Any) -> str:
    if isinstance(name, str) and len(name) == ID_LENGTH and name.isalnum():
        return name
    return hashlib.sha256(ascii(name).encode()).hexdigest()[:ID_LENGTH]
