"""Messages to token ids, through the file's own template, which runs in a sandbox."""

import contextlib
import datetime
import functools
import itertools
import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from fbmodel.errors import ValidationError
from fbmodel.text.arguments import BadArgument, PromptTooLong
from fbmodel.text.settings import CHAT_TEMPLATE, Settings
from fbmodel.text.tokenizing import Tokenizer, any_of
from fbmodel.text.tools import for_strict_template, for_template

Messages = Sequence[Mapping[str, Any]]

_REASONING = "reasoning_content", "thinking", "reasoning"
# transformers takes this one, if there is one, whenever there are tools.
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_NO_VARIABLES = "messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template"


class Chat:
    def __init__(self, settings: Settings, tokenizer: Tokenizer) -> None:
        self._name, self._tokenizer, self._most_tokens = settings.name, tokenizer, settings.max_length
        if (source := settings.text(CHAT_TEMPLATE)) is None:
            raise ValidationError(f"{self._name}: has no chat template; give the prompt as one string")
        self.source, self._tool_source = source, settings.text(_TOOL_TEMPLATE)
        others = settings.get("text.control_tokens", list, [])
        added = tokenizer.backend.get_added_tokens_decoder().items()
        self._controls = {token.content: n for n, token in added if token.special or token.content in others}
        self._control_texts = {n: text for text, n in self._controls.items()}
        self._control = any_of(self._controls)
        # The options and helpers that checkpoints' templates are written for.
        environment = self._environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
            value, ensure_ascii=ensure_ascii, **options
        )
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
        special = settings.get("text.special_tokens", dict, {})
        self._variables = {"tools": None, "documents": None} | special
        self._reserved = {*_NO_VARIABLES, *special, *environment.globals}
        self._template = self._compiled(source)

    def prompt(
        self, messages: Messages, tools: Any = None, variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        """Whatever spells a special token stays text, and so cannot end its turn or forge another."""
        if not messages or not all(
            isinstance(m, Mapping) and isinstance(m.get("role"), str) for m in messages
        ):
            raise ValidationError(
                'messages must be a list of dicts such as {"role": "user", "content": "Hi"}'
            )
        if not isinstance(variables := variables or {}, Mapping):
            raise BadArgument("the template's variables must be a dict", "template_variables")
        if taken := sorted(self._reserved & variables.keys()):
            raise BadArgument(
                f"{taken[0]!r} cannot be set as a variable of the template; leave it out",
                "template_variables",
            )
        sources = self.source + (self._tool_source or "")
        if "tool_calls" not in sources and any(m.get("tool_calls") for m in messages):
            raise ValidationError(
                f"{self._name}: its chat template has no tools, and would lose the messages' tool_calls"
            )
        # Digits outlast whatever a template does to a text, such as writing it as JSON.
        mark, spelled, most = str(secrets.randbits(128)), itertools.count(1), self._most_tokens

        def numbered(found: re.Match[str]) -> str:
            if next(spelled) > most:
                raise PromptTooLong.since(f"it has over the {most:,} tokens that this model takes")
            return f"{mark}{self._controls[found[0]]}{mark}"

        def disguised(value: Any) -> Any:
            if isinstance(value, str):
                return self._control.sub(numbered, value)
            if isinstance(value, Mapping):
                return {disguised(key): disguised(item) for key, item in value.items()}
            return list(map(disguised, value)) if isinstance(value, list | tuple) else value

        try:
            turns = disguised([self._whole(_normalized(message)) for message in messages])
            variables = disguised({**variables, "tools": tools, "add_generation_prompt": True})
        except RecursionError:
            raise ValidationError("the messages, tools or variables are nested too deeply") from None
        text = self.conversation(turns, variables)
        first, *others = re.split(rf"{mark}([0-9]{{1,9}}?){mark}", text)
        ids = self._encoded(first)
        for token, after in zip(others[::2], others[1::2], strict=True):
            if len(ids) > most:  # It will be refused, and the rest could be millions.
                break
            spelling = self._control_texts.get(int(token), "")
            ids += self._spelled_out(spelling, int(token)) + _midway(self._encoded, after)
        return ids

    def _whole(self, message: dict[str, Any]) -> dict[str, Any]:
        """A template may join the parts of a content. If they spell a token between them, they become one."""
        if not isinstance(parts := message.get("content"), list | tuple):
            return message
        is_text = [isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts]
        texts = [part["text"] for part in itertools.compress(parts, is_text)]
        if len(texts) < 2 or not self._control.search(
            "".join(self._control.sub("\0", text).strip() for text in texts)
        ):
            return message
        others = [part for part, has_text in zip(parts, is_text, strict=True) if not has_text]
        return message | {"content": [*others, {"type": "text", "text": "".join(texts)}]}

    def _encoded(self, text: str) -> list[int]:
        """The template spells its tokens exactly. Others, such as a full-width one, come of normalizing."""
        backend = self._tokenizer.backend
        if backend.normalizer is None:
            return self._tokenizer.prompt(text, add_special_tokens=False)
        text, normal = str(self._tokenizer.shortened(text)), backend.normalizer.normalize_str
        [encoding], ids = backend.encode_batch([text], add_special_tokens=False), list[int]()
        for position, token in enumerate(encoding.ids):
            if (exact := self._control_texts.get(token)) is not None:
                written = text[slice(*encoding.token_to_chars(position))]
                # The unknown token stands for a text that is nothing like its name.
                if exact not in written and normal(exact).strip(" ▁") in normal(written):
                    ids += self._spelled_out(written, token)
                    continue
            ids.append(token)
        return ids

    def _spelled_out(self, text: str, token: int) -> list[int]:
        # Some vocabularies have it as a word too.
        if token in (ids := _midway(self._as_plain_text, text)):
            return [part for character in text for part in _midway(self._as_plain_text, character)]
        return ids

    def _as_plain_text(self, text: str) -> list[int]:
        backend = self._tokenizer.backend
        text = backend.normalizer.normalize_str(text) if backend.normalizer else text
        words = backend.pre_tokenizer.pre_tokenize_str(text) if backend.pre_tokenizer else [(text, None)]
        return [token.id for word, _ in words for token in backend.model.tokenize(word)]

    def conversation(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        if (amended := list(map(for_strict_template, messages))) != messages:
            with contextlib.suppress(ValidationError):
                return self.rendered(messages, variables)
        return self.rendered(amended, variables)

    def rendered(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        template = self._tool_template if variables.get("tools") else self._template
        try:
            return template.render({**self._variables, **variables, "messages": messages})
        except Exception as error:  # A template is a stranger's program, and can raise anything.
            raise ValidationError(f"{self._name}: its chat template refused the messages: {error}") from None

    @functools.cached_property
    def _tool_template(self) -> Template:
        return self._compiled(self._tool_source) if self._tool_source else self._template

    def _compiled(self, source: str) -> Template:
        try:
            return self._environment.from_string(source)
        except (TemplateError, RecursionError) as error:
            raise ValidationError(f"{self._name}: its chat template cannot be read: {error}") from None


def _normalized(message: Mapping[str, Any]) -> dict[str, Any]:
    """As transformers gives it to a template: with no None, and its reasoning under the usual names."""
    kept = {key: value for key, value in message.items() if value is not None}
    if calls := kept.pop("tool_calls", None):
        kept["tool_calls"] = for_template(calls)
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
