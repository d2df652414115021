"""Tools, JSON and responses, through the stock `openai` client and LangChain."""

import json
import types
from typing import Literal

import pytest

import fbmodel
from fbmodel.text import TextModel
from tests.serving.models import BUILT
from tests.serving.server.running import running
from tests.support import optional

openai, pydantic = optional("openai"), optional("pydantic")
# The client's own, for plain completions and for a parsed message that it sends back.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning", "ignore:Pydantic serializer")

TEMPLATE = """\
{% if tools %}<s>system
{% for tool in tools %}{{ tool.function.name }} {% endfor %}</s>{% endif %}
{% for m in messages %}<s>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{ m.content }}{% for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}</s>{% endfor %}
{% if add_generation_prompt %}<s>assistant
{{ opening }}{% endif %}"""
CALLS = [
    f'<tool_call>\n{{"name": "Weather", "arguments": {{"city": "{c}"}}}}\n</tool_call>'
    for c in ("Köln", "Rom")
]
# By the end of the last message, what the model is made to say. To anything else it answers at random.
SCRIPTS = {
    "both?": "Wait." + "".join(CALLS),
    "sunny": "Schön.",
    "json?": '{"city": "Rom"}',
    "why?": f"<think>Hm.</think>{CALLS[1]}",
}
BOTH, ANY = [{"role": "user", "content": "both?"}], [{"role": "user", "content": "Hello"}]
CITIES = [{"city": "Köln"}, {"city": "Rom"}]


class Weather(pydantic.BaseModel):
    """Of a city."""

    city: Literal["Köln", "Rom"]


class Clock(pydantic.BaseModel):
    is_utc: bool


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model, folder = fbmodel.load(BUILT["chat"]).model, tmp_path_factory.mktemp("models")
    fbmodel.save(model, folder / "plain.fbm")
    backend, biases = TextModel(model, threads=1)._tokenizer.backend, []
    for cue, script in SCRIPTS.items():
        start, said = (
            backend.encode(text, add_special_tokens=False).ids
            for text in (f"{cue}</s><s>assistant\n", f"{script}</s>")
        )
        biases += [[start + said[: n + 1], 100] for n in range(len(said))]
    model.assets["generation_config.json"] = json.dumps({"eos_token_id": 2, "sequence_bias": biases}).encode()
    model.assets["chat_template.jinja"] = TEMPLATE.encode()
    fbmodel.save(model, folder / "agent.fbm")
    with running(folder, "--no-grpc") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    transport = openai.DefaultHttpxClient(trust_env=False)
    url = f"http://{server.addresses['http']}/v1"
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=transport) as client:
        yield client


def tools():
    return [openai.pydantic_function_tool(Weather), openai.pydantic_function_tool(Clock)]


def flat_tools():
    return [{"type": "function", **tool["function"]} for tool in tools()]


def chat(client, messages, **options):
    answer = client.chat.completions.create(model="agent", messages=messages, **options)
    type(answer).model_validate(answer.to_dict())
    return answer


def respond(client, given, **options):
    response = client.responses.create(model="agent", input=given, **options)
    type(response).model_validate(response.to_dict())
    return response


def results(calls):
    return [{"role": "tool", "tool_call_id": call.id, "content": "sunny"} for call in calls]


