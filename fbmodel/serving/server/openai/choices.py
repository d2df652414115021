"""Generate a request's choices, and tell its answer what each says. All three routes of generation use it."""

import itertools
import secrets
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from fbmodel.serving.scheduler import AdmittedRequest
from fbmodel.serving.server.errors import BadRequest, ContextExceeded
from fbmodel.serving.server.gateway import Gateway
from fbmodel.serving.server.openai.admission import CHAT, check_count, check_route
from fbmodel.serving.server.openai.generation_requests import GenerationRequest, Json
from fbmodel.serving.server.openai.logprobs import Token
from fbmodel.text.arguments import BadArgument, PromptTooLong
from fbmodel.text.generation import Generation
from fbmodel.text.generator import Generator
from fbmodel.text.tool_call_parser import ReplyPart, ToolCallDelta

Reason = Literal["stop", "length", "tool_calls"]

# Each generation has its own lists of its prompt's tokens, so only so many are made at a time.
_MOST_CHOICES, _MOST_TOKENS, _STARTED_AT_ONCE = 64, 1 << 18, 16
# Passing on a piece takes about as long as encoding this many bytes.
_BYTES_PER_OUTPUT = 256


class ReasoningDelta(NamedTuple):
    """A piece of the reasoning that came before a call or a schema's JSON."""

    text: str


Parts = Sequence[str | ToolCallDelta | ReasoningDelta]


class Usage(NamedTuple):
    """A prompt counts once, however many choices it has."""

    prompt: int = 0
    cached: int = 0
    new: int = 0
    reasoning: int = 0


class Answer(Protocol):
    """One shape of an answer. Choices begin in the order of their `index`, and go on in any."""

    def begin(self, index: int, prompt: Any) -> None: ...

    def add(self, index: int, parts: Parts, token: Token | None) -> None:
        """A `token` comes only if log probabilities were asked for, and may bring no parts."""

    def end(self, index: int, reason: Reason) -> None: ...

    def finish(self, usage: Usage) -> Json | None:
        """The body, unless it was streamed."""


class _Choice:
    def __init__(self, index: int, prompt: Any, generation: Generation) -> None:
        self.index, self.prompt, self.generation = index, prompt, generation
        self.has_called = self.has_ended = False
        self.reasoning_tokens = self._reasoning_sent = 0

    def parts(self, text: str | None) -> Parts:
        """What the text of a piece brings, or with None the end."""
        if (parser := self.generation.parser) is None:
            return [text] if text else []
        self.reasoning_tokens += text is not None and parser.part is ReplyPart.REASONING
        parts = parser.finish() if text is None else parser.add(text)
        self.has_called = parser.calls > 0
        reasoning, self._reasoning_sent = parser.reasoning[self._reasoning_sent :], len(parser.reasoning)
        return [ReasoningDelta(reasoning), *parts] if reasoning else parts


class Choices:
    def __init__(self, params: GenerationRequest, owner: Hashable) -> None:
        self._params, self._options = params, params.options()._replace(owner=owner)
        params.check_can_end(self._options)
        self.has_logprobs = self._options.top_logprobs is not None
        self._group: list[_Choice] = []
        self._has_begun = False

    async def answer(self, gateway: Gateway, admitted: AdmittedRequest, answer: Answer) -> Json | None:
        check_route(admitted, CHAT)
        try:
            return answer.finish(await self._generate(gateway, admitted, answer))
        except BadArgument as error:
            kind = ContextExceeded if isinstance(error, PromptTooLong) else BadRequest
            raise kind(str(error), self._params.NAMES.get(error.argument, error.argument)) from None

    async def _generate(self, gateway: Gateway, admitted: AdmittedRequest, answer: Answer) -> Usage:
        generator: Generator = admitted.model._generator
        params, each = self._params, self._params.choices_per_prompt()
        check_count(admitted, count := params.prompt_count() * each, "prompt")
        groups, usage, done = self._groups(generator), Usage(), 0

        def pass_on() -> None:
            self._pass_on(answer, generator.token_bytes)

        while done < count:
            self._group, self._has_begun = await admitted.prepare(groups.__next__), False
            generations = [choice.generation for choice in self._group]
            # Plain text can wait for the end, and spare the event loop a turn for each token.
            await admitted.generate(generations, pass_on if params.stream or self.has_logprobs else None)
            await gateway.offload(_BYTES_PER_OUTPUT * sum(len(one.outputs) for one in generations), pass_on)
            firsts = [choice.generation for choice in self._group if not choice.index % each]
            usage = Usage(
                usage.prompt + sum(one.prompt_tokens for one in firsts),
                usage.cached + sum(one.cached_tokens for one in firsts),
                usage.new + sum(one.new_tokens for one in generations),
                usage.reasoning + sum(choice.reasoning_tokens for choice in self._group),
            )
            done += len(generations)
        return usage

    def _groups(self, generator: Generator) -> Iterator[list[_Choice]]:
        """This renders and tokenizes, and so is for a thread."""
        params, each, numbers = self._params, self._params.choices_per_prompt(), itertools.count()
        settings = params.settings(generator.config["eos_token_id"])
        if self.has_logprobs:
            generator.token_bytes(0)  # The first call reads the vocabulary.
        group: list[_Choice] = []
        for prompt, first in itertools.product(params.prompts(), range(0, each, _STARTED_AT_ONCE)):
            seeds = [params.seed_of(n) for n in range(first, min(first + _STARTED_AT_ONCE, each))]
            started = generator.start_many(prompt, self._options, seeds, **settings)
            group += (_Choice(next(numbers), prompt, generation) for generation in started)
            if len(group) >= _MOST_CHOICES or sum(c.generation.prompt_tokens for c in group) >= _MOST_TOKENS:
                yield group
                group = []
        yield group

    def _pass_on(self, answer: Answer, token_bytes: Callable[[int], bytes]) -> None:
        for choice in self._group:
            generation = choice.generation
            # Looked at first, since the thread that steps may add a last piece and end meanwhile.
            ends = generation.is_over and not (generation.error or choice.has_ended)
            # Not sooner, so that a stream which fails before its first piece gets its status.
            if (ends or generation.outputs) and not self._has_begun:
                self._has_begun = True
                for other in self._group:
                    answer.begin(other.index, other.prompt)
            while generation.outputs:
                text, token, logprobs = generation.outputs.popleft()
                chosen = Token.of(token, logprobs, token_bytes) if logprobs and token is not None else None
                if (parts := choice.parts(text)) or chosen:
                    answer.add(choice.index, parts, chosen)
            if ends:
                if parts := choice.parts(None):
                    answer.add(choice.index, parts, None)
                reason: Reason = "tool_calls" if choice.has_called else "stop"
                choice.has_ended = True
                answer.end(choice.index, "length" if generation.was_cut_short else reason)


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"
