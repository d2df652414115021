"""The requests of /v1/completions and /v1/chat/completions."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from fbmodel.serving.server.errors import BadRequest
from fbmodel.serving.server.openai import conversations
from fbmodel.serving.server.openai.conversations import ANY_OBJECT, Allowed, Mode, RefusalPart, TextPart
from fbmodel.serving.server.openai.generation_requests import GenerationRequest, Json, Limit, TopLogprobs
from fbmodel.serving.server.openai.requests import Strict
from fbmodel.text.generator import GenerationOptions

# OpenAI's own limit, where neither the request nor the checkpoint has one. A chat has none.
_COMPLETION_TOKENS = 16


class NamedSchema(Strict):
    schema: Json | None = None
    name: Any = None
    description: Any = None
    strict: Any = None


class ResponseFormat(Strict):
    """llama.cpp's clients give the `schema` here."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: Json | None = None

    def __post_init__(self) -> None:
        if self.type == "text":
            self.refuse("json_schema", "schema")
        elif self.json_schema:
            self.refuse("schema")
        elif self.type == "json_schema" and self.schema is None:
            raise ValueError("Object missing required field `json_schema`")

    def to_follow(self) -> Json | None:
        given = self.json_schema.schema if self.json_schema else self.schema
        return ANY_OBJECT if given is None and self.type != "text" else given


class ChoicesRequest(GenerationRequest, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    max_tokens: Limit = None
    max_completion_tokens: Limit = None
    n_predict: Limit = None
    response_format: ResponseFormat | None = None

    def choices_per_prompt(self) -> int:
        return self.n or 1

    def limit(self) -> int | None:
        names = "max_tokens", "max_completion_tokens", "n_predict"
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        if len(set(given.values())) > 1:
            raise BadRequest(f"{' and '.join(given)} differ; give only one", next(iter(given)))
        return next(iter(given.values()), None)

    def options(self) -> GenerationOptions:
        schema = self.response_format.to_follow() if self.response_format else None
        return super().options()._replace(schema=schema)


class CompletionRequest(ChoicesRequest, kw_only=True):
    UNSUPPORTED: ClassVar = GenerationRequest.UNSUPPORTED | {
        "suffix": ("",),
        "add_special_tokens": (True,),
        # Some clients send a chat's parameters everywhere.
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "top_logprobs": (0,),
    }

    prompt: str | list[str]
    echo: bool | None = None
    logprobs: TopLogprobs | bool | None = None

    def prompts(self) -> Sequence[str]:
        return [self.prompt] if isinstance(self.prompt, str) else self.prompt

    def prompt_count(self) -> int:
        return len(self.prompts())

    def options(self) -> GenerationOptions:
        count = None if self.logprobs is None or self.logprobs is False else int(self.logprobs)
        if self.echo and count is not None:
            raise BadRequest(
                "a prompt's own log probabilities are not given; leave out echo or logprobs", "echo"
            )
        return super().options()._replace(default_tokens=_COMPLETION_TOKENS, top_logprobs=count)


class Function(Strict):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function
    cache_control: Any = None


class NamedTool(Strict, tag_field="type", tag="function"):
    function: Function

    def chosen(self) -> Json:
        return conversations.function(self.function.name)


class AllowedTools(Strict):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class SomeTools(Strict, tag_field="type", tag="allowed_tools"):
    allowed_tools: AllowedTools

    def chosen(self) -> Allowed:
        return Allowed(self.allowed_tools.mode, {tool.function.name for tool in self.allowed_tools.tools})


class Called(Strict):
    name: str
    arguments: str | Json
    parsed_arguments: Any = None


class ToolCall(Strict):
    function: Called
    id: str | None = None
    type: Literal["function"] | None = None
    index: Any = None


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart | RefusalPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    # A client may send back the whole of a message that it was given, and what it added itself.
    audio: None = None
    function_call: None = None
    annotations: Any = None
    parsed: Any = None
    provider_specific_fields: Any = None
    cache_control: Any = None

    def __post_init__(self) -> None:
        if self.role != "assistant":
            self.refuse("tool_calls", "refusal")
            if self.content is None:
                raise ValueError("Object missing required field `content`")

    def for_template(self) -> Json:
        calls = [
            conversations.call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls or ()
        ]
        return conversations.message(
            self.role,
            self.content or self.refusal,
            name=self.name,
            tool_calls=calls,
            tool_call_id=self.tool_call_id,
            reasoning_content=self.reasoning_content or self.reasoning,
        )


class ChatRequest(ChoicesRequest, kw_only=True):
    UNSUPPORTED: ClassVar = {
        **GenerationRequest.UNSUPPORTED,
        **conversations.UNSUPPORTED,
        **dict.fromkeys(("audio", "web_search_options"), ()),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "verbosity": ("medium",),
    }
    REMEDIES: ClassVar = GenerationRequest.REMEDIES | {
        "functions": "use tools",
        "function_call": "use tool_choice",
    }
    NAMES: ClassVar = {
        "prompt": "messages",
        "schema": "response_format",
        "template_variables": "chat_template_kwargs",
    }

    messages: Annotated[list[Message], Meta(min_length=1, max_length=conversations.MOST_MESSAGES)]
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    tools: list[Tool] | None = None
    tool_choice: Mode | NamedTool | SomeTools | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None

    @classmethod
    def check_size(cls, body: bytearray, most_texts: int) -> None:
        conversations.check_size(body)

    def prompts(self) -> Sequence[list[Json]]:
        return [[message.for_template() for message in self.messages]]

    def options(self) -> GenerationOptions:
        if self.top_logprobs and not self.logprobs:
            raise BadRequest("top_logprobs needs logprobs: true", "top_logprobs")
        tools = [conversations.function(tool.function.name, tool.function) for tool in self.tools or ()]
        choice = self.tool_choice.chosen() if isinstance(self.tool_choice, Strict) else self.tool_choice
        options = conversations.with_tools(super().options(), tools, choice, self.parallel_tool_calls)
        return options._replace(
            top_logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            template_variables=conversations.variables(
                self.chat_template_kwargs, self.reasoning_effort, "reasoning_effort"
            ),
        )
