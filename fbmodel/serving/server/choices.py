"""Generate a request's choices, and tell its answer what each says. All three routes of generation use it."""

import itertools
import secrets
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from fbmodel.serving.scheduler import Ticket
from fbmodel.serving.server.admitting import CHAT, check_count, check_route
from fbmodel.serving.server.failures import ContextExceeded, Invalid
from fbmodel.serving.server.gateway import Gateway
from fbmodel.serving.server.generation_requests import GenerationRequest, Json
from fbmodel.serving.server.logprobs import Token
from fbmodel.text.arguments import BadArgument, PromptTooLong
from fbmodel.text.generating import Generator, Replying
from fbmodel.text.tool_calls import CallPiece, Part

Reason = Literal["stop", "length", "tool_calls"]

# Each generation has its own lists of its prompt's tokens, so only so many are made at a time.
_MOST_CHOICES, _MOST_TOKENS, _STARTED_AT_ONCE = 64, 1 << 18, 16
# Passing on a piece takes about as long as encoding this many bytes.
_BYTES_PER_PIECE = 256


class Thought(NamedTuple):
    """A piece of the reasoning that came before a call or a schema's JSON."""

    text: str


Parts = Sequence[str | CallPiece | Thought]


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
    def __init__(self, index: int, prompt: Any, generation: Replying) -> None:
        self.index, self.prompt, self.generation = index, prompt, generation
        self.has_called = self.has_ended = False
        self.reasoning_tokens = self._thought = 0

    def parts(self, text: str | None) -> Parts:
        """What the text of a piece brings, or with None the end."""
        if (reader := self.generation.reader) is None:
            return [text] if text else []
        self.reasoning_tokens += text is not None and reader.part is Part.REASONING
        parts = reader.finish() if text is None else reader.add(text)
        self.has_called = reader.calls > 0
        thought, self._thought = reader.reasoning[self._thought :], len(reader.reasoning)
        return [Thought(thought), *parts] if thought else parts


class Choices:
    def __init__(self, asked: GenerationRequest, owner: Hashable) -> None:
        self._asked, self._extras = asked, asked.extras()._replace(owner=owner)
        asked.check_can_end(self._extras)
        self.has_logprobs = self._extras.top_logprobs is not None
        self._wave: list[_Choice] = []
        self._has_begun = False

    async def answer(self, gateway: Gateway, ticket: Ticket, answer: Answer) -> Json | None:
        check_route(ticket, CHAT)
        try:
            return answer.finish(await self._generate(gateway, ticket, answer))
        except BadArgument as error:
            kind = ContextExceeded if isinstance(error, PromptTooLong) else Invalid
            raise kind(str(error), self._asked.NAMES.get(error.argument, error.argument)) from None

    async def _generate(self, gateway: Gateway, ticket: Ticket, answer: Answer) -> Usage:
        generator: Generator = ticket.model._generator
        asked, each = self._asked, self._asked.choices_per_prompt()
        check_count(ticket, count := asked.prompt_count() * each, "prompt")
        waves, usage, done = self._waves(generator), Usage(), 0

        def pass_on() -> None:
            self._pass_on(answer, generator.token_bytes)

        while done < count:
            self._wave, self._has_begun = await ticket.prepare(waves.__next__), False
            generations = [choice.generation for choice in self._wave]
            # Plain text can wait for the end, and spare the event loop a turn for each token.
            await ticket.generate(generations, pass_on if asked.stream or self.has_logprobs else None)
            await gateway.aside(_BYTES_PER_PIECE * sum(len(one.news) for one in generations), pass_on)
            firsts = [choice.generation for choice in self._wave if not choice.index % each]
            usage = Usage(
                usage.prompt + sum(one.prompt_tokens for one in firsts),
                usage.cached + sum(one.cached_tokens for one in firsts),
                usage.new + sum(one.new_tokens for one in generations),
                usage.reasoning + sum(choice.reasoning_tokens for choice in self._wave),
            )
            done += len(generations)
        return usage

    def _waves(self, generator: Generator) -> Iterator[list[_Choice]]:
        """This renders and tokenizes, and so is for a thread."""
        asked, each, numbers = self._asked, self._asked.choices_per_prompt(), itertools.count()
        settings = asked.settings(generator.config["eos_token_id"])
        if self.has_logprobs:
            generator.token_bytes(0)  # The first call reads the vocabulary.
        wave: list[_Choice] = []
        for prompt, first in itertools.product(asked.prompts(), range(0, each, _STARTED_AT_ONCE)):
            seeds = [asked.seed_of(n) for n in range(first, min(first + _STARTED_AT_ONCE, each))]
            started = generator.start_many(prompt, self._extras, seeds, **settings)
            wave += (_Choice(next(numbers), prompt, generation) for generation in started)
            if len(wave) >= _MOST_CHOICES or sum(c.generation.prompt_tokens for c in wave) >= _MOST_TOKENS:
                yield wave
                wave = []
        yield wave

    def _pass_on(self, answer: Answer, token_bytes: Callable[[int], bytes]) -> None:
        for choice in self._wave:
            generation = choice.generation
            # Looked at first, since the thread that steps may add a last piece and end meanwhile.
            ends = generation.is_over and not (generation.error or choice.has_ended)
            # Not sooner, so that a stream which fails before its first piece gets its status.
            if (ends or generation.news) and not self._has_begun:
                self._has_begun = True
                for other in self._wave:
                    answer.begin(other.index, other.prompt)
            while generation.news:
                text, token, chances = generation.news.popleft()
                chosen = Token.of(token, chances, token_bytes) if chances and token is not None else None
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
