"""From a request's schema and tools to what its replies may be."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from fbmodel.errors import ValidationError
from fbmodel.text import grammars
from fbmodel.text.arguments import blaming
from fbmodel.text.call_forms import CallForm
from fbmodel.text.tool_calls import CallReader, Thinking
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


class Outline(NamedTuple):
    """A reply satisfies one of the `matchers`, or is free text unless it `is_forced`.

    Its text has no `hidden` tokens, and goes through a `reader`.
    """

    vocabulary: Vocabulary
    matchers: list[Any]
    is_forced: bool
    thinking: Thinking | None
    hidden: dict[int, str]
    reader: Callable[[], CallReader]

    @classmethod
    def of(
        cls,
        vocabulary: Vocabulary,
        schema: Any,
        tools: Tools | None,
        form: CallForm | None,
        thinking: Thinking | None,
        settings: Mapping[str, Any],
    ) -> "Outline":
        is_required = bool(tools and tools.is_required)
        is_forced = is_required or schema is not None
        _check(settings)
        with blaming("tools"):
            matchers = [grammars.of_calls(tools, form, vocabulary)] if tools and form else []
        if schema is not None and not is_required:
            with blaming("schema"):
                matchers.append(grammars.of_schema(schema, vocabulary))
        marks = [*(form or ()), *(thinking[:2] if thinking else ())]
        shown = {marker for text in marks for marker in vocabulary.parts(text or "")[1::2]}
        hidden = {token: text for token, text in vocabulary.special.items() if text not in shown}
        names = tools.functions if tools else ()
        stops = settings.get("stop_strings", ())
        reader = functools.partial(CallReader, form, names, thinking, is_json=schema is not None, stops=stops)
        return cls(vocabulary, matchers, is_forced, thinking, hidden, reader)


def thinking_after(prompt: list[int], chat: "Chat", vocabulary: Vocabulary) -> Thinking | None:
    """None if the model does not reason, or its template has closed the reasoning already."""
    end = vocabulary.decode(prompt[-24:]).rstrip()
    for opening, closing in _AROUND_REASONING:
        if (opening in chat.source or closing in chat.source) and not end.endswith(closing):
            return Thinking(opening, closing, end.endswith(opening))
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
