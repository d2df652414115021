"""Generation by a decoder, or by an encoder and a decoder."""

import functools
import math
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ValidationError, require
from fbmodel.runtime.executable import Executable
from fbmodel.text.beams import BeamSearch
from fbmodel.text.continuing import Continuations
from fbmodel.text.decoding import Decoding, encoded
from fbmodel.text.generation_settings import FOLLOWED, SAMPLING, checked
from fbmodel.text.pieces import Detokenizer
from fbmodel.text.rules import Leanings, Rules
from fbmodel.text.sampling import Sampler
from fbmodel.text.settings import GENERATION, Settings
from fbmodel.text.tokenizing import Tokenizer

if TYPE_CHECKING:
    from fbmodel.text.chat import Chat, Messages

_DEFAULT_MAX_TOKENS = 256
# Without this too, transformers cleans up no spaces after a BPE tokenizer.
CLEANS_AFTER_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"


class Generation:
    """Iterate once, over it for the text in pieces, or over `tokens`. The counts are final after that."""

    def __init__(
        self, prompt_tokens: int, most_tokens: int, made: Iterator[int], rules: Rules, text: Detokenizer
    ) -> None:
        self.prompt_tokens, self.new_tokens, self.was_cut_short = prompt_tokens, 0, True
        self._most_tokens, self._made, self._rules, self._text = most_tokens, made, rules, text

    def __iter__(self) -> Iterator[str]:
        if (yield from self._text.pieces(self.tokens())):
            self.was_cut_short = False

    def tokens(self) -> Iterator[int]:
        """Without the end token."""
        for token in self._made:
            if token in self._rules.eos_token_id:
                is_last = self.new_tokens + 1 == self._most_tokens
                self.was_cut_short = is_last and token in self._rules.forced_eos_token_id
                return
            self.new_tokens += 1
            yield token


