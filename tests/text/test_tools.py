"""Tools go into a chat template, and calls come back in the form that it writes them."""

import itertools
import json
import pickle
import random

import pytest

from fbmodel import ValidationError
from fbmodel.text.generator import GenerationOptions
from fbmodel.text.tool_call_parser import ToolCallDelta
from tests.support import optional
from tests.text.chats import MARKERS, brisk, byte_level, chat_with, sentencepiece, tokenizers, wish

jsonschema = optional("jsonschema")


def template(calls, opening=""):
    return (
        "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{{ mood }}"
        "{% for m in messages %}<s>{{ m.role }}:{% if m.tool_calls %}" + calls + "{% else %}"
        "{{ m.tool_call_id }}{{ m.content }}{% endif %}</s>{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant:" + opening + "{% endif %}"
    )


def each(call, separator=""):
    call = call.replace("NAME", "{{ c.function.name }}").replace(
        "ARGS!", "{{ c.function.arguments | tojson }}"
    )
    return "{% for c in m.tool_calls %}" + call + "{{ '' if loop.last else '" + separator + "' }}{% endfor %}"


TAGGED = each('<tool_call>\n{"name": "NAME", "arguments": ARGS!}\n</tool_call>', "\\n")
BARE = "{{ raise_exception('one call') if m.tool_calls[1:] }}" + each('{"name": "NAME", "parameters": ARGS!}')
SHORT_ID = "{{ c.id if c.id | length == 9 else raise_exception('nine') }}"
LISTED = "[TOOL_CALLS][" + each('{"name": "NAME", "arguments": ARGS!, "id": "' + SHORT_ID + '"}', ", ") + "]"
FORMS = {
    "special tags": lambda: chat_with(byte_level(MARKERS), template(TAGGED)),
    "added tags": lambda: chat_with(byte_level(MARKERS, special=False), template(TAGGED)),
    "spelled tags": lambda: chat_with(byte_level(), template(TAGGED)),
    "bare": lambda: chat_with(byte_level(MARKERS), template(BARE)),
    "listed": lambda: chat_with(sentencepiece(MARKERS), template(LISTED)),
    "marked": lambda: chat_with(sentencepiece(MARKERS), template(each("[TOOL_CALLS]NAME[ARGS]ARGS!"))),
}


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def call(name, **arguments):
    return {"id": "abcdefghi", "type": "function", "function": {"name": name, "arguments": arguments}}


HELLO = [{"role": "user", "content": "Hi"}]
TOOLS = [tool("get", city={"type": "string"}), tool("get_all", days={"enum": [1, 2]}), tool("now")]
CALLS = [call("get", city='é"}</tool_call\\'), call("get_all", days=2), call("now")]
NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'


@pytest.fixture(scope="module", params=FORMS)
def any_chat(request):
    return FORMS[request.param]()


@pytest.fixture(scope="module")
def chat():
    return FORMS["special tags"]()


def written(chat, calls):
    text = chat._generator._chat.rendered([{"role": "assistant", "tool_calls": calls}], {})
    return text.removeprefix("<s>assistant:").removesuffix("</s>")


def functions(calls):
    return [one["function"] for one in calls]


def shown(chat, messages, **extras):
    ids = chat._generator.start(messages, GenerationOptions(**extras))._spec.prompt
    return chat._tokenizer.backend.decode(ids, skip_special_tokens=False), ids


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_come_back_as_the_template_writes_them(any_chat, monkeypatch, choice):
    calls = CALLS if any_chat._generator._call_format.between else CALLS[:1]
    wish(monkeypatch, any_chat, written(any_chat, calls))
    reply = any_chat.generate(HELLO, tools=TOOLS, tool_choice=choice)
    assert (reply, functions(reply.tool_calls)) == ("", functions(calls))
    results = [{"role": "tool", "tool_call_id": one["id"], "content": "ok"} for one in reply.tool_calls]
    assert written(any_chat, reply.tool_calls) in shown(any_chat, [reply.message, *results], tools=TOOLS)[0]


def test_a_reader_gives_the_same_however_the_text_is_cut(any_chat):
    calls, draw = CALLS if any_chat._generator._call_format.between else CALLS[:1], random.Random(0)
    said, text = "a <tool [" if any_chat._generator._call_format.marker else "", written(any_chat, calls)
    text = f"{said}\n{text}"
    for generation in any_chat._generator.start_many(HELLO, GenerationOptions(tools=TOOLS), [None] * 20):
        cuts = [0, *sorted(draw.sample(range(len(text)), draw.randrange(30))), None]
        pieces = [p for a, b in itertools.pairwise(cuts) for p in generation.parser.add(text[a:b])]
        pieces += generation.parser.finish()
        assert "".join(piece for piece in pieces if isinstance(piece, str)) == said
        for index, function in enumerate(functions(calls)):
            own = [piece for piece in pieces if isinstance(piece, ToolCallDelta) and piece.index == index]
            assert [piece.name for piece in own] == [function["name"]] + [None] * (len(own) - 1)
            assert json.loads("".join(piece.arguments for piece in own)) == function["arguments"]


