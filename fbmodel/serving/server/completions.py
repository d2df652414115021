"""Generation, in the shapes of OpenAI's completions and chat completions."""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from fbmodel.serving.server.failures import Invalid
from fbmodel.serving.server.openai_requests import ChatRequest, CompletionRequest
from fbmodel.text.generating import Generation, Generator
from fbmodel.text.rules import Leanings

Body = dict[str, Any]

# Where neither the request nor the checkpoint has a limit: OpenAI's own. A chat has none.
_COMPLETION_TOKENS, _NO_LIMIT = 16, 2**62


class Completion:
    """The answer to one request. Its choices are made one after the other, on a run's thread."""

    def __init__(self, asked: CompletionRequest | ChatRequest) -> None:
        self._asked, self._is_chat = asked, isinstance(asked, ChatRequest)
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": asked.model,
        }
        if asked.stream_options is not None and not asked.stream:
            raise Invalid("stream_options is only for a request with stream: true", "stream_options")
        self._prompt_tokens = self._new_tokens = 0
        if isinstance(asked, ChatRequest):
            self._prompts: Sequence[Any] = [[message.for_template() for message in asked.messages]]
            limits = {asked.max_tokens, asked.max_completion_tokens} - {None}
            if len(limits) > 1:
                raise Invalid("max_tokens and max_completion_tokens differ; give only one", "max_tokens")
            self._max_tokens, self._echoes = next(iter(limits), None), False
        else:
            self._prompts = [asked.prompt] if isinstance(asked.prompt, str) else asked.prompt
            self._max_tokens = asked.max_tokens
            self._echoes = bool(asked.echo)
        self.choices = len(self._prompts) * (asked.n or 1)

    def whole(self, generator: Generator, check_size: Callable[[int], None]) -> Body:
        choices, nbytes = [], 0
        for index, echo, generation in self._generations(generator):
            text = echo + "".join(generation)
            check_size(nbytes := nbytes + len(msgspec.json.encode(text)))
            message = {"role": "assistant", "content": text, "refusal": None}
            choices.append(
                _choice(index, {"message": message} if self._is_chat else {"text": text}, generation)
            )
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    def stream(self, generator: Generator, emit: Callable[[Body], object]) -> None:
        head = self._head | {"object": "chat.completion.chunk" if self._is_chat else "text_completion"}
        with_usage = self._asked.stream_options and self._asked.stream_options.include_usage

        def send(index: int, delta: dict[str, str], ended: Generation | None = None) -> None:
            content: Body = {"delta": delta} if self._is_chat else {"text": delta.get("content", "")}
            emit(
                head | {"choices": [_choice(index, content, ended)]} | ({"usage": None} if with_usage else {})
            )

        for index, echo, generation in self._generations(generator):
            opening = {"role": "assistant"}
            if echo:
                send(index, {"content": echo})
            # Nothing is sent before the first piece, so that a request which fails there gets its status.
            for piece in generation:
                send(index, opening | {"content": piece})
                opening = {}
            send(index, opening and opening | {"content": ""}, generation)
        if with_usage:
            emit(head | {"choices": [], "usage": self._usage()})

    def _generations(self, generator: Generator) -> Iterator[tuple[int, str, Generation]]:
        asked, count = self._asked, self._asked.n or 1
        given = {name: getattr(asked, name) for name in ("temperature", "top_k", "top_p", "stop")}
        leanings = Leanings(asked.logit_bias or {}, asked.presence_penalty or 0, asked.frequency_penalty or 0)
        for index in range(self.choices):
            prompt = self._prompts[index // count]
            generation = generator.start(
                prompt,
                leanings if any(leanings) else None,
                _NO_LIMIT if self._is_chat else _COMPLETION_TOKENS,
                max_tokens=self._max_tokens,
                seed=None if asked.seed is None else (asked.seed + index % count) % 2**64,
                **given,
            )
            yield index, prompt if self._echoes else "", generation
            self._prompt_tokens += 0 if index % count else generation.prompt_tokens
            self._new_tokens += generation.new_tokens

    def _usage(self) -> Body:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._new_tokens,
            "total_tokens": self._prompt_tokens + self._new_tokens,
        }


def _choice(index: int, content: Body, ended: Generation | None) -> Body:
    reason = ended and ("length" if ended.was_cut_short else "stop")
    return {"index": index, **content, "logprobs": None, "finish_reason": reason}