class Generator:
    def __init__(
        self, settings: Settings, tokenizer: Tokenizer, encoder: Executable | None, decoder: Executable
    ) -> None:
        self._settings, self._tokenizer, backend = settings, tokenizer, tokenizer.backend
        self._encoder, self._decoder = encoder, decoder
        self._in_place = settings.get("text.cache_in_place", bool, False)
        self._restart_after = settings.get("text.restart_after", int, 0)
        self.config = settings.json(GENERATION)
        ends = self._checked({"eos_token_id": self.config.get("eos_token_id", [])})["eos_token_id"]
        # A model that was tuned to chat may end its turns with a token that only its tokenizer names.
        named = backend.token_to_id(str(settings.get("text.special_tokens", dict, {}).get("eos_token", "")))
        self.config["eos_token_id"] = ends if named is None or named in ends else [*ends, named]
        self._special = {n: t.content for n, t in backend.get_added_tokens_decoder().items() if t.special}
        own = settings.json("tokenizer_config.json")
        self._cleans_spaces = bool(own.get("clean_up_tokenization_spaces")) and (
            type(backend.model).__name__ != "BPE" or bool(own.get(CLEANS_AFTER_BPE))
        )

    def start(
        self,
        prompt: "str | Messages",
        leanings: Leanings | None = None,
        default_tokens: int = _DEFAULT_MAX_TOKENS,
        /,
        *,
        seed: int | None = None,
        task: str | None = None,
        **given: Any,
    ) -> Generation:
        """Whatever is wrong with the request is raised at once, and not by the first piece."""
        of_task = {} if task is None else self._of_task(task)
        settings = self._merged(self.config | of_task, checked(given))
        is_text = isinstance(prompt, str)
        ids = self.prompt_ids(f"{of_task.get('prefix') or ''}{prompt}" if is_text else prompt, settings)
        return self._started(ids, settings, Sampler.of(settings, seed), is_text, leanings, default_tokens)

    def tokens(self, ids: list[int], max_tokens: int, **given: Any) -> Iterator[int]:
        """The new ones after `ids`, with nothing sampled."""
        settings = self._merged(self.config, checked(given | {"max_tokens": max_tokens, "temperature": 0}))
        return self._started(ids, settings, Sampler(), True, None, max_tokens).tokens()

    def prompt_ids(self, prompt: "str | Messages", settings: Mapping[str, Any] | None = None) -> list[int]:
        if isinstance(prompt, str):
            ids = self._tokenizer.prompt(prompt, add_special_tokens=True)
        elif isinstance(prompt, list | tuple):
            ids = self._chat.prompt(prompt)
        else:
            raise ValidationError(f"a prompt is a string or a list of messages, not {type(prompt).__name__}")
        if not ids and "bos_token_id" not in (settings or self.config):
            raise ValidationError("the prompt is empty, and this model has no token to begin with")
        if len(ids) > (most := self._settings.max_length - (self._encoder is None)):
            raise ValidationError(
                f"the prompt has at least {len(ids):,} tokens, and this model takes {most:,}; shorten it"
            )
        return ids or [(settings or self.config)["bos_token_id"]]

    def _started(
        self,
        ids: list[int],
        settings: dict[str, Any],
        sampler: Sampler,
        continues_text: bool,
        leanings: Leanings | None,
        default_tokens: int,
    ) -> Generation:
        first = settings.get("decoder_start_token_id", settings.get("bos_token_id", 0))
        start = [first] if self._encoder else ids
        if start[0] < 0:
            raise ValidationError(f"a setting names a first token that the model lacks: {start[0]}")
        most = min(_most_tokens(settings, len(start), default_tokens), self._settings.max_length - len(start))
        rules = Rules.of(settings | {"prompt": ids, "max_length": len(start) + most})
        context, stops = ids if continues_text and not self._encoder else (), settings.get("stop_strings", ())
        text = Detokenizer(
            self._tokenizer.backend, self._special, context, stops, cleans_spaces=self._cleans_spaces
        )

        def adjust(logits: NDArray[np.float32], row: list[int]) -> None:
            try:
                rules.apply(logits, row, len(row) - len(start))
            except IndexError as error:
                raise ValidationError(f"a setting names a token that the model lacks: {error}") from None
            if leanings:
                leanings.apply(logits, row[len(start) :])

        def made() -> Iterator[int]:
            # From here, since a stream may be read long after it was asked for.
            deadline = time.monotonic() + settings.get("max_time", math.inf)

            def ends(new: list[int]) -> bool:
                return new[-1] in rules.eos_token_id or text.has_stop(new) or time.monotonic() > deadline

            texts = self._continuations(ids, start)
            if (search := BeamSearch.of(settings)).num_beams > 1:
                yield from search.best(texts, most, adjust, sampler, ends)
            else:
                yield from texts.one_by_one(most, adjust, sampler, ends)

        return Generation(len(ids), most, made(), rules, text)

    def _continuations(self, ids: list[int], start: list[int]) -> Continuations:
        context = {}
        if self._encoder is not None:
            context = encoded(self._encoder, np.array([ids]), np.ones((1, len(ids)), np.int64))
        begin = functools.partial(Decoding, self._decoder, context, in_place=self._in_place)
        return Continuations(begin, start, self._restart_after)

    def _merged(self, own: Mapping[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        """Of the file's `own`, what is not followed or not used may have any value."""
        if "temperature" in given:
            given = {"do_sample": given["temperature"] > 0} | given
        unused = given.keys() | (() if given.get("do_sample", own.get("do_sample")) else SAMPLING)
        return self._checked({key: own[key] for key in own if key in FOLLOWED and key not in unused}) | given

    def _checked(self, own: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return checked(own)
        except ValueError as error:
            raise ValidationError(f"{self._settings.name}: a bad value in {GENERATION!r}: {error}") from None

    def _of_task(self, task: str) -> dict[str, Any]:
        tasks = self._settings.json("config.json").get("task_specific_params")
        tasks = (
            {name: v for name, v in tasks.items() if isinstance(v, dict)} if isinstance(tasks, dict) else {}
        )
        if task not in tasks:
            raise ValidationError(
                f"{self._settings.name}: has no settings for {task!r}; it has {list(tasks)}"
            )
        if others := sorted(tasks[task].keys() - {*FOLLOWED, "prefix", "pad_token_id"}):
            raise ValidationError(
                f"{self._settings.name}: its settings for {task!r} have {others}, which cannot be followed; "
                "give the others as arguments"
            )
        return dict(tasks[task])

    @functools.cached_property
    def _chat(self) -> "Chat":
        require("jinja2", "text")
        from fbmodel.text.chat import Chat

        return Chat(self._settings, self._tokenizer)


def _most_tokens(settings: Mapping[str, Any], start: int, default: int) -> int:
    """`max_length` also counts the `start` tokens that the decoder begins with."""
    if "max_new_tokens" in settings or "max_length" not in settings:
        return int(settings.get("max_new_tokens", default))
    if start >= settings["max_length"]:
        raise ValidationError(
            f"the prompt has {start:,} tokens, and the setting max_length ends a text at "
            f"{settings['max_length']:,}; give max_tokens"
        )
    return int(settings["max_length"]) - start
