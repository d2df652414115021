"""Generation by a decoder, or by an encoder and a decoder."""

import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fbmodel.errors import ValidationError, require
from fbmodel.runtime.executable import Executable
from fbmodel.text.arguments import BadArgument, PromptTooLong, blaming
from fbmodel.text.beams import BeamSearch, Hypotheses
from fbmodel.text.decoding import DecodingState, encoded
from fbmodel.text.detokenizer import Detokenizer
from fbmodel.text.generation import Generation, GenerationSpec
from fbmodel.text.generation_settings import FOLLOWED, SAMPLING, checked, filled
from fbmodel.text.logits_processor import LogitsProcessor
from fbmodel.text.sampling import Sampler
from fbmodel.text.settings import GENERATION, Settings
from fbmodel.text.stepping.decoder import Decoder
from fbmodel.text.stepping.memory import KeyValueMemory, common_memory
from fbmodel.text.stepping.scheduler import StepScheduler
from fbmodel.text.token_selector import TokenSelector
from fbmodel.text.tokenizing import Tokenizer

# Chat, schemas and tools are imported on first use, since a plain prompt starts sooner without them.
if TYPE_CHECKING:
    from fbmodel.text.chat import Chat, Messages
    from fbmodel.text.reply_format import ReplyFormat
    from fbmodel.text.tool_call_format import ToolCallFormat
    from fbmodel.text.tools import Tools
    from fbmodel.text.vocabulary import Vocabulary

# Without this too, transformers cleans up no spaces after a BPE tokenizer.
CLEANS_AFTER_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"


class GenerationOptions(NamedTuple):
    """What is no setting of transformers'. Only generations of one `owner` share keys and values.

    `default_tokens` is the limit where neither the caller nor the checkpoint has one.
    """

    default_tokens: int = 256
    logit_bias: Mapping[int, float] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    owner: Hashable = None
    top_logprobs: int | None = None
    schema: Mapping[str, Any] | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    template_variables: Mapping[str, Any] | None = None


_NO_OPTIONS = GenerationOptions()


