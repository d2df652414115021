"""From a request's schema and tools to what its replies may be."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fbmodel.errors import ValidationError
from fbmodel.text import grammars
from fbmodel.text.arguments import blaming
from fbmodel.text.tool_call_format import ToolCallFormat
from fbmodel.text.tool_call_parser import ReasoningTags, ToolCallParser
from fbmodel.text.tools import Tools
from fbmodel.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from fbmodel.text.chat import Chat

# These settings could end a schema's text or a call too early, or keep it from ending.
AGAINST_GRAMMARS = (
    *("min_length", "min_new_tokens", "forced_bos_token_id", "forced_eos_token_id"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "num_beams", "stop_strings"),
)
_AROUND_REASONING = ("<think>", "</think>"), ("[THINK]", "[/THINK]")


class ReplyFormat:
    """A reply satisfies one of the `matchers`, or is free text unless it `is_forced`.

    Its text has no `hidden` tokens, and goes through a `parser`.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        schema: Any,
        tools: Tools | None,
        form: ToolCallFormat | None,
        tags: ReasoningTags | None,
        settings: Mapping[str, Any],
    ) -> None:
        _check(settings)
        is_required = bool(tools and tools.is_required)
        self.vocabulary, self.tags, self.is_forced = vocabulary, tags, is_required or schema is not None
        with blaming("tools"):
            self.matchers = [grammars.of_calls(tools, form, vocabulary)] if tools and form else []
        if schema is not None and not is_required:
            with blaming("schema"):
                self.matchers.append(grammars.of_schema(schema, vocabulary))
        marks = [*(form or ()), *(tags[:2] if tags else ())]
        shown = {marker for text in marks for marker in vocabulary.parts(text or "")[1::2]}
        self.hidden = {token: text for token, text in vocabulary.special.items() if text not in shown}
        names, stops = tools.functions if tools else (), settings.get("stop_strings", ())
        is_json = schema is not None
        self.parser = functools.partial(ToolCallParser, form, names, tags, is_json=is_json, stops=stops)


def reasoning_tags_after(prompt: list[int], chat: "Chat", vocabulary: Vocabulary) -> ReasoningTags | None:
    """None if the model does not reason, or its template has closed the reasoning already."""
    end = vocabulary.decode(prompt[-24:]).rstrip()
    for opening, closing in _AROUND_REASONING:
        if (opening in chat.source or closing in chat.source) and not end.endswith(closing):
            return ReasoningTags(opening, closing, end.endswith(opening))
    return None


def _check(settings: Mapping[str, Any]) -> None:
    asked = {
        **settings,
        "num_beams": settings.get("num_beams", 1) > 1,
        "forced_bos_token_id": "forced_bos_token_id" in settings,
        # The caller's own are followed in free text, and looked for in a schema's answer.
        "stop_strings": None,
    }
    if name := next((key for key in AGAINST_GRAMMARS if asked.get(key)), None):
        raise ValidationError(
            f"{name} cannot be followed together with a schema or a call of a tool; leave it out"
        )
    if not settings["eos_token_id"]:
        raise ValidationError(
            "a schema or a call of a tool must be able to end; leave out ignore_eos, or give eos_token_id"
        )
