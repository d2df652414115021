"""Messages to token ids, through the file's own template, which runs in a sandbox."""

import datetime
import itertools
import json
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from fbmodel.errors import ValidationError
from fbmodel.text.settings import CHAT_TEMPLATE, Settings
from fbmodel.text.tokenizing import Tokenizer

Messages = Sequence[Mapping[str, Any]]


class Chat:
    def __init__(self, settings: Settings, tokenizer: Tokenizer) -> None:
        self._name, self._tokenizer, self._most_tokens = settings.name, tokenizer, settings.max_length
        if (source := settings.text(CHAT_TEMPLATE)) is None:
            raise ValidationError(f"{self._name}: has no chat template; give the prompt as one string")
        # The options and helpers that checkpoints' templates are written for.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
            value, ensure_ascii=ensure_ascii, **options
        )
        self._variables = {"tools": None, "documents": None, "add_generation_prompt": True}
        self._variables |= settings.get("text.special_tokens", dict, {})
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
        tokenizer, mark, spelled = self._tokenizer, secrets.token_hex(16), list[object]()
        most = self._most_tokens

        def disguised(value: Any) -> Any:
            """With `mark` around each special token's first character, only the template's own are found."""
            if isinstance(value, str):
                spelled.extend(tokens := list(itertools.islice(tokenizer.special.finditer(value), most + 1)))
                if len(spelled) > most:
                    raise ValidationError(
                        f"the prompt has over the {most:,} tokens that this model takes; shorten it"
                    )
                return (
                    tokenizer.special.sub(lambda found: found[0].replace("", mark, 2), value)
                    if tokens
                    else value
                )
            if isinstance(value, Mapping):
                return {key: disguised(item) for key, item in value.items()}
            return list(map(disguised, value)) if isinstance(value, list | tuple) else value

        text = self._rendered(disguised(list(messages)))
        if not spelled:
            return tokenizer.prompt(text, add_special_tokens=False)
        ids = list[int]()
        for position, part in enumerate(tokenizer.special.split(text)):
            ids += (
                [tokenizer.backend.token_to_id(part)]
                if position % 2
                else tokenizer.literal(part.replace(mark, ""))
            )
            if len(ids) > most:  # It will be refused, and the rest could be millions.
                break
        return ids

    def _rendered(self, messages: Messages) -> str:
        try:
            return self._template.render(self._variables, messages=messages)
        except Exception as error:  # A template is a stranger's program, and can raise anything.
            raise ValidationError(f"{self._name}: its chat template refused the messages: {error}") from None


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and changes none of it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