class Generator:
    def __init__(
        self,
        settings: Settings,
        tokenizer: Tokenizer,
        encoder: Executable | None,
        decoder: Executable,
        memory: KeyValueMemory | None = None,
    ) -> None:
        self._settings, self._tokenizer, backend = settings, tokenizer, tokenizer.backend
        self._encoder, self._decoder = encoder, decoder
        self._in_place = settings.get("text.cache_in_place", bool, False)
        self._restart_after = settings.get("text.restart_after", int, 0)
        runner = Decoder(decoder, in_place=self._in_place)
        self.steps = StepScheduler(
            runner, memory or common_memory(), settings.max_length, self._restart_after
        )
        # Without a restart, long rotary positions leave keys and values that depend on how a text was read.
        is_plain = not runner.takes_length or self._restart_after > 0
        self._can_share = encoder is None and bool(runner.layout) and is_plain
        self.config = settings.json(GENERATION)
        ends = self._checked({"eos_token_id": self.config.get("eos_token_id", [])})["eos_token_id"]
        # A model that was tuned to chat may end its turns with a token that only its tokenizer names.
        named = backend.token_to_id(str(settings.get("text.special_tokens", dict, {}).get("eos_token", "")))
        self.config["eos_token_id"] = ends if named is None or named in ends else [*ends, named]
        own = settings.json("tokenizer_config.json")
        self._cleans_spaces = bool(own.get("clean_up_tokenization_spaces")) and (
            type(backend.model).__name__ != "BPE" or bool(own.get(CLEANS_AFTER_BPE))
        )

    def start(
        self,
        prompt: "str | Messages",
        options: GenerationOptions = _NO_OPTIONS,
        /,
        *,
        seed: int | None = None,
        **given: Any,
    ) -> Generation:
        """Whatever is wrong with the request is raised at once, and not by the first token."""
        return self.start_many(prompt, options, [seed], **given)[0]

    def start_many(
        self,
        prompt: "str | Messages",
        options: GenerationOptions,
        seeds: Sequence[int | None],
        /,
        *,
        task: str | None = None,
        **given: Any,
    ) -> list[Generation]:
        """One for each seed. The prompt is tokenized once, and a schema compiled once."""
        of_task, given = {} if task is None else self._of_task(task), checked(given)
        own, tools, reply_format = self.config | of_task, None, None
        if options.tools is not None or options.tool_choice is not None:
            from fbmodel.text.tools import offered

            with blaming("tools"):
                tools = offered(options.tools, options.tool_choice, options.parallel_tool_calls)
        if is_text := isinstance(prompt, str):
            if tools or options.template_variables:
                raise ValidationError("tools and a template's variables need messages, and not a string")
            prompt = f"{of_task.get('prefix') or ''}{prompt}"
        if tools or options.schema is not None:
            from fbmodel.text.reply_format import AGAINST_GRAMMARS, ReplyFormat, reasoning_tags_after

            settings = self._merged({key: own[key] for key in own if key not in AGAINST_GRAMMARS}, given)
            with blaming("tools"):
                calls = self._call_format if tools else None
            ids = self.prompt_ids(prompt, settings, tools, options.template_variables)
            tags = None if is_text else reasoning_tags_after(ids, self._chat, self._vocabulary)
            reply_format = ReplyFormat(self._vocabulary, options.schema, tools, calls, tags, settings)
        else:
            settings = self._merged(own, given)
            ids = self.prompt_ids(prompt, settings, None, options.template_variables)
        samplers = (Sampler.of(settings, seed) for seed in seeds)
        return [self._started(ids, settings, sampler, is_text, options, reply_format) for sampler in samplers]

    def token_bytes(self, token: int) -> bytes:
        return self._vocabulary.bytes_of(token)

    def tokens(self, ids: list[int], max_tokens: int, **given: Any) -> Iterator[int]:
        """The new ones after `ids`, with nothing sampled."""
        settings = self._merged(self.config, checked(given | {"max_tokens": max_tokens, "temperature": 0}))
        return self._started(ids, settings, Sampler(), True, _NO_OPTIONS).tokens()

    def prompt_ids(
        self,
        prompt: "str | Messages",
        settings: Mapping[str, Any] | None = None,
        tools: "Tools | None" = None,
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        if not isinstance(prompt, str | list | tuple):
            raise BadArgument(f"a prompt is a string or a list of messages, not {type(prompt).__name__}")
        with blaming("prompt"):
            if isinstance(prompt, str):
                ids = self._tokenizer.prompt(prompt, add_special_tokens=True)
            else:
                ids = self._chat.prompt(prompt, tools and tools.shown, variables)
        if not ids and "bos_token_id" not in (settings or self.config):
            raise BadArgument("the prompt is empty, and this model has no token to begin with")
        if len(ids) > (most := self._settings.max_length - (self._encoder is None)):
            raise PromptTooLong.since(f"it has at least {len(ids):,} tokens, and this model takes {most:,}")
        return ids or [(settings or self.config)["bos_token_id"]]

    def _started(
        self,
        ids: list[int],
        settings: dict[str, Any],
        sampler: Sampler,
        continues_text: bool,
        options: GenerationOptions,
        reply_format: "ReplyFormat | None" = None,
    ) -> Generation:
        first = settings.get("decoder_start_token_id", settings.get("bos_token_id", 0))
        start = [first] if self._encoder else ids
        if start[0] < 0:
            raise ValidationError(f"a setting names a first token that the model lacks: {start[0]}")
        most = min(
            _most_tokens(settings, len(start), options.default_tokens), self._settings.max_length - len(start)
        )
        others = options._asdict() | {"prompt": ids, "max_length": len(start) + most}
        processor, tokenizer, guide = filled(LogitsProcessor, settings | others), self._tokenizer, None
        context, stops = ids if continues_text and not self._encoder else (), settings.get("stop_strings", ())
        if reply_format:
            from fbmodel.text.guided_decoding import Guide, GuidedDetokenizer

            guide = Guide(reply_format, processor.eos_token_id)
            text: Detokenizer = GuidedDetokenizer(guide, context, stops)
        else:
            text = Detokenizer(tokenizer.backend, tokenizer.special, context, stops, self._cleans_spaces)
        search = filled(BeamSearch, settings)
        if search.num_beams > 1 and options.top_logprobs is not None:
            raise BadArgument("a beam search cannot give log probabilities; set num_beams to 1", "num_beams")
        is_alone = search.num_beams > 1 or not self._can_share
        alone = functools.partial(self._hypotheses, ids, start) if is_alone else None
        spec = GenerationSpec(ids, start, most, settings.get("max_time"), options.owner, search, alone)
        selector = TokenSelector(len(start), processor, sampler, guide, options.top_logprobs)
        generation = Generation(spec, selector, text, self.steps)
        generation.parser = reply_format.parser() if reply_format else None
        return generation

    def _hypotheses(self, ids: list[int], start: list[int]) -> Hypotheses:
        context = {}
        if self._encoder is not None:
            context = encoded(self._encoder, np.array([ids]), np.ones((1, len(ids)), np.int64))
        begin = functools.partial(DecodingState, self._decoder, context, in_place=self._in_place)
        return Hypotheses(begin, start, self._restart_after)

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
        listed = tasks.items() if isinstance(tasks, dict) else ()
        tasks = {name: settings for name, settings in listed if isinstance(settings, dict)}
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
    def _vocabulary(self) -> "Vocabulary":
        from fbmodel.text.vocabulary import Vocabulary

        return Vocabulary(self._tokenizer, self._settings.name)

    @functools.cached_property
    def _call_format(self) -> "ToolCallFormat":
        from fbmodel.text.tool_call_format import infer_format

        def render(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> str:
            return self._chat.conversation(messages, {"tools": tools, "add_generation_prompt": False})

        ends = [self._tokenizer.special.get(token, "") for token in self.config["eos_token_id"]]
        return infer_format(render, ends, self._settings.name)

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