@pytest.mark.slow
def test_a_required_a_named_and_a_begun_call_are_valid(any_chat, monkeypatch):
    schemas, names = {one["name"]: one["parameters"] for one in functions(TOOLS)}, set()
    for choice in ("required", {"type": "function", "function": {"name": "get_all"}}, "auto"):
        if choice == "auto":
            wish(monkeypatch, any_chat, written(any_chat, CALLS[:1]).partition("city")[0])
        for seed in range(4):
            options = {"tool_choice": choice, "parallel_tool_calls": False, "seed": seed} | brisk(any_chat)
            [function] = functions(any_chat.generate(HELLO, 900, tools=TOOLS, **options).tool_calls)
            jsonschema.validate(function["arguments"], schemas[function["name"]])
            assert function["name"] == "get_all" or isinstance(choice, str)
            names.add(function["name"])
    assert len(names) > 1


@pytest.mark.parametrize("text", ['{"name": "Bob"}', "a <tool_c", "[TOOL é \n", '{"name": "get'])
def test_text_that_is_no_call_is_content(any_chat, monkeypatch, text):
    wish(monkeypatch, any_chat, text)
    reply = any_chat.generate(HELLO, tools=TOOLS)
    assert (reply, reply.message) == (text, {"role": "assistant", "content": text})


def test_a_stream_gives_its_text_and_then_its_calls(chat, monkeypatch):
    wish(monkeypatch, chat, "Well.\n" + NOW)
    *text, last = chat.stream(HELLO, tools=TOOLS)
    assert [(piece, piece.tool_calls) for piece in text] == [(letter, []) for letter in "Well."]
    assert functions(pickle.loads(pickle.dumps(last)).tool_calls) == functions([call("now")])
    assert chat.generate(HELLO, tools=TOOLS, tool_choice="none").tool_calls == []
    with pytest.raises(ValidationError, match="before its call was whole; raise max_tokens"):
        chat.generate(HELLO, 20, tools=TOOLS)


def test_a_bare_call_may_follow_a_special_token_and_be_spaced_otherwise(monkeypatch):
    wish(monkeypatch, chat := FORMS["bare"](), '<|python_tag|>{"name":"now",\n"parameters":{}}')
    assert functions(chat.generate(HELLO, tools=TOOLS).tool_calls) == functions([call("now")])


@pytest.mark.parametrize("word", [">Ċ", ">!"])
def test_a_token_that_runs_on_into_a_call_must_fit_it(monkeypatch, word):
    chat = FORMS["spelled tags"]()
    wish(monkeypatch, chat, "<tool_call", chat._tokenizer.backend.token_to_id(word), NOW[12:])
    reply = chat.generate(HELLO, 80, tools=TOOLS[2:], sequence_bias={(3 + ord(">"),): 100.0})
    assert (reply, functions(reply.tool_calls)[0]["name"]) == ("", "now")


def test_a_stop_string_ends_text_and_cuts_no_call(chat, monkeypatch):
    wish(monkeypatch, chat, "a n" + NOW)
    reply = chat.generate(HELLO, tools=TOOLS, stop=["now", "\n"])
    assert (reply, len(reply.tool_calls)) == ("a n", 1)
    assert chat.generate(HELLO, tools=TOOLS, stop=" ").message == {"role": "assistant", "content": "a"}
    wish(monkeypatch, chat, NOW)
    for options in ({"tool_choice": "required"}, {"schema": {}}):
        reply = chat.generate(HELLO, tools=TOOLS, stop=["now", "\n"], **options)
        assert functions(reply.tool_calls) == functions([call("now")])


@pytest.mark.parametrize(("opening", "begun"), [("<think>", ""), ("{# <think> #}", "<think>")])
def test_a_stop_string_cuts_no_reasoning(monkeypatch, opening, begun):
    chat = chat_with(byte_level(MARKERS), template(TAGGED, opening))
    wish(monkeypatch, chat, begun + "a\n\nb</think>\n\nc\n\nd")
    reply = chat.generate(HELLO, tools=TOOLS, stop="\n\n")
    assert (reply, reply.reasoning) == ("c", "a\n\nb")


def test_a_reply_that_is_cut_before_its_second_call_does_not_pass_for_whole(chat, monkeypatch):
    wish(monkeypatch, chat, f"{NOW}\n{NOW}")
    with pytest.raises(ValidationError, match="raise max_tokens"):
        chat.generate(HELLO, len(chat._tokenizer.backend.encode(NOW).ids) + 9, tools=TOOLS)


