"""Generation by a decoder, or by an encoder and a decoder."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fbmodel.errors import ValidationError, require
from fbmodel.runtime.executable import Executable
from fbmodel.text.decoding import Decoding, encoded
from fbmodel.text.pieces import decoded, until
from fbmodel.text.sampling import Rules, Sampler
from fbmodel.text.settings import GENERATION, Settings
from fbmodel.text.tokenizing import Tokenizer

if TYPE_CHECKING:
    from fbmodel.text.chat import Chat, Messages

_DEFAULT_MAX_TOKENS = 256


class Generator:
    def __init__(
        self, settings: Settings, tokenizer: Tokenizer, compile: Callable[[str], Executable]
    ) -> None:
        self._settings, self._tokenizer = settings, tokenizer
        self._config = settings.generation()
        self._rules = Rules.of(self._config)
        self._in_place = settings.get("text.cache_in_place", bool, False)
        has_encoder = settings.get("text.has_encoder", bool, False)
        self._encoder = compile("encode") if has_encoder else None
        self._decoder = compile("decode" if has_encoder else "forward")

    def stream(
        self,
        prompt: "str | Messages",
        max_tokens: int | None,
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
        stop: str | Sequence[str] | None,
    ) -> Iterator[str]:
        """Whatever is wrong with the request is raised at once, and not by the first piece."""
        config = self._config
        top_k, top_p = (
            config.get("top_k") if top_k is None else top_k,
            config.get("top_p") if top_p is None else top_p,
        )
        sampler = Sampler(temperature, top_k, top_p, seed)
        max_tokens = config.get("max_new_tokens", _DEFAULT_MAX_TOKENS) if max_tokens is None else max_tokens
        if operator.index(max_tokens) < 0:
            raise ValueError(f"max_tokens must be 0 or more, not {max_tokens}")
        stop = config.get("stop_strings", ()) if stop is None else stop
        stops = [stop] if isinstance(stop, str) else list(stop)
        if not all(isinstance(text, str) and text for text in stops):
            raise ValueError("stop must be a string or a list of strings, and none may be empty")
        ids = self.prompt_ids(prompt)
        tokens = self.tokens(ids, max_tokens, sampler)
        return until(decoded(self._tokenizer.backend, () if self._encoder else ids, tokens), stops)

    def prompt_ids(self, prompt: "str | Messages") -> list[int]:
        if isinstance(prompt, str):
            ids = self._tokenizer.prompt(prompt, add_special_tokens=True)
        elif isinstance(prompt, list | tuple):
            ids = self._chat.prompt(prompt)
        else:
            raise ValidationError(f"a prompt is a string or a list of messages, not {type(prompt).__name__}")
        if not ids and "bos_token_id" not in self._config:
            raise ValidationError("the prompt is empty, and this model has no token to begin with")
        if len(ids) > (most := self._settings.max_length - (self._encoder is None)):
            raise ValidationError(
                f"the prompt has at least {len(ids):,} tokens, and this model takes {most:,}; shorten it"
            )
        return ids or [self._config["bos_token_id"]]

    def tokens(self, prompt: list[int], max_tokens: int, sampler: Sampler) -> Iterator[int]:
        """The new ones, up to an end token, `max_tokens`, or the end of the model's context."""
        tokens, context = prompt.copy(), {}
        if self._encoder is not None:
            context = encoded(self._encoder, np.array([prompt]), np.ones((1, len(prompt)), np.int64))
            tokens = [self._config.get("decoder_start_token_id", self._config.get("bos_token_id", 0))]
        decoding, new = Decoding(self._decoder, context, in_place=self._in_place), tokens
        for made in range(min(max_tokens, self._settings.max_length - len(tokens))):
            logits = decoding.feed(new)
            try:
                self._rules.apply(logits, tokens, made)
            except (TypeError, ValueError, IndexError) as error:
                raise ValidationError(
                    f"{self._settings.name}: a bad value in {GENERATION!r}: {error}"
                ) from None
            if (token := sampler.choose(logits)) in self._rules.eos_token_id:
                return
            yield token
            tokens.append(token)
            new = [token]

    @functools.cached_property
    def _chat(self) -> "Chat":
        require("jinja2", "text")
        from fbmodel.text.chat import Chat

        return Chat(self._settings, self._tokenizer)
