"""Requests that ask for much memory, and what a real worker's peak is under them."""

import functools
import json
import resource
import shutil

import numpy as np
import pytest

import fbmodel
from fbmodel.interop.protobuf import sized_field
from tests.serving.models import BUILT, X, save_onnx_text, save_scaling, turns
from tests.serving.server.running import as_json, running, utils
from tests.support import optional

grpc = optional("grpc")

MB = 1 << 20
both_protocols = pytest.mark.parametrize("protocol", ["http", "grpc"])
MODELS = {
    "filling": """(int64[1] n) => (float[1] y) {
        a = ConstantOfShape <value = float[1] {1}> (n)
        y = ReduceMax(a)
    }""",
    "wide": "(int64[1] n) => (float[k] y) { y = ConstantOfShape <value = float[1] {0.1}> (n) }",
    "tokens": "(int64[n, m] input_ids) => (int64[n, m] y) { y = Neg(input_ids) }",
    "words": "(string[n] x) => (string[n] y) { y = Identity(x) }",
}


@pytest.fixture
def folder(tmp_path):
    for name, text in MODELS.items():
        save_onnx_text(tmp_path / f"{name}.fbm", f"{name} {text}")
    for name, path in BUILT.items():
        shutil.copy(path, tmp_path / f"{name}.fbm")
    save_scaling(tmp_path / "double.fbm", 2)
    return tmp_path


def refusal(server, protocol, name, arrays):
    """Its status and message, once the server has shown that it still answers."""
    with pytest.raises(utils.InferenceServerException) as caught:
        server.infer(protocol, name, arrays)
    assert server.infer(protocol, "double", X).as_numpy("y")[0, 0] == 2
    codes = {"StatusCode.RESOURCE_EXHAUSTED": "413", "StatusCode.UNAVAILABLE": "503"}
    return f"{codes.get(caught.value.status(), caught.value.status())} {caught.value.message()}"


def peak_after_a_start(server, name):
    assert server.infer("grpc", "double", X).as_numpy("y").all()
    assert server.request(f"/v2/models/{name}/ready")[0] == 200
    return server.memory("VmHWM")


@pytest.mark.slow
@both_protocols
def test_many_long_rows_run_in_parts(folder, protocol):
    single = fbmodel.load(folder / "embedder.fbm").graph_compile(threads=1)
    ids = np.random.default_rng(0).integers(3, 90, (9000, 32))
    arrays = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    with running(folder, "--threads", "1") as server:
        before = peak_after_a_start(server, "embedder")
        rows = server.infer(protocol, "embedder", arrays).as_numpy(single.outputs[0].name)
        assert server.memory("VmHWM") - before < 40 * MB
    [expected] = single.run({name: array[::173] for name, array in arrays.items()}).values()
    np.testing.assert_allclose(rows[::173], expected, rtol=0, atol=1e-5, strict=True)


@both_protocols
def test_tokens_that_cannot_be_parted_are_refused_before_they_run(folder, protocol):
    row = dict.fromkeys(("input_ids", "attention_mask"), np.ones((1, 200_000), np.int64))
    with running(folder) as server:
        for name, arrays in (("embedder", row), ("tokens", {"input_ids": np.ones((400, 512), np.int64)})):
            answer = refusal(server, protocol, name, arrays)
            assert (answer[:3], "--max-run-tokens" in answer) == ("413", True)
            assert server.metric("queue_wait_seconds_count", model=name) == 0


@both_protocols
def test_a_run_cannot_pass_the_working_memory(folder, protocol):
    with running(folder, "--working-memory", "160MiB") as server:
        before = peak_after_a_start(server, "filling")
        answer = refusal(server, protocol, "filling", turns(100 * MB))
        assert (answer[:3], "--working-memory" in answer) == ("503", True)
        assert server.memory("VmHWM") - before < 20 * MB
        assert server.metric("requests_total", model="filling", outcome="failed") == 1
        # The second fits only once the memory of the first has been given back.
        for count in (15 * MB, 30 * MB):
            assert server.infer(protocol, "filling", turns(count)).as_numpy("y") == 1


@pytest.mark.slow
def test_a_tuned_model_is_held_to_the_working_memory_too(folder):
    model = fbmodel.load(folder / "filling.fbm").model
    fbmodel.save(model, folder / "tuned.fbm", metadata={"adapter": "legal"})
    with running(folder, "--working-memory", "160MiB") as server:
        assert server.infer("http", "tuned", turns(MB)).as_numpy("y") == 1
        answer = refusal(server, "http", "tuned", turns(100 * MB))
        assert (answer[:3], "--working-memory" in answer) == ("503", True)


def test_tokens_are_counted_over_the_rows_that_they_would_be_broadcast_to(folder):
    names = [value.name for value in fbmodel.load(folder / "embedder.fbm").graph.inputs]
    arrays = {name: np.ones((1 if name == "input_ids" else 5000, 8), np.int64) for name in names}
    with running(folder) as server:
        assert refusal(server, "grpc", "embedder", arrays).startswith("413 input_ids has 40,000 tokens")