def assert_was_read(client, prompt):
    """Only the very same tokens are remembered."""
    usage = client.completions.create(model="agent", prompt=prompt, max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1


def test_calls_come_back_and_their_results_go_through_the_template(client):
    [whole] = chat(client, BOTH, tools=tools()).choices
    with client.chat.completions.stream(model="agent", messages=BOTH, tools=tools(), n=2) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        streamed = stream.get_final_completion().choices
    for chunk in chunks:
        type(chunk).model_validate(chunk.to_dict())
    for choice in (whole, *streamed):
        calls = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Wait.")
        assert [(c.function.name, json.loads(c.function.arguments)) for c in calls] == [
            ("Weather", city) for city in CITIES
        ]
        assert calls[0].id != calls[1].id
        for form in (choice.message, choice.message.model_dump()):
            [last] = chat(client, [*BOTH, form, *results(calls)], tools=tools()).choices
            assert (last.finish_reason, last.message.content, last.message.tool_calls) == (
                "stop",
                "Schön.",
                None,
            )
    asked = f"<s>system\nWeather Clock </s><s>user\nboth?</s><s>assistant\n{SCRIPTS['both?']}</s>"
    assert_was_read(client, asked + "<s>tool\nsunny</s>" * 2 + "<s>assistant\n")


@pytest.mark.slow
def test_a_call_that_was_cut_short_can_be_sent_back(client):
    [cut] = chat(client, BOTH, tools=tools(), max_tokens=SCRIPTS["both?"].index("ö")).choices
    assert (cut.finish_reason, cut.message.tool_calls[0].function.arguments) == ("length", '{"city": "K')
    answer = chat(client, [*BOTH, cut.message, *results(cut.message.tool_calls)], tools=tools())
    assert answer.choices[0].message.content == "Schön."


@pytest.mark.slow
def test_the_reasoning_before_a_call_is_given_and_taken_back(client):
    why, said = [{"role": "user", "content": "why?"}], f"<s>assistant\n{SCRIPTS['why?']}</s>"
    asked = f"<s>system\nWeather Clock </s><s>user\nwhy?</s>{said}<s>user\n"
    message = chat(client, why, tools=tools()).choices[0].message
    with client.chat.completions.stream(model="agent", messages=why, tools=tools()) as stream:
        streamed = stream.get_final_completion().choices[0].message
    assert (message.content, message.reasoning_content, streamed.reasoning_content) == (None, "Hm.", "Hm.")
    chat(client, [*why, message, *ANY], tools=tools(), max_tokens=1)
    assert_was_read(client, f"{asked}Hello")
    with client.responses.stream(model="agent", input=why, tools=flat_tools()) as stream:
        assert "".join(e.delta for e in stream if e.type == "response.reasoning_text.delta") == "Hm."
    response = respond(client, why, tools=flat_tools())
    assert [item.type for item in response.output] == ["reasoning", "function_call"]
    assert response.usage.output_tokens_details.reasoning_tokens == len("Hm.</think>")
    respond(client, [*why, *response.output, *BOTH], tools=flat_tools(), max_output_tokens=1)
    assert_was_read(client, f"{asked}both?")


@pytest.mark.slow
def test_the_choice_of_tools_is_enforced(client):
    def called(messages, **options):
        choices = chat(client, messages, tools=tools(), parallel_tool_calls=False, **options).choices
        return [[call.function for call in choice.message.tool_calls or []] for choice in choices]

    clock, sampled = (
        {"type": "function", "function": {"name": "Clock"}},
        {"temperature": 2, "seed": 1, "n": 3},
    )
    required = [call for [call] in called(ANY, tool_choice="required", **sampled)]
    for call in required:
        {"Weather": Weather, "Clock": Clock}[call.name].model_validate_json(call.arguments)
    for choice in (clock, {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [clock]}}):
        assert [call.name for [call] in called(ANY, tool_choice=choice, **sampled)] == ["Clock"] * 3
    assert [json.loads(call.arguments) for [call] in called(BOTH)] == CITIES[:1]
    assert called(BOTH, tool_choice="none", max_tokens=100) == [[]]


@pytest.mark.parametrize("stream", [False, True])
def test_a_model_whose_template_has_no_tools_says_so(client, stream):
    with pytest.raises(openai.BadRequestError, match=r"template.*tools"):
        client.chat.completions.create(model="plain", messages=ANY, tools=tools(), stream=stream)
    with pytest.raises(openai.BadRequestError, match=r"template.*tools"):
        client.responses.create(model="plain", input=ANY, tools=flat_tools(), stream=stream)


def test_an_error_of_the_text_layer_names_its_parameter(client):
    odd = {"type": "json_schema", "name": "odd", "schema": {"not": {}}}
    long = [{"role": "user", "content": "a" * 1000}]
    chats, responses = client.chat.completions.create, client.responses.create
    for create, parameter, fields in (
        (chats, "tools", {"tools": tools()}),
        (chats, "stop", {"response_format": {"type": "json_object"}, "stop": "{"}),
        (chats, "chat_template_kwargs", {"chat_template_kwargs": {"messages": []}}),
        (chats, "messages", {"messages": long}),
        (responses, "text", {"text": {"format": odd}}),
        (responses, "input", {"input": long, "stream": True}),
    ):
        asked = {"messages": ANY, "max_tokens": 5} if create is chats else {"input": ANY}
        with pytest.raises(openai.BadRequestError) as caught:
            create(model="plain", extra_body=fields, **asked)
        code = "context_length_exceeded" if long in fields.values() else None
        assert (caught.value.param, caught.value.code) == (parameter, code)


def test_a_format_is_enforced(client):
    asked = {"model": "plain", "temperature": 2, "seed": 0}
    parsed = client.chat.completions.parse(messages=ANY, response_format=Clock, n=8, **asked)
    assert {choice.message.parsed.is_utc for choice in parsed.choices} == {True, False}
    assert chat(client, [*ANY, parsed.choices[0].message, *ANY], max_tokens=1).usage.completion_tokens == 1
    free = chat(client, ANY, response_format={"type": "json_object"}, max_tokens=3)
    assert free.choices[0].message.content.startswith("{")
    form = {"type": "json_object", "schema": Clock.model_json_schema()}
    text = client.completions.create(prompt="a", max_tokens=-1, extra_body={"response_format": form}, **asked)
    Clock.model_validate_json(text.choices[0].text)
    response = client.responses.parse(model="plain", input="Hello", text_format=Clock)
    assert isinstance(response.output_parsed, Clock)
    assert respond(client, [*ANY, *response.output, *ANY], max_output_tokens=1).usage.output_tokens == 1


