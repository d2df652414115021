"""Messages to token ids, through the file's own template, which runs in a sandbox."""

import datetime
import itertools
import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from fbmodel.errors import ValidationError
from fbmodel.text.settings import CHAT_TEMPLATE, Settings
from fbmodel.text.tokenizing import Tokenizer

Messages = Sequence[Mapping[str, Any]]

_REASONING = "reasoning_content", "thinking", "reasoning"


class Chat:
    def __init__(self, settings: Settings, tokenizer: Tokenizer) -> None:
        self._name, self._tokenizer, self._most_tokens = settings.name, tokenizer, settings.max_length
        if (source := settings.text(CHAT_TEMPLATE)) is None:
            raise ValidationError(f"{self._name}: has no chat template; give the prompt as one string")
        others = settings.get("text.control_tokens", list, [])
        added = tokenizer.backend.get_added_tokens_decoder().items()
        self._controls = {token.content: n for n, token in added if token.special or token.content in others}
        longest_first = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        # The options and helpers that checkpoints' templates are written for.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
            value, ensure_ascii=ensure_ascii, **options
        )
        self._variables = {"tools": None, "documents": None} | settings.get("text.special_tokens", dict, {})
        helpers = {
            "raise_exception": _refuse,
            "strftime_now": lambda form: datetime.datetime.now().strftime(form),
        }
        try:
            self._template = environment.from_string(source, helpers)
        except (TemplateError, RecursionError) as error:
            raise ValidationError(f"{self._name}: its chat template cannot be read: {error}") from None

    def prompt(self, messages: Messages) -> list[int]:
        """A message that spells a special token stays text, and so cannot end its turn or forge another."""
        if not messages or not all(
            isinstance(m, Mapping) and isinstance(m.get("role"), str) for m in messages
        ):
            raise ValidationError(
                'messages must be a list of dicts such as {"role": "user", "content": "Hi"}'
            )
        # Digits outlast whatever a template does to a text, such as writing it as JSON.
        mark, spelled, most = str(secrets.randbits(128)), itertools.count(1), self._most_tokens

        def numbered(found: re.Match[str]) -> str:
            if next(spelled) > most:
                raise ValidationError(
                    f"the prompt has over the {most:,} tokens that this model takes; shorten it"
                )
            return f"{mark}{self._controls[found[0]]}{mark}"

        def disguised(value: Any) -> Any:
            if isinstance(value, str):
                return self._control.sub(numbered, value)
            if isinstance(value, Mapping):
                return {disguised(key): disguised(item) for key, item in value.items()}
            return list(map(disguised, value)) if isinstance(value, list | tuple) else value

        text = self.rendered(disguised(list(map(_normalized, messages))), {"add_generation_prompt": True})
        first, *others = re.split(rf"{mark}([0-9]{{1,9}}?){mark}", text)
        ids = self._encoded(first)
        for token, after in zip(others[::2], others[1::2], strict=True):
            if len(ids) > most:  # It will be refused, and the rest could be millions.
                break
            ids += self._spelled_out(int(token)) + _midway(self._encoded, after)
        return ids

    def _encoded(self, text: str) -> list[int]:
        return self._tokenizer.prompt(text, add_special_tokens=False)

    def _spelled_out(self, token: int) -> list[int]:
        text = self._tokenizer.backend.id_to_token(token) or ""
        # Some vocabularies have it as a word too.
        if token in (ids := _midway(self._as_plain_text, text)):
            return [part for character in text for part in _midway(self._as_plain_text, character)]
        return ids

    def _as_plain_text(self, text: str) -> list[int]:
        backend = self._tokenizer.backend
        text = backend.normalizer.normalize_str(text) if backend.normalizer else text
        words = backend.pre_tokenizer.pre_tokenize_str(text) if backend.pre_tokenizer else [(text, None)]
        return [token.id for word, _ in words for token in backend.model.tokenize(word)]

    def rendered(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**self._variables, **variables}, messages=messages)
        except Exception as error:  # A template is a stranger's program, and can raise anything.
            raise ValidationError(f"{self._name}: its chat template refused the messages: {error}") from None


def _normalized(message: Mapping[str, Any]) -> dict[str, Any]:
    """As transformers gives it to a template: with no None, and its reasoning under the usual names."""
    kept = {key: value for key, value in message.items() if value is not None}
    if (reasoning := next((kept[key] for key in _REASONING if key in kept), None)) is None:
        return kept
    return {"thinking": reasoning} | kept | {"reasoning_content": reasoning}


def _midway(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """Its tokens inside a text. At the start of one, SentencePiece would put a space before it."""
    line, both = encode("\n"), encode("\n" + text)
    return both[len(line) :] if both[: len(line)] == line else encode(text)


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and changes none of it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
