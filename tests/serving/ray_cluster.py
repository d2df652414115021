"""What test_ray_serve.py runs against one cluster, in a network that has only loopback."""

import http.client
import json
import os
import socket
import sys
import time
from pathlib import Path

import numpy as np
import openai
import pytest
import ray
from ray import serve

from fbmodel import LimitError
from fbmodel.serving import ray_deployment
from fbmodel.speech import SpeechModel
from fbmodel.text import TextModel
from tests.serving.models import ENDLESS, X, factor_of, save_scaling, turns
from tests.serving.tasks import CONTEXT, recording

PORT, KEY, LARGEST = 8000, "right-key", 1 << 20
KEYED = {"Authorization": f"Bearer {KEY}"}


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def processes_that_map(path):
    count = 0
    for maps in Path("/proc").glob("[0-9]*/maps"):
        try:
            count += str(path) in maps.read_text()
        except OSError:  # It has ended.
            continue
    return count


def sent(path, body=None, headers=KEYED):
    connection = http.client.HTTPConnection("127.0.0.1", PORT, timeout=60)
    content = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, content, headers)
    return connection


def answer(path, body=None, headers=KEYED):
    response = sent(path, body, headers).getresponse()
    return response.status, response.read().decode()


def tensor(name, array):
    datatype = {"float32": "FP32", "int64": "INT64"}[array.dtype.name]
    return {"inputs": [{"name": name, "shape": array.shape, "datatype": datatype, "data": array.tolist()}]}


def ask(handle, name, inputs=X):
    return handle.options(multiplexed_model_id=name).remote(inputs)


def check_handle(handle, folder):
    assert [factor_of(r.result()) for r in [ask(handle, name) for name in "abcd" * 4]] == [1, 2, 3, 4] * 4
    save_scaling(folder / "a.fbm", 9)
    assert factor_of(ask(handle, "a").result()) == 9
    with pytest.raises(KeyError, match="no model named 'missing'"):
        ask(handle, "missing").result()
    with pytest.raises(ValueError, match="multiplexed_model_id"):
        ask(handle, "").result()


def check_busy_model(handle, folder):
    """It has more calls than Ray's usual places, and none is refused. Both replicas take them."""
    ask(handle, "loop", turns(1)).result()
    time.sleep(0.5)  # Until the router has heard which one has it.
    stuck = [ask(handle, "loop", turns(ENDLESS)) for _ in range(140)]

    def has_spread():
        stuck.append(ask(handle, "loop", turns(ENDLESS)))
        return processes_that_map(folder / "loop.fbm") == 2

    eventually(has_spread)
    last = ask(handle, "loop", turns(7))
    assert factor_of(ask(handle, "b").result(timeout_s=60)) == 2
    assert answer("/ai/v2/health/live")[0] == 200
    for reply in stuck:
        reply.cancel()
    assert last.result(timeout_s=60)["y"].tolist() == [7]