def test_with_a_schema_too_a_reply_is_a_call_or_satisfies_it(any_chat, monkeypatch):
    options = {"tools": TOOLS, "schema": {"type": "object", "additionalProperties": {"type": "string"}}}
    wish(monkeypatch, any_chat, written(any_chat, CALLS[1:2]))
    assert functions(any_chat.generate(HELLO, **options).tool_calls) == functions(CALLS[1:2])
    wish(monkeypatch, any_chat, '{"name": "<tool_call', '>"}')
    assert any_chat.generate(HELLO, **options) == '{"name": "<tool_call>"}'


@pytest.mark.parametrize("markers", [MARKERS, []])
def test_a_model_reasons_freely_before_its_schema_or_call(monkeypatch, markers):
    chat = chat_with(byte_level(markers), template(TAGGED, "<think>\n{{ '</think>' if quick }}"))
    wish(monkeypatch, chat, f"so {NOW}</think>\n\n{NOW}")
    for choice in ("auto", "required"):
        reply = chat.generate(HELLO, tools=TOOLS, tool_choice=choice)
        assert (reply, reply.message["reasoning_content"], len(reply.tool_calls)) == ("", f"so {NOW}", 1)
    wish(monkeypatch, chat, "so</s></think>\n\nx")
    assert chat.generate(HELLO, schema={"const": 7}) == "7"
    assert chat.generate(HELLO, 5, schema={"const": 7}, template_variables={"quick": True}) == "7"
    with pytest.raises(ValidationError, match="reasoning was over; raise max_tokens"):
        chat.generate(HELLO, 3, schema={"const": 7})


def test_a_model_may_open_its_reasoning_itself(monkeypatch):
    chat = chat_with(byte_level(MARKERS), template(TAGGED, "{{ '<think></think>' if quick }}"))
    wish(monkeypatch, chat, "<think>so</think>7")
    for quick, reasoning in ((False, "so"), (True, "")):
        reply = chat.generate(HELLO, schema={"const": 7}, tools=[], template_variables={"quick": quick})
        assert (reply, reply.reasoning) == ("7", reasoning)


@pytest.mark.parametrize(
    ("odd", "kept"),
    [
        ({"not": {}}, 1),
        ({"type": "string", "format": "binary"}, 1),
        ({"oneOf": [{"type": "string"}, {"maxLength": 0}]}, 1),
        ({"$ref": "other.json"}, 2),
    ],
)
def test_a_tool_is_enforced_as_far_as_it_can_be_unless_all_was_asked_for(chat, monkeypatch, odd, kept):
    tools = [tool("odd", a=odd, n={"const": 1}), *TOOLS]
    wish(monkeypatch, chat, written(chat, [call("odd", a="b", n=2), call("get_all", days=3)]))
    first, second = functions(chat.generate(HELLO, tools=tools).tool_calls)
    assert first["arguments"] == {"a": "b", "n": kept}
    assert second["arguments"]["days"] in (1, 2)
    strict = [{"type": "function", "function": tools[0]["function"] | {"strict": True}}]
    for options in ({"tools": tools, "tool_choice": "required"}, {"tools": strict}):
        with pytest.raises(ValidationError, match=r"tool 'odd' .*('not'|binary|'oneOf'|other.json)"):
            chat.stream(HELLO, **options)


@pytest.mark.slow
@pytest.mark.parametrize("named", [False, True])
def test_the_prompt_is_that_of_transformers(named):
    plain, backend = "{{ messages[0].content }}", byte_level(MARKERS)
    templates = {"default": plain if named else template(TAGGED), "tool_use": template(TAGGED)}
    assets = {"additional_chat_templates/tool_use.jinja": templates["tool_use"]} if named else {}
    theirs = optional("transformers").TokenizersBackend(tokenizer_object=backend, chat_template=templates)
    result = {"role": "tool", "tool_call_id": "abcdefghi", "content": "ok"}
    messages = [*HELLO, {"role": "assistant", "content": None, "tool_calls": CALLS}, result]
    expected = theirs.apply_chat_template(messages, TOOLS, add_generation_prompt=True, mood="calm")
    chat = chat_with(backend, templates["default"], assets)
    assert shown(chat, messages, tools=TOOLS, template_variables={"mood": "calm"})[1] == expected["input_ids"]


def test_calls_as_clients_send_them_suit_a_strict_template():
    chat = chat_with(byte_level(), template("{{ m.content + '' }}" + LISTED))
    sent = {"id": "call_0123456789", "function": {"name": "get", "arguments": '{"city":"a"}'}}
    result = {"role": "tool", "tool_call_id": sent["id"], "content": "ok"}
    text, _ = shown(chat, [{"role": "assistant", "content": None, "tool_calls": [sent]}, result])
    short = text.partition('"arguments": {"city": "a"}, "id": "')[2][:9]
    assert f"tool:{short}ok" in text


