"""Texts to the tokens that an embedder, a ranker or a classifier reads, with its prompts and its limits."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from fbmodel.errors import ValidationError
from fbmodel.text.encoding import ModelInput
from fbmodel.text.settings import MODULES, Settings
from fbmodel.text.tokenizing import Text, Tokenizer

if TYPE_CHECKING:
    from tokenizers import Encoding

    from fbmodel.text.text_template import TextTemplate

# The prompts of these names also tell a model what it reads, as `encode_query` and `encode_document` do.
ROLES = "query", "document"


class Prompt(NamedTuple):
    """How to read a text. With `is_plain`, it goes through no chat template.

    With `as_pipeline`, a pair whose second text is empty is its first text alone.
    """

    text: str = ""
    role: str | None = None
    is_plain: bool = False
    as_pipeline: bool = False


class Preprocessor:
    def __init__(self, settings: Settings, tokenizer: Tokenizer) -> None:
        self._settings, self._tokenizers = settings, {settings.max_length: tokenizer}
        self._template = settings.get("text.messages", dict, {})
        self._lengths = settings.get("text.role_lengths", dict, {})
        if not all(isinstance(length, int) and length > 0 for length in self._lengths.values()):
            raise ValidationError(f"{settings.name}: each of the 'text.role_lengths' must be at least 1")

    def prompt(self, name: str | None, text: str | None = None) -> Prompt:
        """The given text, or else the checkpoint's prompt of that name, or else its default."""
        if not (isinstance(name, str | None) and isinstance(text, str | None)):
            raise ValidationError("prompt and prompt_name must each be one string, or None")
        role, is_plain = name if name in ROLES else None, not self._template
        if text is not None:
            return Prompt(text, role, is_plain)
        prompts = self._settings.get("text.prompts", dict, {})
        default = str(prompts.get(self._settings.get("text.default_prompt", str, "")) or "")
        if name is None:
            return Prompt(default, None, is_plain)
        if name not in prompts:
            raise ValidationError(f"{self._settings.name}: has no prompt {name!r}; it has {list(prompts)}")
        # An empty prompt has a meaning beside one that is not, as for documents where only queries have one.
        useful = [other for other, prompt in prompts.items() if prompt]
        has_meaning = any(other in ROLES for other in useful) if role else bool(useful)
        if name == "document" and {"passage", "corpus"}.intersection(useful):
            has_meaning = False  # The documents do have one, by another name.
        knows_roles = role and (self._lengths or self._template.get("takes_role"))
        if not (prompts[name] or default or has_meaning or knows_roles):
            raise ValidationError(
                f"{self._settings.name}: its prompt {name!r} is empty, so naming it would do nothing; "
                f"{f'name one of {useful}, ' if useful else ''}"
                "leave the name out, or if the model's card asks for a prefix such as 'query: ', "
                "give that as the prompt"
            )
        return Prompt(str(prompts[name] or ""), role, is_plain)

    def prompt_to_classify(self) -> Prompt:
        prompt = self.prompt(None)._replace(as_pipeline=MODULES not in self._settings.model.assets)
        return prompt._replace(is_plain=True) if self._template.get("only_to_rank") else prompt

    def unpooled(self, prompt: Prompt) -> int:
        """How many of a text's first tokens are the prompt's, for a model that leaves those out."""
        if not (prompt.text and prompt.is_plain):
            return 0
        ids = (tokenizer := self._tokenizer(None)).batch([prompt.text])[0].ids
        return len(ids) - bool(ids and ids[-1] in tokenizer.special)

    def read(
        self, texts: Sequence[Text], prompt: Prompt, truncate: bool = True, first: int = 0
    ) -> Sequence["ModelInput | Encoding"]:
        """`first` is the number that the first text has in an error."""
        tokenizer, most, prompted = self._tokenizer(prompt.role), self._limit(prompt.role), list[Text]()
        for text in texts:
            if not prompt.is_plain:
                prompted.append(
                    self._text_template.rendered(tokenizer.shortened(text), prompt.text, prompt.role)
                )
            elif not isinstance(text, tuple):
                prompted.append(prompt.text + text)
            elif prompt.as_pipeline and not text[1]:
                prompted.append(prompt.text + text[0])
            else:
                prompted.append((prompt.text + text[0], text[1]))
        encodings = tokenizer.batch(prompted, add_special_tokens=prompt.is_plain)
        for n in () if truncate else range(len(texts)):
            was_shortened = not prompt.is_plain and tokenizer.shortened(texts[n]) != texts[n]
            if was_shortened or tokenizer.cuts(
                prompted[n], len(encodings[n]), add_special_tokens=prompt.is_plain
            ):
                raise ValidationError(
                    f"text {first + n} is too long for this model, which reads at most {most:,} tokens at a "
                    "time; shorten or split it, or let it be cut with truncate=True"
                )
        if prompt.is_plain:
            return encodings
        suffix = functools.cache(
            lambda is_pair: self._text_template.suffix(is_pair, prompt.text, prompt.role)
        )
        return [
            _ending_in(tokens, suffix(isinstance(text, tuple))[-most:]) if len(tokens) >= most else tokens
            for text, tokens in zip(texts, encodings, strict=True)
        ]

    def _limit(self, role: str | None) -> int:
        return int(self._lengths.get(role, self._settings.max_length))

    def _tokenizer(self, role: str | None) -> Tokenizer:
        if (most := self._limit(role)) not in self._tokenizers:
            self._tokenizers[most] = Tokenizer(self._settings, truncates=True, most=most)
        return self._tokenizers[most]

    @functools.cached_property
    def _text_template(self) -> "TextTemplate":
        from fbmodel.text.text_template import TextTemplate  # Jinja is slow to import.

        return TextTemplate(self._settings, self._tokenizer(None))


def _ending_in(tokens: "Encoding", suffix: list[int]) -> ModelInput:
    return ModelInput(tokens.ids[: len(tokens.ids) - len(suffix)] + suffix, tokens.type_ids)
