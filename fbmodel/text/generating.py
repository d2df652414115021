"""Generation by a decoder, or by an encoder and a decoder."""

import collections.abc
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fbmodel.errors import ValidationError, require
from fbmodel.runtime.executable import Executable
from fbmodel.text.decoding import Decoding, encoded
from fbmodel.text.pieces import decoded, until
from fbmodel.text.sampling import Leanings, Rules, Sampler
from fbmodel.text.settings import GENERATION, Settings
from fbmodel.text.tokenizing import Tokenizer

if TYPE_CHECKING:
    from fbmodel.text.chat import Chat, Messages

_DEFAULT_MAX_TOKENS = 256


class Generation:
    """Iterate once for the text, in pieces. The counts are final after that."""

    def __init__(
        self,
        prompt_tokens: int,
        most_tokens: int,
        tokens: Iterator[int],
        as_text: Callable[[Iterator[int]], collections.abc.Generator[str, None, bool]],
    ) -> None:
        self.prompt_tokens, self.new_tokens, self.was_cut_short = prompt_tokens, 0, False
        self._most_tokens, self._tokens, self._as_text = most_tokens, tokens, as_text

    def __iter__(self) -> Iterator[str]:
        met_stop = yield from self._as_text(self._counted())
        self.was_cut_short = not met_stop and self.new_tokens == self._most_tokens

    def _counted(self) -> Iterator[int]:
        for token in self._tokens:
            self.new_tokens += 1
            yield token


class Generator:
    def __init__(
        self, settings: Settings, tokenizer: Tokenizer, encoder: Executable | None, decoder: Executable
    ) -> None:
        self._settings, self._tokenizer = settings, tokenizer
        self.config = settings.generation()
        try:
            self._rules = Rules.of(self.config)
        except (TypeError, ValueError, OverflowError) as error:
            raise self._bad_setting(error) from None
        self._in_place = settings.get("text.cache_in_place", bool, False)
        self._encoder, self._decoder = encoder, decoder

    def start(
        self,
        prompt: "str | Messages",
        max_tokens: int | None,
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
        stop: str | Sequence[str] | None,
        leanings: Leanings | None = None,
    ) -> Generation:
        """Whatever is wrong with the request is raised at once, and not by the first piece."""
        config = self.config
        top_k = config.get("top_k") if top_k is None else top_k
        top_p = config.get("top_p") if top_p is None else top_p
        sampler = Sampler(temperature, top_k, top_p, seed, leanings)
        max_tokens = config.get("max_new_tokens", _DEFAULT_MAX_TOKENS) if max_tokens is None else max_tokens
        if operator.index(max_tokens) < 0:
            raise ValueError(f"max_tokens must be 0 or more, not {max_tokens}")
        stop = config.get("stop_strings", ()) if stop is None else stop
        stops = [stop] if isinstance(stop, str) else list(stop)
        if not all(isinstance(text, str) and text for text in stops):
            raise ValueError("stop must be a string or a list of strings, and none may be empty")
        ids = self.prompt_ids(prompt)
        context, tokens = () if self._encoder else ids, self.tokens(ids, max_tokens, sampler)
        return Generation(
            len(ids),
            min(max_tokens, self._room_after(ids)),
            tokens,
            lambda counted: until(decoded(self._tokenizer.backend, context, counted), stops),
        )

    def prompt_ids(self, prompt: "str | Messages") -> list[int]:
        if isinstance(prompt, str):
            ids = self._tokenizer.prompt(prompt, add_special_tokens=True)
        elif isinstance(prompt, list | tuple):
            ids = self._chat.prompt(prompt)
        else:
            raise ValidationError(f"a prompt is a string or a list of messages, not {type(prompt).__name__}")
        if not ids and "bos_token_id" not in self.config:
            raise ValidationError("the prompt is empty, and this model has no token to begin with")
        if len(ids) > (most := self._settings.max_length - (self._encoder is None)):
            raise ValidationError(
                f"the prompt has at least {len(ids):,} tokens, and this model takes {most:,}; shorten it"
            )
        return ids or [self.config["bos_token_id"]]

    def tokens(self, prompt: list[int], max_tokens: int, sampler: Sampler) -> Iterator[int]:
        """The new ones, up to an end token, `max_tokens`, or the end of the model's context."""
        tokens, context = prompt.copy(), {}
        if self._encoder is not None:
            context = encoded(self._encoder, np.array([prompt]), np.ones((1, len(prompt)), np.int64))
            tokens = [self.config.get("decoder_start_token_id", self.config.get("bos_token_id", 0))]
        decoding, new = Decoding(self._decoder, context, in_place=self._in_place), tokens
        for made in range(min(max_tokens, self._room_after(prompt))):
            logits = decoding.feed(new)
            try:
                self._rules.apply(logits, tokens, made)
            except (TypeError, ValueError, IndexError) as error:
                raise self._bad_setting(error) from None
            if (token := sampler.choose(logits)) in self._rules.eos_token_id:
                return
            yield token
            tokens.append(token)
            new = [token]

    def _bad_setting(self, error: Exception) -> ValidationError:
        return ValidationError(f"{self._settings.name}: a bad value in {GENERATION!r}: {error}")

    def _room_after(self, prompt: list[int]) -> int:
        """With an encoder, the decoder starts from one token."""
        return self._settings.max_length - (1 if self._encoder else len(prompt))

    @functools.cached_property
    def _chat(self) -> "Chat":
        require("jinja2", "text")
        from fbmodel.text.chat import Chat

        return Chat(self._settings, self._tokenizer)