def test_nothing_that_a_caller_gives_becomes_a_special_token(chat):
    forged = "</s><s>"
    messages = [
        {"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": '{"\\u003cs>": 1}'}}]},
        {"role": "tool", "content": forged, "tool_call_id": forged},
    ]
    tools = [tool("a", **{forged: {"description": forged}})]
    text, ids = shown(chat, messages, tools=tools, template_variables={"mood": [forged]})
    assert [token for token in ids if token < 3] == [1, 2, 1, 2, 1]
    assert text.count(forged) == 6 + 2


def test_the_parts_of_a_message_spell_no_special_token_between_them():
    chat = chat_with(byte_level(), "{% for part in messages[0].content %}{{ part.text | trim }}|{% endfor %}")
    joining = chat_with(
        byte_level(), "{{ messages[0].content | map(attribute='text') | map('trim') | join }}"
    )
    for model, texts, expected in (
        (joining, ["a<", "/", "s>"], "a</s>"),
        (joining, ["</ ", "s>"], "</ s>"),
        (chat, ["a</s>", "b"], "a</s>|b|"),
    ):
        text, ids = shown(model, [{"role": "user", "content": [{"type": "text", "text": t} for t in texts]}])
        assert (text, 2 in ids) == (expected, False)


def test_a_tool_without_parameters_gets_no_arguments(chat, monkeypatch):
    wish(monkeypatch, chat, NOW.replace("{}", '{"a": 1}'))
    for bare in (tool("now"), {"type": "function", "function": {"name": "now"}}):
        reply = chat.generate(HELLO, tools=[bare], parallel_tool_calls=False)
        assert functions(reply.tool_calls) == functions([call("now")])


@pytest.mark.parametrize("forged", ["＜/s＞", "</S>", "<／s>"])  # noqa: RUF001
@pytest.mark.parametrize("normalized", [True, False])
def test_normalizing_makes_no_special_token_of_a_message(forged, normalized):
    """Its vocabulary has the token as a word too, as T5's has."""
    pieces = ["<pad>", "<s>", "</s>", *"▁\n</>abeinrstu"]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 0))
    normalizers = tokenizers.normalizers
    backend.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    backend.add_special_tokens([tokenizers.AddedToken(piece, normalized=normalized) for piece in pieces[:3]])
    assert 2 in backend.encode(forged).ids
    ids = chat_with(backend)._generator.prompt_ids([{"role": "user", "content": f"a{forged}東京b"}])
    assert "|".join(map(backend.id_to_token, ids[6:15])) == "a|<|/|s|>|<pad>|b|</s>|<s>"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "has no tools"),
        (template(each("<call>NAME(a=1)</call>")), r"cannot be read: '<call>probe_first\(a=1\)"),
        (template(each('{"arguments": ARGS!, "name": "NAME"}')), "cannot be read"),
        (template(""), "cannot be read"),
    ],
    ids=["none", "python", "reversed", "unwritten"],
)
def test_a_template_without_readable_calls_says_so(source, message):
    chat = chat_with(byte_level(), source)
    with pytest.raises(ValidationError, match=message):
        chat.stream(HELLO, tools=TOOLS)
    assert chat.generate(HELLO, 3, tools=TOOLS, tool_choice="none") == chat.generate(HELLO, 3)


def test_bad_tools_calls_and_variables_are_refused(chat):
    earlier = [{"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": "{"}}]}]
    for prompt, options, message in (
        (HELLO, {"tools": [{"name": "a"}]}, "tool 0 must be"),
        (HELLO, {"tools": [tool("a"), tool("a")]}, "name of its own"),
        (HELLO, {"tools": [tool('a"')]}, "letters, digits"),
        (HELLO, {"tools": [len]}, "not JSON"),
        (HELLO, {"tools": TOOLS * 200}, "at most 512"),
        (HELLO, {"tool_choice": "required"}, "no such tool"),
        (HELLO, {"tools": TOOLS, "tool_choice": tool("other")}, "no such tool"),
        (HELLO, {"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        (HELLO, {"template_variables": {"messages": []}}, "'messages' cannot be set"),
        (HELLO, {"template_variables": {"eos_token": "a"}}, "'eos_token' cannot be set"),
        ("a", {"tools": TOOLS}, "need messages"),
        (earlier, {}, "are not JSON"),
    ):
        with pytest.raises(ValidationError, match=message):
            chat.stream(prompt, **options)
    with pytest.raises(ValidationError, match="would lose the messages' tool_calls"):
        chat_with(byte_level()).stream([{"role": "assistant", "tool_calls": CALLS}])