def test_the_template_gets_its_variables(client):
    chat(client, ANY, max_tokens=1, extra_body={"chat_template_kwargs": {"opening": "Well, then"}})
    assert_was_read(client, "<s>user\nHello</s><s>assistant\nWell, then")


def test_a_response_is_a_chat_in_another_shape(client):
    asked = {"model": "plain", "top_logprobs": 2}
    messages = [{"role": "system", "content": "Be brief."}, *ANY]
    expected = client.chat.completions.create(messages=messages, max_tokens=9, logprobs=True, **asked)
    asked |= {"input": "Hello", "instructions": "Be brief.", "max_output_tokens": 9, "metadata": {"a": "b"}}
    events = list(client.responses.create(stream=True, **asked))
    for event in events:
        type(event).model_validate(event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.incomplete")
    deltas = [event for event in events if event.type == "response.output_text.delta"]
    [choice] = expected.choices
    assert "".join(event.delta for event in deltas) == choice.message.content
    tokens = [entry.token for entry in choice.logprobs.content]
    assert [entry.token for event in deltas for entry in event.logprobs] == tokens
    for response in (client.responses.create(**asked), events[-1].response):
        assert (response.output_text, response.metadata) == (choice.message.content, {"a": "b"})
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert [entry.token for entry in response.output[0].content[0].logprobs] == tokens
        assert response.usage.total_tokens == expected.usage.total_tokens
        assert response.usage.input_tokens_details.cached_tokens == expected.usage.prompt_tokens - 1
    with pytest.raises(openai.NotFoundError, match="keeps no responses"):
        client.responses.retrieve(response.id)


@pytest.mark.slow
def test_a_response_calls_functions(client):
    with client.responses.stream(model="agent", input=BOTH, tools=tools()) as stream:
        events, streamed = list(stream), stream.get_final_response()
    pieces = [e for e in events if e.type == "response.function_call_arguments.delta"]
    assert [json.loads("".join(e.delta for e in pieces if e.output_index == n)) for n in (1, 2)] == CITIES
    assert [call.parsed_arguments.model_dump() for call in streamed.output[1:]] == CITIES
    for response in (respond(client, BOTH, tools=flat_tools()), streamed):
        _, *calls = response.output
        assert (response.status, response.output_text) == ("completed", "Wait.")
        assert [json.loads(call.arguments) for call in calls] == CITIES
        outputs = [{"type": "function_call_output", "call_id": c.call_id, "output": "sunny"} for c in calls]
        for said in (response.output, [item.model_dump(warnings=False) for item in response.output]):
            assert respond(client, [*BOTH, *said, *outputs], tools=flat_tools()).output_text == "Schön."
    named = {"tool_choice": {"type": "function", "name": "Clock"}, "parallel_tool_calls": False}
    assert [call.name for call in respond(client, "Hello", tools=flat_tools(), **named).output] == ["Clock"]


@pytest.fixture
def langchain(client, monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    address = {"base_url": str(client.base_url), "api_key": "none", "max_retries": 0}
    return optional("langchain_openai"), address | {"http_client": client._client}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"use_responses_api": True}])
def test_langchain_binds_tools_and_structures_its_output(langchain, options):
    package, address = langchain
    model = package.ChatOpenAI(model="agent", **address, **options)
    bound = model.bind_tools([Weather, Clock])
    reply, (first, *rest) = bound.invoke(BOTH), bound.stream(BOTH)
    for message in (reply, sum(rest, first)):
        assert [call["args"] for call in message.tool_calls] == CITIES
        outputs = results(types.SimpleNamespace(**call) for call in message.tool_calls)
        assert bound.invoke([*BOTH, message, *outputs]).text == "Schön."
    for method in ("json_schema", "function_calling"):
        structured = model.with_structured_output(Clock, method=method)
        assert isinstance(structured.invoke("Hello"), Clock)
        assert isinstance(list(structured.stream("Hello"))[-1], Clock)
    assert model.with_structured_output(Weather, method="json_mode").invoke("json?") == Weather(city="Rom")
    with pytest.raises(optional("langchain_core.exceptions").ContextOverflowError):
        model.invoke("a" * 1000)


@pytest.mark.slow
def test_langchain_is_told_how_to_send_text_to_embed(langchain, server, monkeypatch):
    package, address = langchain
    fbmodel.save(fbmodel.load(BUILT["embedder"]).model, server.folder / "embedder.fbm")
    # tiktoken would download its vocabulary.
    tiktoken = optional("tiktoken")
    ranks = {bytes([n]): n for n in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    for name in ("encoding_for_model", "get_encoding"):
        monkeypatch.setattr(tiktoken, name, lambda _: encoding)
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        package.OpenAIEmbeddings(model="embedder", **address).embed_query("Hello")
    embeddings = package.OpenAIEmbeddings(model="embedder", check_embedding_ctx_length=False, **address)
    expected = TextModel(BUILT["embedder"], threads=1).embed("Hello")
    assert embeddings.embed_query("Hello") == pytest.approx(expected, abs=1e-5)
