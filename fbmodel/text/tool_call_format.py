"""How a model writes a call, as its template shows when it is given a made-up one."""

import json
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from fbmodel.errors import ValidationError

# In a form, this stands where the template writes a call's id.
ID = "\0"

_NAMES, _IDS, _SAID = ("probe_first", "probe_second"), ("Zq7Probe1", "Zq7Probe2"), "ProbeSaid"
_ARGUMENTS = {"probe_text": "x", "probe_count": 1}
_PARAMETERS = {
    "type": "object",
    "properties": {
        "probe_text": {"type": "string", "description": "A text."},
        "probe_count": {"type": "integer", "description": "A count."},
    },
    "required": list(_ARGUMENTS),
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A probe.", "parameters": _PARAMETERS}}
    for name in _NAMES
]
_WRITTEN = re.compile(r"\s*".join(map(re.escape, re.findall(r'"\w+"|\S', json.dumps(_ARGUMENTS)))))
_CALL = re.compile(rf"(?:{'|'.join(_NAMES)})(.*?){_WRITTEN.pattern}", re.DOTALL)
_MARKER = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]|<\S+$")
# Any more is something else that the template adds, such as instructions.
_LONGEST_SYNTAX = 256

Render = Callable[[list[dict[str, Any]], list[dict[str, Any]]], str]


class ToolCallFormat(NamedTuple):
    """A reply is `first`, a name, `middle`, the arguments as JSON, and `last`.

    `between` leads from the arguments of one call to the name of the next. Without it, a reply has only one.
    """

    first: str
    middle: str
    between: str | None
    last: str

    @property
    def marker(self) -> str:
        """What announces a call anywhere in a text. Without one, calls can only be the whole reply."""
        return found[0] if (found := _MARKER.match(self.first)) else ""


def infer_format(render: Render, ends: Collection[str], name: str) -> ToolCallFormat:
    """`render` takes messages and tools. `ends` are the tokens that end a turn."""
    asked = {"role": "user", "content": "Hello"}
    try:
        plain = render([asked, {"role": "assistant", "content": _SAID}], _TOOLS)
    except ValidationError as error:
        raise ValidationError(f"{error}; it seems to take no tools, so leave them out") from None
    if _NAMES[0] not in plain:
        raise ValidationError(f"{name}: its chat template has no tools; use a model that was tuned for them")
    before, _, after = plain.partition(_SAID)

    def reply(count: int) -> str:
        calls = [
            {"id": id_, "type": "function", "function": {"name": tool, "arguments": _ARGUMENTS}}
            for tool, id_ in zip(_NAMES[:count], _IDS, strict=False)
        ]
        try:
            text = render([asked, {"role": "assistant", "tool_calls": calls}], _TOOLS)
        except ValidationError:
            return ""
        if not text.startswith(before.rstrip()):
            return ""
        text = text[len(before.rstrip()) :].removesuffix(after)
        for end in filter(None, ends):
            text = text.partition(end)[0]
        return re.sub("|".join(_IDS), ID, text).strip()

    match _CALL.split(one := reply(1)):
        case [first, middle, last] if first and "probe_" not in (syntax := first + middle + last):
            form = ToolCallFormat(first, middle, None, last)
            if len(syntax) <= _LONGEST_SYNTAX and (form.marker or ID not in first + middle):
                two = _CALL.split(reply(2))
                is_alike = len(two) == 5 and two[:2] + two[3:] == [first, middle, middle, last]
                return form._replace(between=two[2]) if is_alike else form
    shown = f": {one.replace(ID, 'ID')!r:.200}" if _NAMES[0] in one else ""
    raise ValidationError(
        f"{name}: its chat template does not write a call as a name and then JSON arguments, so its calls "
        f"cannot be read{shown}; use it without tools, or with a schema"
    )
