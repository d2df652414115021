"""The tables of parameters, against the request types of the `openai` package."""

import json
import typing

import pytest

from tests.support import optional

msgspec, openai = optional("msgspec"), optional("openai")
optional("tokenizers")
requests = optional("fbmodel.serving.server.openai.requests")
chats = optional("fbmodel.serving.server.openai.completion_requests")
responses = optional("fbmodel.serving.server.openai.response_requests")
conversations = optional("fbmodel.serving.server.openai.conversations")
BadRequest = optional("fbmodel.serving.server.errors").BadRequest

HELLO = [{"role": "user", "content": "Hello"}]
LEAST = {
    chats.ChatRequest: {"messages": HELLO},
    chats.CompletionRequest: {"prompt": "Hello"},
    responses.ResponseRequest: {"input": "Hello"},
}


def read(kind, **fields):
    body = json.dumps({"model": "m"} | LEAST[kind] | fields)
    return requests.parsed(bytearray(body.encode()), kind, 16)


def meaning(kind, **fields):
    asked = read(kind, **fields)
    return asked.prompts(), asked.options(), asked.settings([2]), asked.seed_of(0)


def fields_of(name):
    module, _, kind = name.rpartition(".")
    return typing.get_type_hints(getattr(optional(f"openai.types.{module}".rstrip(".")), kind)).keys()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (chats.ChatRequest, "chat.completion_create_params.CompletionCreateParamsStreaming"),
        (chats.CompletionRequest, "completion_create_params.CompletionCreateParamsStreaming"),
        (responses.ResponseRequest, "responses.response_create_params.ResponseCreateParamsStreaming"),
        (requests.EmbeddingRequest, "EmbeddingCreateParams"),
    ],
)
def test_every_parameter_of_the_client_is_in_a_table(ours, theirs):
    assert fields_of(theirs) - {*ours.__struct_fields__, *ours.HARMLESS, *ours.UNSUPPORTED} == set()
    assert not ours.UNSUPPORTED.keys() & {*ours.__struct_fields__, *ours.HARMLESS}


def test_every_field_inside_a_parameter_is_known():
    roles = "Assistant", "User", "System", "Developer", "Tool"
    items = (
        "EasyInputMessageParam",
        "ResponseOutputMessageParam",
        "ResponseFunctionToolCallParam",
        "ResponseReasoningItemParam",
    )
    generation = optional("fbmodel.serving.server.openai.generation_requests")
    pairs = {
        chats.Message: [f"chat.ChatCompletion{role}MessageParam" for role in roles],
        chats.ToolCall: ["chat.ChatCompletionMessageFunctionToolCallParam"],
        chats.Tool: ["chat.ChatCompletionFunctionToolParam"],
        chats.Function: ["shared_params.FunctionDefinition"],
        chats.NamedSchema: ["shared_params.response_format_json_schema.JSONSchema"],
        conversations.TextPart: ["chat.ChatCompletionContentPartTextParam"],
        generation.StreamOptions: [
            "chat.ChatCompletionStreamOptionsParam",
            "responses.response_create_params.StreamOptions",
        ],
        responses.Item: [f"responses.{item}" for item in (*items, "response_input_param.FunctionCallOutput")],
        responses.InputText: ["responses.ResponseInputTextParam"],
        responses.OutputText: ["responses.ResponseOutputTextParam"],
        responses.FunctionTool: ["responses.FunctionToolParam"],
        responses.Text: ["responses.ResponseTextConfigParam"],
        responses.Format: ["responses.ResponseFormatTextJSONSchemaConfigParam"],
        responses.Reasoning: ["shared_params.Reasoning"],
        responses.CacheOptions: ["responses.response_create_params.PromptCacheOptions"],
    }
    for ours, names in pairs.items():
        for theirs in names:
            assert fields_of(theirs) - {"type", *ours.__struct_encode_fields__} == set(), theirs


@pytest.mark.parametrize("kind", LEAST)
def test_what_asks_for_nothing_changes_nothing_and_the_rest_is_refused_by_name(kind):
    plain = meaning(kind)
    for name in kind.HARMLESS - set(kind.__struct_fields__):
        assert meaning(kind, **{name: {"any": "value"}}) == plain
    for name, idle in (kind.UNSUPPORTED | {"never_heard_of": ()}).items():
        for value in (None, *idle):
            assert meaning(kind, **{name: value}) == plain
        for value in ("something", 7, *(not flag for flag in idle if isinstance(flag, bool))):
            with pytest.raises(BadRequest, match=f"'{name}' is not supported") as caught:
                read(kind, **{name: value})
            assert caught.value.parameter == name
    assert meaning(kind, repeat_penalty=1.0, seed=-1) == plain
    assert read(kind, num_beams=1).settings([2])["num_beams"] == 1


def test_a_response_and_a_chat_mean_the_same():
    schema, function = {"type": "object"}, {"name": "f", "description": "F", "parameters": {"type": "object"}}
    calls = [{"id": n, "type": "function", "function": {"name": "f", "arguments": "{}"}} for n in "ab"]
    chat = meaning(
        chats.ChatRequest,
        messages=[
            {"role": "system", "content": "One\n\nTwo"},
            *HELLO,
            {"role": "assistant", "content": "Wait", "tool_calls": calls},
            {"role": "tool", "content": "3", "tool_call_id": "a"},
        ],
        tools=[{"type": "function", "function": function}],
        tool_choice="required",
        response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": schema}},
        max_tokens=5,
        chat_template_kwargs={"enable_thinking": False},
    )
    assert chat == meaning(
        responses.ResponseRequest,
        instructions="One",
        input=[
            {"role": "developer", "content": [{"type": "input_text", "text": "Two"}]},
            *HELLO,
            {"role": "assistant", "content": [{"type": "output_text", "text": "Wait"}]},
            *({"type": "function_call", "call_id": n, "name": "f", "arguments": "{}"} for n in "ab"),
            {"type": "function_call_output", "call_id": "a", "output": "3"},
        ],
        tools=[{"type": "function", **function}, {"type": "function", "name": "other"}],
        tool_choice={
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "f"}],
        },
        text={"format": {"type": "json_schema", "name": "s", "schema": schema}},
        max_output_tokens=5,
        reasoning={"effort": "none", "summary": "auto"},
    )
    assert (chat[1].schema, chat[1].tools) == (schema, [{"type": "function", "function": function}])


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"previous_response_id": "resp_1"}, "send the whole conversation"),
        ({"input": [{"id": "msg_1"}]}, "item_reference"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "call_id"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [{"type": "function", "name": "f", "async": True}]}, "`async` is not supported"),
        ({"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "f"}]}}, "not among"),
        ({"text": {"format": {"type": "json_schema"}}}, "schema"),
        ({"reasoning": {"effort": "high"}}, "chat_template_kwargs"),
        ({"prompt_cache_options": {"prewarm": True}}, "prewarm"),
    ],
)
def test_a_refusal_inside_a_parameter_names_both(fields, words):
    with pytest.raises(BadRequest, match=words) as caught:
        meaning(responses.ResponseRequest, **fields)
    assert [caught.value.parameter] == list(fields)


def test_a_schema_may_have_many_strings_but_not_millions_of_values():
    many = {"enum": [str(number) for number in range(5000)]}
    assert (
        read(chats.ChatRequest, response_format={"type": "json_object", "schema": many}).options().schema
        == many
    )
    with pytest.raises(BadRequest, match="shorten it"):
        read(chats.ChatRequest, chat_template_kwargs={"a": [[]] * 600_000})
