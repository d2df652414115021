"""What the clients of the chat benchmarks say, with exact counts of tokens."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jinja2
import tokenizers

from tools.bench import text
from tools.bench.load import posted

# It has strings, numbers and choices, and is too long to be finished, so every answer has all its tokens.
PERSON = {
    "name": {"type": "string"},
    "age": {"type": "integer"},
    "role": {"enum": ["author", "reader"]},
    "remark": {"type": "string"},
}
_EARLIER_TURNS = 10
# A little more than the template adds to a message. The last one makes up the count.
_TEMPLATE_TOKENS = 8


class Prompt(NamedTuple):
    """It has so many `tokens`. Only the first `shared` are those of any earlier prompt."""

    messages: list[dict]
    tokens: int
    shared: int

    def request(self, new_tokens: int, *, schema: bool = False) -> bytes:
        body = {"model": "chat", "messages": self.messages, "max_tokens": new_tokens, "temperature": 0}
        body |= {"ignore_eos": not schema, "stream": True, "stream_options": {"include_usage": True}}
        if schema:
            people = _object({"people": {"type": "array", "items": _object(PERSON), "minItems": 12}})
            described = {"name": "people", "strict": True, "schema": people}
            body["response_format"] = {"type": "json_schema", "json_schema": described}
        return posted("/v1/chat/completions", body)


class Prompts:
    """No two messages begin with the same token, so a cache knows nothing of a new one."""

    def __init__(self, checkpoint: Path) -> None:
        self.template = json.loads((checkpoint / "tokenizer_config.json").read_text())["chat_template"]
        self._render = jinja2.Template(self.template).render
        self._tokenizer = tokenizers.Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
        self._words = " ".join(text.prose()).split()
        self._starts = self._new_starts()

    def new(self, tokens: int, history: tuple[dict, ...] = ()) -> Prompt:
        """`history`, and a message of so many tokens."""
        messages = [*history, self._message("user", tokens)]
        whole = self._render(messages=messages, add_generation_prompt=True)
        before = whole[: whole.rindex(messages[-1]["content"])]
        return Prompt(messages, len(self._ids(whole)), len(self._ids(before)))

    def conversation(self, tokens: int) -> tuple[dict, ...]:
        """It has so many tokens with those of the template."""
        roles = ["user", "assistant"] * _EARLIER_TURNS
        messages = [self._message(role, tokens // len(roles) - _TEMPLATE_TOKENS) for role in roles[:-1]]
        spare = tokens - self._length([*messages, self._message(roles[-1], 1)])
        messages.append(self._message(roles[-1], 1 + spare))
        assert self._length(messages) == tokens
        return tuple(messages)

    def _message(self, role: str, tokens: int) -> dict:
        for start in self._starts:
            ids = self._ids(" ".join(self._words[start : start + tokens]))[:tokens]
            if len(ids) == tokens and self._ids(content := self._tokenizer.decode(ids)) == ids:
                return {"role": role, "content": content}
        raise AssertionError("the prose has no more words to begin with")

    def _new_starts(self) -> Iterator[int]:
        seen, words = set(), list(enumerate(self._words))
        random.Random(0).shuffle(words)
        for start, word in words:
            if word.isalpha() and (first := self._ids(word)[0]) not in seen:
                seen.add(first)
                yield start

    def _length(self, messages: list[dict]) -> int:
        return len(self._ids(self._render(messages=messages)))

    def _ids(self, content: str) -> list[int]:
        return self._tokenizer.encode(content, add_special_tokens=False).ids


def _object(properties: dict) -> dict:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}