def check_routes(folder):
    def both_share_one_prepared_copy():
        outputs = json.loads(answer("/ai/v2/models/b/infer", tensor("x", X["x"]))[1])["outputs"]
        assert {output["name"]: output["data"][0] for output in outputs} == {"y": 2, "z": -4}
        return processes_that_map(os.environ["FBMODEL_CACHE_DIR"]) == 2

    eventually(both_share_one_prepared_copy)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{PORT}/ai/v1", api_key=KEY, max_retries=0)
    assert {model.id for model in client.models.list()} == {"chat", "embedder", "entities", "speech"}
    messages = [{"role": "user", "content": "Hello"}]
    asked = {"model": "chat", "messages": messages, "max_tokens": 12, "temperature": 0}
    expected = TextModel(folder / "chat.fbm", 1).generate(messages, 12, 0)
    assert client.chat.completions.create(**asked).choices[0].message.content == expected != ""
    chunks = client.chat.completions.create(**asked, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected

    # Both the request and the answer are large enough to go in pieces.
    texts = [f"{number} {CONTEXT}" for number in range(1500)]
    rows = [row.embedding for row in client.embeddings.create(model="embedder", input=texts).data]
    np.testing.assert_allclose(rows, TextModel(folder / "embedder.fbm", 1).embed(texts), atol=1e-5)
    heard = client.audio.transcriptions.create(model="speech", file=("a.wav", sound := recording(2)))
    assert heard.text == SpeechModel(folder / "speech.fbm", 1).transcribe(sound).strip()
    found = json.loads(answer("/ai/v1/run", {"model": "entities", "texts": [CONTEXT]})[1])["entities"][0]
    [ours] = TextModel(folder / "entities.fbm", 1).entities(CONTEXT)
    assert [entity["start"] for entity in found] == [entity.start for entity in ours] != []

    with pytest.raises(openai.NotFoundError, check=lambda error: error.code == "model_not_found"):
        client.embeddings.create(model="missing", input="a")
    with pytest.raises(openai.AuthenticationError, check=lambda error: error.code == "invalid_api_key"):
        client.with_options(api_key="wrong").models.list()


def check_guards(folder):
    paths = "/ai/v2/health/ready", "/ai/v2/models", "/ai/metrics"
    assert [answer(path, headers={})[0] for path in paths] == [200, 401, 401]
    for header, value, status in (
        ("Host", "evil.example", 403),
        ("Origin", "https://evil.example", 403),
        ("Host", "ours.example", 200),
    ):
        assert answer("/ai/v2/models", headers=KEYED | {header: value})[0] == status
    assert answer("/ai/v1/run", b"", KEYED | {"Content-Length": str(LARGEST + 1)})[0] == 413
    assert answer("/ai/v1/run", iter([b" " * (LARGEST + 1)]))[0] == 413

    # With this header, Ray itself lets a request run on when its client has left.
    headers = KEYED | {"x-request-disconnect-disabled": "?1"}
    for name, its_headers in (("left", KEYED), ("gone", headers)):
        leaving = sent(f"/ai/v2/models/{name}/infer", tensor("n", turns(ENDLESS)["n"]), its_headers)
        eventually(lambda name=name: processes_that_map(folder / f"{name}.fbm"))
        leaving.close()
        eventually(lambda name=name: f'model="{name}",outcome="cancelled"' in answer("/ai/metrics")[1])


def check_limits(handle):
    status, text = answer("/plain/v2/models", headers={"serve_multiplexed_model_id": "b"})
    assert (status, "http=True" in text) == (404, True)
    ask(handle, "loop", turns(1)).result()
    stuck, timed_out = [ask(handle, "loop", turns(ENDLESS)) for _ in range(4)], []
    assert factor_of(ask(handle, "b").result()) == 2
    for reply in stuck:
        with pytest.raises((TimeoutError, serve.exceptions.BackPressureError)) as raised:
            reply.result()
        timed_out.append(isinstance(raised.value, TimeoutError))
    assert sorted(timed_out) == [False, True, True, True]
    assert ask(handle, "loop", turns(7)).result()["y"].tolist() == [7]
    for count, error in ((1 << 20, LimitError), (1 << 26, MemoryError)):
        with pytest.raises(error):
            ask(handle, "wide", turns(count)).result()


def main(folder, scratch):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    ray.init(
        address="local",
        num_cpus=2,
        include_dashboard=False,
        object_store_memory=80 << 20,
        _node_ip_address="127.0.0.1",
        _temp_dir=scratch,
    )
    serve.start(http_options={"host": "127.0.0.1", "port": PORT})
    # Only now, so that the replicas do not inherit it, as those on other machines would not.
    os.environ["FBMODEL_API_KEY"] = KEY
    routed = ray_deployment(
        threads=1, max_runs=1, http=True, allow_host="ours.example", max_request_size=LARGEST
    )
    handle = serve.run(routed.options(num_replicas=2).bind(folder), route_prefix="/ai")
    check_handle(handle, folder)
    check_routes(folder)
    check_guards(folder)
    check_busy_model(handle, folder)

    sizes = {"working_memory": 64 << 20, "max_response_size": 1 << 20}
    limited = ray_deployment(threads=1, max_runs=1, max_queue=2, timeout=5, batch=["b"], **sizes)
    limited = limited.options(ray_actor_options={"num_cpus": 0})
    check_limits(serve.run(limited.bind(folder), name="limited", route_prefix="/plain"))
    ray.shutdown()
    print("all is well")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
