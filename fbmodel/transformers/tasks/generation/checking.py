"""Give prompts to the finished file and to transformers' `generate`, both over a made-up network."""

import itertools
import operator
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.modeling_outputs import BaseModelOutput

from fbmodel.ir.model import Model
from fbmodel.text.generator import Generator
from fbmodel.text.settings import Settings
from fbmodel.text.tokenizing import Tokenizer
from fbmodel.transformers.tasks.draft import ModelDraft
from fbmodel.transformers.tasks.generation.fake_network import FakeNetwork, uncached
from fbmodel.transformers.text_metadata import load_tokenizer

# A text runs to the checkpoint's own limit if that is no more than the second.
_TOKENS, _MOST_TOKENS = 20, 160
_WORDS = "It is n't , I 'm sure . é東"
# Added to the end tokens' logits: a text that never ends, one that soon does, and one in between.
_END_BIASES = -30, 4, 0
_SEED, _JITTERS = 0, (0.01, 0.02)


class _Case(NamedTuple):
    prompt: Any
    ids: list[int]
    end_bias: float


def check(draft: ModelDraft, model: Model) -> None:
    tokenizer = load_tokenizer(draft.checkpoint)
    settings, config = uncached(draft, model)
    comparison = _Comparison(draft, tokenizer, settings, config)
    for (prompt, ids), end_bias in zip(_prompts(tokenizer), itertools.cycle(_END_BIASES), strict=False):
        if not 0 < len(ids) < settings.max_length:
            continue
        ours, theirs = comparison.answers(case := _Case(prompt, ids, end_bias), 0)
        # A difference that a small change of the logits undoes was a tie within rounding.
        if ours != theirs and all(operator.ne(*comparison.answers(case, jitter)) for jitter in _JITTERS):
            raise draft.differs("transformers' generate, over a made-up network,", prompt, ours, theirs)


def _prompts(tokenizer: Any) -> Iterator[tuple[Any, list[int]]]:
    """Each with its tokens, as transformers gives them."""
    end = tokenizer.eos_token or ""
    for text in ("Hi", " So,  naïve\n東京都", f"One{end} two"):
        yield text, tokenizer(text)["input_ids"]
    turns = [("user", "Hi"), ("assistant", " Yes?\n"), ("user", "é")]
    chats: list[Any] = [([{"role": role, "content": text, "name": None} for role, text in turns], {})]
    if hasattr(tokenizer, "sanitize_control_tokens"):
        chats.append(([{"role": "user", "content": f"a {end} b"}], {"sanitize_control_tokens": True}))
    for messages, options in chats if tokenizer.chat_template else ():
        try:
            encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)
        except Exception:  # A template may refuse such messages in any way, and then has no answer to match.
            continue
        yield messages, encoded["input_ids"]


class _Comparison:
    def __init__(self, draft: ModelDraft, tokenizer: Any, settings: Settings, config: Any) -> None:
        self._network, self._config = draft.network, config
        self._draft, self._tokenizer, self._settings = draft, tokenizer, settings
        self._own_tokenizer = Tokenizer(settings, truncates=False)
        self._has_encoder = bool(draft.network.config.is_encoder_decoder)
        # transformers refuses a temperature of 0, which a GGUF file may have for sampling nothing.
        config.do_sample = bool(config.do_sample) and config.temperature != 0
        ends = [*np.atleast_1d(config.eos_token_id).tolist(), tokenizer.eos_token_id]
        self._ends = [token for token in dict.fromkeys(ends) if token is not None]
        config.eos_token_id = self._ends or None
        stops = config.stop_strings or []
        self._stops = [stops] if isinstance(stops, str) else stops
        named = [*(config.suppress_tokens or ())[:4], *(config.begin_suppress_tokens or ())[:4]]
        runs = [*(config.bad_words_ids or ())[:4], *(run for run, _ in (config.sequence_bias or [])[:4])]
        words = tokenizer.encode(_WORDS, add_special_tokens=False)
        self._likely = list(itertools.chain(words, named, *runs))

    def answers(self, case: _Case, jitter: float) -> tuple[str, str]:
        """The file's, and transformers'."""
        size = self._network.config.get_text_config(decoder=True).vocab_size
        likely = [*self._likely, *case.ids[-8:]]
        fake = FakeNetwork(size, len(self._tokenizer), likely, self._ends, case.end_bias, jitter)
        limit = self._limit(case)
        encoder = fake.compiled("encode") if self._has_encoder else None
        generator = Generator(self._settings, self._own_tokenizer, encoder, fake.compiled("decode"))
        generator.config.pop("max_time", None)
        # A text that ends at once would hide a difference in these.
        if (own_ids := generator.prompt_ids(case.prompt)) != case.ids:
            raise self._draft.differs("transformers' tokenizer", case.prompt, own_ids, case.ids)
        ours = "".join(generator.start(case.prompt, seed=_SEED, **limit))
        ids = torch.tensor([case.ids])
        given = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **limit}
        if self._has_encoder:
            hidden: Any = torch.zeros(*ids.shape, 1)
            given["encoder_outputs"] = BaseModelOutput(last_hidden_state=hidden)
        with (
            fake.replacing(self._network, self._config, case.ids, _SEED),
            warnings.catch_warnings(action="ignore"),
        ):
            [tokens] = self._network.generate(**given, tokenizer=self._tokenizer).tolist()
        return ours, self._text(case, tokens[1 if self._has_encoder else len(case.ids) :])

    def _limit(self, case: _Case) -> dict[str, Any]:
        """Nothing, where the checkpoint's own limit is near."""
        config, start = self._config, 1 if self._has_encoder else len(case.ids)
        room = min(self._settings.max_length - start, _MOST_TOKENS)
        own = (config.max_length or 0) - start if config.max_new_tokens is None else config.max_new_tokens
        least = (config.min_length or 0) - start if config.min_new_tokens is None else config.min_new_tokens
        return {} if 0 < own <= room else {"max_new_tokens": min(max(least, 0) + _TOKENS, room)}

    def _text(self, case: _Case, new: list[int]) -> str:
        """A file's answer has no end token and no stop string, and goes on from a prompt that is a string."""
        decode = self._tokenizer.decode
        new = new[:-1] if new[-1] in self._ends else new
        text = decode(new, skip_special_tokens=True)
        if isinstance(case.prompt, str) and not self._has_encoder:
            before, whole = (decode(ids, skip_special_tokens=True) for ids in (case.ids, case.ids + new))
            text = whole.removeprefix(before) if whole.startswith(before) else text
        return str(text[: min((at for stop in self._stops if (at := text.find(stop)) >= 0), default=None)])
