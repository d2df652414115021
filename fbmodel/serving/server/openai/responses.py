"""An answer in the shape of OpenAI's responses: a list of items, each a message, a call or reasoning."""

import time
import uuid
from collections.abc import Callable
from typing import Any

import msgspec

from fbmodel.serving.server.openai.choices import Parts, Reason, ReasoningDelta, Usage, new_call_id
from fbmodel.serving.server.openai.event_stream import Emit
from fbmodel.serving.server.openai.generation_requests import Json
from fbmodel.serving.server.openai.logprobs import Token
from fbmodel.serving.server.openai.response_requests import ResponseRequest

# The parameters that a response repeats.
_REPEATED = "model", "instructions", "max_output_tokens", "temperature", "top_p", "top_logprobs"


class ResponseAnswer:
    """With `emit` it is streamed too. One item is open at a time."""

    def __init__(self, params: ResponseRequest, check_size: Callable[[int], None], emit: Emit | None) -> None:
        self._check_size, self._emit, self._nbytes = check_size, emit, 0
        self._output: list[Json] = []
        self._response: Json = {name: getattr(params, name) for name in _REPEATED} | {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": self._output,
            "metadata": params.metadata or {},
            "text": params.text or {"format": {"type": "text"}},
            "tools": params.tools or [],
            "tool_choice": params.tool_choice or "auto",
            "parallel_tool_calls": params.parallel_tool_calls is not False,
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
        }
        self._item: Json | None = None
        self._pieces: list[str] = []
        # Those of the open message. The last few may wait for the text that their tokens bring.
        self._logprobs: list[msgspec.Raw] = []
        self._sent_logprobs = 0

    def begin(self, index: int, prompt: Any) -> None:
        self._send("created", response=self._response)
        self._send("in_progress", response=self._response)

    def add(self, index: int, parts: Parts, token: Token | None) -> None:
        if token:
            self._logprobs.append(entry := token.encoded())
            self._nbytes += len(entry)
            self._check_size(self._nbytes)
        for part in parts:
            if isinstance(part, str):
                self._add_text(part)
                continue
            # Only a message has a place for them.
            del self._logprobs[self._sent_logprobs :]
            if isinstance(part, ReasoningDelta):
                self._add_reasoning(part.text)
                continue
            if part.name is not None:
                self._open("fc", type="function_call", call_id=new_call_id(), name=part.name, arguments="")
            if part.arguments:
                self._pieces.append(part.arguments)
                self._send_of_item("function_call_arguments.delta", delta=part.arguments)

    def end(self, index: int, reason: Reason) -> None:
        if self._item is None:
            self._open_message()
        self._response["status"] = status = "incomplete" if reason == "length" else "completed"
        if reason == "length":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._close(status)

    def finish(self, usage: Usage) -> Json | None:
        self._response["usage"] = {
            "input_tokens": usage.prompt,
            # OpenAI counts the writes that it charges for.
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.new,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.new,
        }
        self._send(self._response["status"], response=self._response)
        return None if self._emit else self._response

    def _add_text(self, text: str) -> None:
        if self._item is None or self._item["type"] != "message":
            self._open_message()
        self._pieces.append(text)
        logprobs, self._sent_logprobs = self._logprobs[self._sent_logprobs :], len(self._logprobs)
        self._send_of_item("output_text.delta", content_index=0, delta=text, logprobs=logprobs)

    def _add_reasoning(self, text: str) -> None:
        if self._item is None or self._item["type"] != "reasoning":
            self._open("rs", type="reasoning", summary=[], content=[])
            self._send_of_item("content_part.added", content_index=0, part=_reasoning_part(""))
        self._pieces.append(text)
        self._send_of_item("reasoning_text.delta", content_index=0, delta=text)

    def _open_message(self) -> None:
        self._open("msg", type="message", role="assistant", content=[])
        self._send_of_item("content_part.added", content_index=0, part=_text_part("", []))

    def _open(self, prefix: str, **fields: Any) -> None:
        self._close("completed")
        self._item = {"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress", **fields}
        self._send("output_item.added", output_index=len(self._output), item=self._item)

    def _close(self, status: str) -> None:
        if (item := self._item) is None:
            return
        text, self._pieces, item["status"] = "".join(self._pieces), [], status
        if item["type"] == "message":
            logprobs, self._logprobs, self._sent_logprobs = self._logprobs, [], 0
            item["content"] = [part := _text_part(text, logprobs)]
            self._send_of_item("output_text.done", content_index=0, text=text, logprobs=logprobs)
            self._send_of_item("content_part.done", content_index=0, part=part)
        elif item["type"] == "reasoning":
            item["content"] = [part := _reasoning_part(text)]
            self._send_of_item("reasoning_text.done", content_index=0, text=text)
            self._send_of_item("content_part.done", content_index=0, part=part)
        else:
            item["arguments"] = text
            self._send_of_item("function_call_arguments.done", name=item["name"], arguments=text)
        self._send("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _send_of_item(self, kind: str, **fields: Any) -> None:
        assert self._item
        self._send(kind, item_id=self._item["id"], output_index=len(self._output), **fields)

    def _send(self, kind: str, **fields: Any) -> None:
        if self._emit:
            self._emit({"type": f"response.{kind}", **fields})


def _reasoning_part(text: str) -> Json:
    return {"type": "reasoning_text", "text": text}


def _text_part(text: str, logprobs: list[msgspec.Raw]) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