def test_by_default_a_run_may_not_take_most_of_the_machine(folder):
    with running(folder) as server:
        # So that a failure of this test cannot take the machine's memory.
        [worker], psutil = server.workers(), optional("psutil")
        resource.prlimit(worker, resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        answer = refusal(server, "http", "filling", turns(psutil.virtual_memory().total // 4))
    share = int(answer.partition("of the ")[2].split()[0].replace(",", ""))
    assert (answer[:3], share <= psutil.virtual_memory().total // 2) == ("503", True)


def test_memory_that_the_system_refuses_is_no_fault_of_the_request(folder):
    capped = functools.partial(resource.setrlimit, resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    with running(folder, "--working-memory", "1000GB", "--threads", "1", preexec_fn=capped) as server:
        assert refusal(server, "http", "filling", turns(1 << 30)).startswith("503 out of memory")


def test_an_answer_is_limited_in_the_form_that_it_is_sent_in(folder):
    with running(folder, "--max-response-size", "1MiB") as server:
        for protocol in ("http", "grpc"):
            assert refusal(server, protocol, "wide", turns(MB)).startswith("413 the answer would be larger")
            assert server.infer(protocol, "wide", turns(MB // 5)).as_numpy("y").size == MB // 5
        assert server.request("/v2/models/wide/infer", as_json(turns(MB // 5)))[0] == 413
        assert server.request("/v1/embeddings", {"model": "embedder", "input": ["a"] * 16000})[0] == 413


def test_choices_cannot_multiply_a_prompt_without_bound(folder):
    asked = {"model": "chat", "prompt": ["a b c d e f"] * 8, "n": 128, "echo": True, "max_tokens": 0}
    with running(folder, "--max-response-size", "1kB") as server:
        assert server.request("/v1/completions", asked | {"n": 1})[0] == 200
        assert server.request("/v1/completions", asked)[0] == 413


@pytest.mark.slow
def test_a_stream_ends_only_when_too_much_of_it_is_unsent(folder):
    asked = {"model": "chat", "prompt": "a", "stream": True}
    with running(folder, "--max-response-size", "100") as server:
        assert server.request("/v1/completions", asked)[0] == 413
    with running(folder, "--max-response-size", "100kB") as server:
        _, events = server.exchange("/v1/completions", asked | {"n": 128, "max_tokens": 8, "temperature": 0})
    assert (len(events) > 100_000, '"error"' in events) == (True, False)


@pytest.mark.parametrize(
    "message",
    [
        lambda: sized_field(5, b"") * (12 * MB),
        lambda: sized_field(5, sized_field(5, sized_field(3, bytes(24 * MB)))),
        lambda: sized_field(5, sized_field(5, sized_field(8, b"") * (12 * MB))),
    ],
    ids=["inputs", "integers", "strings"],
)
@pytest.mark.slow
def test_a_grpc_message_that_would_swell_is_not_parsed(folder, message):
    with running(folder) as server, server.client("grpc") as client:
        before = peak_after_a_start(server, "double")
        with pytest.raises(grpc.RpcError, match=r"(?s)RESOURCE_EXHAUSTED.*so many values"):
            client._channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(message())
        assert server.memory("VmHWM") - before < 120 * MB


@pytest.mark.parametrize("content", ["special", "emoji"])
def test_a_huge_prompt_is_refused_before_it_is_all_tokenized(folder, content):
    model = fbmodel.load(BUILT["chat"]).model
    text = (
        json.loads(bytes(model.assets["tokenizer.json"]))["added_tokens"][0]["content"]
        if content == "special"
        else "😀"
    )
    model.metadata["text.max_length"] = 32768
    fbmodel.save(model, folder / "long.fbm")
    asked = {"model": "long", "max_tokens": 1, "messages": [{"role": "user", "content": "a"}]}
    with running(folder) as server:
        assert server.request("/v1/chat/completions", asked)[0] == 200
        before, asked["messages"][0]["content"] = server.memory("VmHWM"), text * MB
        status, answer = server.request("/v1/chat/completions", asked)
        assert (status, "shorten it" in answer["error"]["message"]) == (400, True)
        assert server.memory("VmHWM") - before < 150 * MB


def test_a_compressed_grpc_message_is_inflated_only_to_the_limit(folder):
    with running(folder, "--max-request-size", "1MB") as server:
        before = peak_after_a_start(server, "double")
        with pytest.raises(utils.InferenceServerException, match="RESOURCE_EXHAUSTED"):
            server.infer("grpc", "double", {"x": np.zeros(20 * MB, np.float32)}, compression_algorithm="gzip")
        assert server.memory("VmHWM") - before < 20 * MB


@pytest.mark.parametrize(("shape", "status"), [(4 * MB, 413), (1, 400)])
def test_millions_of_short_strings_are_not_decoded(folder, shape, status):
    data = b"\2\0\0\0ab" * (4 * MB)
    tensor = {
        "name": "x",
        "datatype": "BYTES",
        "shape": [shape],
        "parameters": {"binary_data_size": len(data)},
    }
    head = json.dumps({"inputs": [tensor]}).encode()
    with running(folder) as server:
        before, length = peak_after_a_start(server, "words"), {"Inference-Header-Content-Length": len(head)}
        assert server.exchange("/v2/models/words/infer", head + data, length)[0].status == status
        assert server.memory("VmHWM") - before < 3 * len(data)
