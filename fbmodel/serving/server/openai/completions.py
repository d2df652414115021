"""An answer in the shapes of OpenAI's completions and chat completions, whole or streamed."""

import time
import uuid
from collections.abc import Callable
from typing import Any

import msgspec

from fbmodel.serving.server.openai.choices import Parts, Reason, ReasoningDelta, Usage, new_call_id
from fbmodel.serving.server.openai.completion_requests import ChatRequest, CompletionRequest
from fbmodel.serving.server.openai.event_stream import Emit
from fbmodel.serving.server.openai.generation_requests import Json
from fbmodel.serving.server.openai.logprobs import ChatLogprobs, TextLogprobs, Token
from fbmodel.text.tool_call_parser import ToolCallDelta


class _Completion:
    def __init__(self, params: CompletionRequest | ChatRequest, has_logprobs: bool) -> None:
        self._is_chat, self._has_logprobs = isinstance(params, ChatRequest), has_logprobs
        self._echoes = isinstance(params, CompletionRequest) and bool(params.echo)
        chat = "chat.completion.chunk" if params.stream else "chat.completion"
        self._head: Json = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": params.model,
        }
        self._logprobs: dict[int, ChatLogprobs | TextLogprobs] = {}

    def begin(self, index: int, prompt: Any) -> None:
        if self._has_logprobs:
            self._logprobs[index] = ChatLogprobs() if self._is_chat else TextLogprobs(prompt)


class WholeCompletion(_Completion):
    def __init__(
        self, params: CompletionRequest | ChatRequest, has_logprobs: bool, check_size: Callable[[int], None]
    ) -> None:
        super().__init__(params, has_logprobs)
        self._check_size, self._nbytes = check_size, 0
        self._parts: dict[int, list[str | ToolCallDelta | ReasoningDelta]] = {}
        self._choices: dict[int, Json] = {}

    def begin(self, index: int, prompt: Any) -> None:
        super().begin(index, prompt)
        self._parts[index] = [prompt] if self._echoes else []

    def add(self, index: int, parts: Parts, token: Token | None) -> None:
        self._parts[index] += parts
        if token:
            self._count(self._logprobs[index].add(token))

    def end(self, index: int, reason: Reason) -> None:
        parts = self._parts.pop(index)
        text = "".join(part for part in parts if isinstance(part, str))
        self._count(len(said := msgspec.json.encode(_message(text, parts) if self._is_chat else text)))
        logprobs = self._logprobs.pop(index).take() if self._has_logprobs else None
        content = {"message" if self._is_chat else "text": msgspec.Raw(said)}
        self._choices[index] = _choice(index, content, logprobs, reason)

    def finish(self, usage: Usage) -> Json:
        choices = [self._choices[index] for index in sorted(self._choices)]
        return self._head | {"choices": choices, "usage": _usage(usage)}

    def _count(self, nbytes: int) -> None:
        self._nbytes += nbytes
        self._check_size(self._nbytes)


class StreamedCompletion(_Completion):
    def __init__(self, params: CompletionRequest | ChatRequest, has_logprobs: bool, emit: Emit) -> None:
        super().__init__(params, has_logprobs)
        self._emit = emit
        if params.stream_options and params.stream_options.include_usage:
            self._head["usage"] = None

    def begin(self, index: int, prompt: Any) -> None:
        """In a chunk of its own, since the `openai` client counts a first one's log probabilities twice."""
        super().begin(index, prompt)
        if self._is_chat:
            self._send(index, {"role": "assistant", "content": ""})
        elif self._echoes:
            self._send(index, {"content": prompt})

    def add(self, index: int, parts: Parts, token: Token | None) -> None:
        logprobs = None
        if token:
            self._logprobs[index].add(token)
            logprobs = self._logprobs[index].take()
        for part in parts or [""]:
            self._send(index, _delta(part), logprobs)
            logprobs = None

    def end(self, index: int, reason: Reason) -> None:
        self._logprobs.pop(index, None)
        self._send(index, {}, None, reason)

    def finish(self, usage: Usage) -> None:
        if "usage" in self._head:
            self._emit(self._head | {"choices": [], "usage": _usage(usage)})

    def _send(
        self, index: int, delta: Json, logprobs: Json | None = None, reason: Reason | None = None
    ) -> None:
        content = {"delta": delta} if self._is_chat else {"text": delta.get("content", "")}
        self._emit(self._head | {"choices": [_choice(index, content, logprobs, reason)]})


def _choice(index: int, content: Json, logprobs: Json | None, reason: Reason | None) -> Json:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}


def _message(text: str, parts: Parts) -> Json:
    pieces: dict[int, list[ToolCallDelta]] = {}
    for part in parts:
        if isinstance(part, ToolCallDelta):
            pieces.setdefault(part.index, []).append(part)
    message = {"role": "assistant", "content": text, "refusal": None}
    if reasoning := "".join(part.text for part in parts if isinstance(part, ReasoningDelta)):
        message["reasoning_content"] = reasoning
    calls = [_call(own[0].name, "".join(piece.arguments for piece in own)) for own in pieces.values()]
    return {**message, "content": text or None, "tool_calls": calls} if calls else message


def _call(name: str | None, arguments: str) -> Json:
    return {"id": new_call_id(), "type": "function", "function": {"name": name, "arguments": arguments}}


def _delta(part: str | ToolCallDelta | ReasoningDelta) -> Json:
    if isinstance(part, str):
        return {"content": part}
    if isinstance(part, ReasoningDelta):
        return {"reasoning_content": part.text}
    call = (
        {"function": {"arguments": part.arguments}} if part.name is None else _call(part.name, part.arguments)
    )
    return {"tool_calls": [{"index": part.index, **call}]}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.new,
        "total_tokens": usage.prompt + usage.new,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
    }
