"""The request of /v1/responses. Nothing is kept between two, so each has the whole conversation."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from fbmodel.serving.server.openai import conversations
from fbmodel.serving.server.openai.conversations import ANY_OBJECT, Allowed, Mode, RefusalPart, TextPart
from fbmodel.serving.server.openai.generation_requests import GenerationRequest, Json, Limit, TopLogprobs
from fbmodel.serving.server.openai.requests import Strict
from fbmodel.text.generator import GenerationOptions

NO_STATE = "this server keeps no responses, so send the whole conversation as input"

_STATEFUL = "previous_response_id", "conversation", "prompt"
_NEEDED = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("output",),
    "reasoning": ("content",),
}


class InputText(TextPart, tag="input_text"):
    pass


class OutputText(TextPart, tag="output_text"):
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None


class ReasoningText(TextPart, tag="reasoning_text"):
    pass


_Content = str | list[InputText | OutputText | ReasoningText | TextPart | RefusalPart] | None


class _MaybeAsync(Strict, kw_only=True):
    """The client's `model_dump()` spells it as Python must."""

    is_async: bool | None = msgspec.field(default=None, name="async")
    async_: bool | None = None

    def __post_init__(self) -> None:
        self.async_, self.is_async = self.async_ or self.is_async, None
        self.refuse("async_")


class Caller(Strict):
    type: Literal["direct"]


class Item(_MaybeAsync):
    """One class for all kinds, since a message need not say its `type`."""

    type: (
        Literal["message", "function_call", "function_call_output", "reasoning", "item_reference"] | None
    ) = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: _Content = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: _Content = None
    caller: Caller | None = None
    namespace: None = None
    encrypted_content: None = None
    summary: Any = None
    id: Any = None
    status: Any = None
    phase: Any = None
    parsed_arguments: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.type == "item_reference" or (self.id and not (self.type or self.role)):
            raise ValueError(f"an item_reference is not supported here; {NO_STATE}")
        needed = _NEEDED[self.type or "message"]
        if missing := [field for field in needed if getattr(self, field) is None]:
            raise ValueError(f"Object missing required field `{missing[0]}`")
        self.refuse(*(field for field in ("content", "arguments", "output") if field not in needed))


class FunctionTool(_MaybeAsync):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    allowed_callers: Annotated[list[Literal["direct"]], Meta(min_length=1)] | None = None
    defer_loading: bool | None = None
    output_schema: None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse("defer_loading")


class NamedTool(Strict, tag_field="type", tag="function"):
    name: str

    def chosen(self) -> Json:
        return conversations.function(self.name)


class SomeTools(Strict, tag_field="type", tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]

    def chosen(self) -> Allowed:
        return Allowed(self.mode, {tool.name for tool in self.tools})


class Format(Strict):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: Json | None = None
    description: Any = None
    strict: Any = None

    def __post_init__(self) -> None:
        if self.type != "json_schema":
            self.refuse("schema")
        elif self.schema is None:
            raise ValueError("Object missing required field `schema`")


class Text(Strict):
    format: Format | None = None
    verbosity: Literal["medium"] | None = None


class Reasoning(Strict):
    """Reasoning is given whole, and the template decides how much of the earlier turns' it shows."""

    effort: str | None = None
    mode: Literal["standard"] | None = None
    experimental: None = None
    summary: Any = None
    generate_summary: Any = None
    context: Any = None


class CacheOptions(Strict):
    prewarm: bool | None = None
    mode: Any = None
    ttl: Any = None
    comparison_response_id: Any = None

    def __post_init__(self) -> None:
        self.refuse("prewarm")


class ResponseRequest(GenerationRequest, kw_only=True):
    # The last three bear only on pictures, on OpenAI's own tools and on work in the background.
    HARMLESS: ClassVar = GenerationRequest.HARMLESS | {
        *("access_programs", "storage_routing", "client_metadata"),
        *("image", "max_tool_calls", "background_options"),
    }
    UNSUPPORTED: ClassVar = {
        **GenerationRequest.UNSUPPORTED,
        **conversations.UNSUPPORTED,
        **dict.fromkeys(_STATEFUL, ()),
        "background": (False,),
        "context_management": ([],),
        "truncation": ("disabled",),
    }
    REMEDIES: ClassVar = {
        **GenerationRequest.REMEDIES,
        **dict.fromkeys(_STATEFUL, NO_STATE),
        "background": "this server keeps no responses, so wait for the answer or stream it",
        "max_tokens": "use max_output_tokens",
        "response_format": "use text.format",
        "messages": "use input",
    }
    NAMES: ClassVar = {"prompt": "input", "schema": "text", "template_variables": "chat_template_kwargs"}

    input: str | Annotated[list[Item], Meta(min_length=1, max_length=conversations.MOST_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Limit = None
    text: Text | None = None
    tools: list[FunctionTool] | None = None
    tool_choice: Mode | NamedTool | SomeTools | None = None
    parallel_tool_calls: bool | None = None
    # Its other values are about items that no response has.
    include: list[str] | None = None
    top_logprobs: TopLogprobs | None = None
    reasoning: Reasoning | None = None
    chat_template_kwargs: Json | None = None
    prompt_cache_options: CacheOptions | None = None
    # The response repeats it.
    metadata: Json | None = None

    @classmethod
    def check_size(cls, body: bytearray, most_texts: int) -> None:
        conversations.check_size(body)

    def limit(self) -> int | None:
        return self.max_output_tokens

    def prompts(self) -> Sequence[list[Json]]:
        given = self.input
        messages = [conversations.message("user", given)] if isinstance(given, str) else _messages(given)
        # Many templates take only one system message.
        if self.instructions and messages[0]["role"] == "system":
            messages[0]["content"] = f"{self.instructions}\n\n{messages[0]['content']}"
        elif self.instructions:
            messages.insert(0, conversations.message("system", self.instructions))
        return [messages]

    def options(self) -> GenerationOptions:
        tools = [conversations.function(tool.name, tool) for tool in self.tools or ()]
        choice = self.tool_choice.chosen() if isinstance(self.tool_choice, Strict) else self.tool_choice
        form = (self.text and self.text.format) or Format("text")
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        effort = self.reasoning.effort if self.reasoning else None
        options = conversations.with_tools(super().options(), tools, choice, self.parallel_tool_calls)
        return options._replace(
            schema=ANY_OBJECT if form.type == "json_object" else form.schema,
            top_logprobs=(self.top_logprobs or 0) if has_logprobs else None,
            template_variables=conversations.variables(self.chat_template_kwargs, effort, "reasoning"),
        )


def _messages(items: Sequence[Item]) -> list[Json]:
    """A turn's reasoning and calls are items of their own, and a template has them in its message."""
    messages: list[Json] = []
    for item in items:
        last = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
        if item.type == "function_call":
            if last is None:
                messages.append(last := conversations.message("assistant", None))
            call = conversations.call(item.call_id, item.name or "", item.arguments or "")
            last.setdefault("tool_calls", []).append(call)
        elif item.type == "function_call_output":
            messages.append(
                conversations.message("tool", item.output, tool_call_id=item.call_id, name=item.name)
            )
        elif item.type == "reasoning":
            reasoning = conversations.text_of(item.content)
            messages.append(conversations.message("assistant", None, reasoning_content=reasoning))
        elif item.role == "assistant" and last and ("tool_calls" in last or not last["content"]):
            last["content"] += conversations.text_of(item.content)
        else:
            messages.append(conversations.message(item.role or "", item.content, name=item.name))
    return messages
