"""The stock `openai` client, against what `TextModel` gives in this process."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fbmodel
from fbmodel.text import TextModel
from fbmodel.text.decoding import DecodingState
from tests.serving.models import BUILT, save_scaling
from tests.serving.server.running import eventually, running
from tests.support import optional

openai = optional("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # Of plain completions.

HELLO = [{"role": "user", "content": "Hello"}]
TEXTS = ["Hello there", "größe", "x" * 400, ""]
END, LETTER_A = 2, 67


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, path in BUILT.items():
        shutil.copy(path, folder / f"{name}.fbm")
    save_scaling(folder / "double.fbm", 2)
    (folder / "damaged.fbm").write_bytes(b"no model")
    with running(folder, "--max-texts", "300") as server:
        yield server


@pytest.fixture
def client(server):
    transport = openai.DefaultHttpxClient(trust_env=False)
    url = f"http://{server.addresses['http']}/v1"
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=transport) as client:
        yield client


@pytest.fixture(scope="module")
def local():
    return {name: TextModel(path, threads=1) for name, path in BUILT.items()}


def chat(client, **options):
    return client.chat.completions.create(**{"model": "chat", "messages": HELLO, "temperature": 0} | options)


def test_the_text_models_are_listed(client):
    assert [model.id for model in client.models.list()] == ["chat", "embedder", "ranker"]
    openai.types.Model.model_validate(client.models.retrieve("chat").to_dict())
    with pytest.raises(openai.NotFoundError) as caught:
        client.models.retrieve("double")
    assert caught.value.code == "model_not_found"


@pytest.mark.parametrize(
    "options", [{}, {"encoding_format": "float"}, {"extra_body": {"prompt_name": "document"}}]
)
def test_embeddings(client, local, options):
    answer = client.embeddings.create(model="embedder", input=TEXTS, **options)
    expected = local["embedder"].embed(TEXTS, **options.get("extra_body", {}))
    np.testing.assert_allclose([item.embedding for item in answer.data], expected, rtol=0, atol=1e-5)
    assert [item.index for item in answer.data] == [0, 1, 2, 3]
    prompt = "" if "extra_body" in options else "q: "
    tokens = sum(map(len, local["embedder"]._tokenizer.batch([prompt + text for text in TEXTS])))
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (tokens, tokens)


def test_batched_embeddings_equal_single_ones(server, client, local):
    texts = [f"text {'x' * (number % 40)} {number}" for number in range(128)]

    def embed(text):
        return client.embeddings.create(model="embedder", input=text).data[0].embedding

    def has_batched():
        with ThreadPoolExecutor(16) as pool:
            bulk = [pool.submit(client.embeddings.create, model="embedder", input=texts) for _ in range(4)]
            np.testing.assert_allclose(list(pool.map(embed, texts)), expected, rtol=0, atol=1e-5)
        np.testing.assert_allclose([e.embedding for e in bulk[0].result().data], expected, rtol=0, atol=1e-5)
        return server.metric("batch_size_sum", model="embedder") > server.metric(
            "batch_size_count", model="embedder"
        )

    expected = [local["embedder"].embed(text) for text in texts]
    eventually(has_batched)


def test_rerank(server, local):
    documents = ["one", {"text": "another"}, "and a third"]
    scores = local["ranker"].rerank("which?", ["one", "another", "and a third"])
    asked = {
        "model": "ranker",
        "query": "which?",
        "documents": documents,
        "top_n": 2,
        "return_documents": True,
    }
    status, answer = server.request("/v1/rerank", asked)
    best = np.argsort(-scores)[:2]
    assert (status, [result["index"] for result in answer["results"]]) == (200, best.tolist())
    np.testing.assert_allclose([r["relevance_score"] for r in answer["results"]], scores[best], atol=1e-5)
    assert answer["results"][0]["document"]["text"] == ["one", "another", "and a third"][best[0]]


def test_chat_whole_and_streamed(client, local):
    expected, prompt_tokens = (
        local["chat"].generate(HELLO, 12),
        len(local["chat"]._generator.prompt_ids(HELLO)),
    )
    whole = chat(client, max_completion_tokens=12, extra_body={"cache_salt": "whole"})
    type(whole).model_validate(whole.to_dict())
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected, "length")
    assert whole.usage.to_dict() == {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": 12,
        "total_tokens": prompt_tokens + 12,
        "prompt_tokens_details": {"cached_tokens": 0},
    }
    *chunks, last = chat(
        client,
        max_tokens=12,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"cache_salt": "streamed"},
    )
    for chunk in chunks:
        type(chunk).model_validate(chunk.to_dict())
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert len(chunks) > 6
    assert (chunks[0].choices[0].delta.role, last.choices, last.usage) == ("assistant", [], whole.usage)
    with client.chat.completions.stream(model="chat", messages=HELLO, temperature=0, max_tokens=12) as stream:
        assert [event.content for event in stream if event.type == "content.done"] == [expected]


def test_a_reply_can_be_sent_back_and_content_may_be_in_parts(client, local):
    reply = chat(client, max_tokens=4).choices[0].message
    more = {"role": "user", "content": [{"type": "text", "text": "More"}]}
    plain = [*HELLO, {"role": "assistant", "content": reply.content}, {"role": "user", "content": "More"}]
    for form in (reply, reply.model_dump() | {"parsed": None}):
        answer = chat(client, messages=[*HELLO, form, more], max_tokens=4)
        assert answer.choices[0].message.content == local["chat"].generate(plain, 4)


def test_finish_reasons(client, local):
    text = local["chat"].generate(HELLO, 12)
    stopped = chat(client, max_tokens=12, stop=text[-1]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (text[: text.index(text[-1])], "stop")
    ended = chat(client, logit_bias={END: 100}).choices[0]
    assert (ended.message.content, ended.finish_reason) == ("", "stop")
    unlimited = chat(client, logit_bias={END: -100})
    assert (unlimited.usage.total_tokens, unlimited.choices[0].finish_reason) == (600, "length")


def test_completions(client, local):
    asked = {"model": "chat", "prompt": ["Once", "Twice"], "temperature": 0, "n": 2, "echo": True}
    answer = client.completions.create(**asked)
    type(answer).model_validate(answer.to_dict())
    expected = [prompt + local["chat"].generate(prompt, 16) for prompt in ("Once", "Once", "Twice", "Twice")]
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(expected))
    assert answer.usage.prompt_tokens == sum(
        len(local["chat"]._generator.prompt_ids(p)) for p in asked["prompt"]
    )
    streamed = [""] * 4
    for chunk in client.completions.create(**asked, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected


def test_a_completion_is_as_long_and_as_random_as_its_checkpoint_says(server, client):
    model = fbmodel.load(BUILT["chat"]).model
    model.assets["generation_config.json"] = b'{"max_length": 34, "do_sample": false, "temperature": 5}'
    fbmodel.save(model, server.folder / "limited.fbm")
    answer = client.completions.create(model="limited", prompt="Once")
    (server.folder / "limited.fbm").unlink()
    greedy = TextModel(model, threads=1).generate("Once", 30, temperature=0)
    assert (answer.usage.total_tokens, answer.choices[0].text) == (34, greedy)


def test_sampling_parameters_are_honoured(client, local):
    def text(**options):
        return [choice.message.content for choice in chat(client, max_tokens=20, **options).choices]

    first, second = text(temperature=1.5, top_p=0.9, seed=7, n=2)
    assert first == local["chat"].generate(HELLO, 20, 1.5, top_p=0.9, seed=7) != second
    assert text(temperature=None, seed=7) == text() != text(temperature=1, seed=7)
    assert text(temperature=2, extra_body={"top_k": 1}) == text()
    letter = local["chat"]._tokenizer.backend.decode([LETTER_A])
    assert text(logit_bias={LETTER_A: 100}) == [letter * 20]
    [often], [once] = (
        text(logit_bias={LETTER_A: 12}, **{penalty: 2})
        for penalty in ("presence_penalty", "frequency_penalty")
    )
    assert 1 < once.count(letter) < often.count(letter) == 20


@pytest.mark.parametrize(
    ("options", "parameter"),
    [
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_object", "schema": {"type": "colour"}}}, "response_format"),
        ({"response_format": {"type": "json_object"}, "extra_body": {"ignore_eos": True}}, "ignore_eos"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"extra_body": {"mirostat": 2}}, "mirostat"),
        ({"temperature": -1}, "temperature"),
        ({"stop": [""]}, "stop"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "messages"),
        ({"messages": [{"role": "user", "content": "word " * 1000}]}, "messages"),
        ({"max_tokens": 3, "max_completion_tokens": 4}, "max_tokens"),
        ({"logit_bias": {10**6: 1}}, "logit_bias"),
        ({"model": "embedder"}, "model"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_what_cannot_be_honoured_is_refused(client, options, parameter, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(client, stream=stream, **options)
    assert (caught.value.param, caught.value.type) == (parameter, "invalid_request_error")


def test_a_parameter_that_asks_for_nothing_is_accepted(client):
    plain = {"logprobs": False, "tools": [], "response_format": {"type": "text"}, "audio": None, "user": "u"}
    assert chat(client, max_tokens=1, **plain).usage.completion_tokens == 1
    harmless = {"metadata": {"a": "b"}, "prompt_cache_key": "k", "safety_identifier": "s", "store": True}
    part = {"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}
    harmless |= {"messages": [{"role": "user", "content": [part]}], "tool_choice": "auto"}
    answer = chat(client, max_tokens=8, stream_options={"include_obfuscation": False}, **harmless)
    assert answer.choices == chat(client, max_tokens=8).choices


def test_the_parameters_of_other_servers_are_honoured(client, local):
    def text(**options):
        return (
            chat(client, max_tokens=20, temperature=2, seed=3, extra_body=options).choices[0].message.content
        )

    for options in ({"min_p": 0.5}, {"typical_p": 0.3}, {"repetition_penalty": 3}, {"top_k": -1}):
        own = {name: max(value, 0) for name, value in options.items()}
        assert text(**options) == local["chat"].generate(HELLO, 20, 2, seed=3, **own) != text()

    def made(bias, **options):
        return chat(client, logit_bias=bias, extra_body={"max_tokens": 9} | options).usage.completion_tokens

    assert (made({END: 100}), made({END: 100}, min_tokens=4), made({END: 100}, ignore_eos=True)) == (0, 4, 9)
    assert (
        made({LETTER_A: 100}, stop_token_ids=[LETTER_A]) == made({END: 100}, stop_token_ids=[LETTER_A]) == 0
    )
    endless = client.completions.create(model="chat", prompt="a" * 570, max_tokens=-1, logit_bias={END: -100})
    assert endless.usage.total_tokens == 600


def test_a_prompt_is_remembered_only_for_its_own_key_and_salt(client):
    def cached(key, salt=None):
        usage = chat(
            client.with_options(api_key=key), max_tokens=1, n=3, extra_body={"cache_salt": salt}
        ).usage
        return usage.prompt_tokens_details.cached_tokens / (usage.prompt_tokens - 1)

    callers = [("one",), ("two",), ("one", "salt"), ("two", "salt"), ("onesalt",)]
    assert [cached(*caller) for caller in callers * 2] == [0] * 5 + [1] * 5


def test_log_probabilities_are_those_of_the_model(client, local):
    generator = local["chat"]._generator
    ids = generator.prompt_ids("Once")
    ids += generator.tokens(ids, 6)
    logits = [
        DecodingState(generator._decoder, {}, in_place=True).step(np.array([ids[:n]]))[0]
        for n in range(len(ids) - 6, len(ids))
    ]
    expected = [np.sort(row - np.logaddexp.reduce(row))[::-1][:3] for row in logits]
    asked = {"model": "chat", "prompt": "Once", "max_tokens": 6, "temperature": 0, "logprobs": 3}
    [whole] = client.completions.create(**asked).choices
    tops = [sorted(top.values(), reverse=True)[:3] for top in whole.logprobs.top_logprobs]
    np.testing.assert_allclose(tops, expected, atol=1e-4)
    chosen = [(row - np.logaddexp.reduce(row))[token] for row, token in zip(logits, ids[-6:], strict=True)]
    np.testing.assert_allclose(whole.logprobs.token_logprobs, chosen, atol=1e-4)
    assert (whole.logprobs.tokens, whole.logprobs.text_offset) == (list(whole.text), list(range(4, 10)))
    chunks = [chunk.choices[0].logprobs for chunk in client.completions.create(**asked, stream=True)]
    assert [(c.tokens, c.text_offset) for c in chunks if c] == [
        ([t], [n]) for n, t in enumerate(whole.text, 4)
    ]
    with pytest.raises(openai.BadRequestError, match="echo or logprobs"):
        client.completions.create(**asked, echo=True)


def test_a_chat_has_log_probabilities_whole_and_streamed(client):
    asked = {"max_tokens": 8, "logprobs": True, "top_logprobs": 2, "n": 2, "seed": 1, "temperature": 1}
    whole = chat(client, **asked)
    type(whole).model_validate(whole.to_dict())
    with client.chat.completions.stream(model="chat", messages=HELLO, **asked) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for one, other in zip(whole.choices, streamed.choices, strict=True):
        ours, theirs = one.logprobs.content, other.logprobs.content
        assert bytes(byte for entry in ours for byte in entry.bytes).decode() == one.message.content
        assert [(e.token, len(e.top_logprobs)) for e in theirs] == [(e.token, 2) for e in ours]
        np.testing.assert_allclose([e.logprob for e in theirs], [e.logprob for e in ours], atol=1e-4)


@pytest.mark.slow
def test_many_choices_run_together_and_keep_their_order(client, local):
    asked = {
        "model": "chat",
        "prompt": ["Once", "Twice"],
        "n": 40,
        "seed": 5,
        "temperature": 2,
        "max_tokens": 3,
    }
    expected = [local["chat"].generate(p, 3, 2, seed=5 + n) for p in asked["prompt"] for n in range(40)]
    answer = client.completions.create(**asked)
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(expected))
    assert answer.usage.prompt_tokens == sum(
        len(local["chat"]._generator.prompt_ids(p)) for p in asked["prompt"]
    )
    order = [
        chunk.choices[0].index
        for chunk in chat(client, n=2, max_tokens=300, logit_bias={END: -100}, stream=True)
    ]
    assert order[2:] != sorted(order[2:])


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"input": [[1, 2]]}, "BadRequestError", "send text"),
        ({"input": []}, "BadRequestError", "empty"),
        ({"input": ["a"] * 301}, "BadRequestError", "--max-texts"),
        ({"dimensions": 3}, "BadRequestError", "dimensions"),
        ({"extra_body": {"prompt_name": "nope"}}, "BadRequestError", "no prompt 'nope'"),
        ({"model": "chat"}, "BadRequestError", "/v1/chat/completions"),
        ({"model": "double"}, "NotFoundError", "takes only tensors"),
        ({"model": "../nope"}, "NotFoundError", "does not exist"),
        ({"model": "damaged"}, "InternalServerError", "is not ready"),
    ],
)
def test_a_bad_request_for_embeddings_names_its_cause(client, options, error, cause):
    with pytest.raises(getattr(openai, error), match=cause):
        client.embeddings.create(**{"model": "embedder", "input": "a"} | options)


def test_a_stream_ends_with_its_client_or_its_deadline(server, client):
    endless = {
        "model": "chat",
        "prompt": ["a"] * 300,
        "max_tokens": 590,
        "logit_bias": {END: -100},
        "stream": True,
    }
    with client.completions.create(**endless) as stream:
        next(iter(stream))
    eventually(lambda: server.metric("requests_total", model="chat", outcome="cancelled") == 1)
    eventually(lambda: not server.is_computing())
    stream = client.completions.create(**endless, extra_headers={"Request-Timeout": "2"})
    with pytest.raises(openai.APIError, match="deadline"):
        list(stream)
    eventually(lambda: not server.is_computing())


@pytest.mark.slow
def test_a_streamed_response_raises_the_error_that_ends_it(server, client):
    model = fbmodel.load(BUILT["chat"]).model
    # After two letters, no token is left.
    others = [token for token in range(259) if token != LETTER_A]
    stuck = {"suppress_tokens": others, "bad_words_ids": [[LETTER_A] * 3]}
    model.assets["generation_config.json"] = json.dumps(stuck).encode()
    fbmodel.save(model, server.folder / "stuck.fbm")
    stream = client.responses.create(model="stuck", input="Hello", stream=True, extra_body={"min_tokens": 9})
    (server.folder / "stuck.fbm").unlink()
    with pytest.raises(openai.APIError, match="no finite score"):
        list(stream)


def test_a_replaced_text_model_answers_with_its_new_settings(server, client, local):
    model = fbmodel.load(BUILT["embedder"]).model
    for default in ("query", "document"):
        model.metadata["text.default_prompt"] = default
        fbmodel.save(model, server.folder / "changing.fbm")
        answer = client.embeddings.create(model="changing", input="a").data[0].embedding
        np.testing.assert_allclose(answer, local["embedder"].embed("a", prompt_name=default), atol=1e-5)
    (server.folder / "changing.fbm").unlink()
