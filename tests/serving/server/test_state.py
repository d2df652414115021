"""What the index, the metrics, readiness and the log say of files that cannot be served."""

import contextlib
import http.client
import json
import os
import re
import shutil
import signal

import numpy as np
import pytest

import fbmodel
from tests.serving.models import BUILT, WIDTH, X, flipped, replace, save_scaling, scaling
from tests.serving.server.running import as_json, eventually, running

INDEX = "/v2/repository/index"


def ask(connection, path, body=None):
    connection.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body))
    return json.load(connection.getresponse())


def one_to_each_worker(server, stack):
    """A worker that is stopped accepts nothing."""
    connections = []
    for other in server.workers():
        os.kill(other, signal.SIGSTOP)
        try:
            connections.append(http.client.HTTPConnection(server.addresses["http"], timeout=60))
            stack.callback(connections[-1].close)
            ask(connections[-1], "/v2")
        finally:
            os.kill(other, signal.SIGCONT)
    assert {server.accepted_by(connection.sock) for connection in connections} == set(server.workers())
    return connections


def entry(connection, name="m"):
    return next(entry for entry in ask(connection, INDEX, {}) if entry["name"] == name)


def with_a_damaged_weight(content, factor):
    return flipped(content, content.index((factor * np.eye(WIDTH, dtype=np.float32)).tobytes()))


@pytest.mark.parametrize("harmed", ["m", "base"])
@pytest.mark.parametrize("cause", ["checksum", "truncated"])
def test_every_worker_says_why_the_old_version_serves_until_a_good_file_comes(tmp_path, harmed, cause):
    save_scaling(tmp_path / "base.fbm", 2)
    version = save_scaling(
        tmp_path / "m.fbm", 2, **{"base": tmp_path / "base.fbm"} if harmed == "base" else {}
    )
    good, log = (path := tmp_path / f"{harmed}.fbm").read_bytes(), tmp_path / "log"
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(
            running(tmp_path, "--workers", "2", stderr=stack.enter_context(log.open("w")))
        )
        workers = one_to_each_worker(server, stack)
        assert all(ask(worker, "/v2/models/m/ready")["ready"] for worker in workers)
        replace(path, with_a_damaged_weight(good, 2) if cause == "checksum" else good[:-100])
        for worker in workers:
            state = entry(worker)
            assert state["state"] == "READY"
            assert re.match(rf"still serving version {version}, because .*{harmed}\.fbm", state["reason"])
            assert ask(worker, "/v2/models/m/infer", as_json(X))["model_version"] == version
        assert server.metric("model_faults", model="m", state="stale", cause=cause) == 2
        logged = re.findall(r"\[(\d+)] WARNING m: still serving", log.read_text())
        assert sorted(map(int, logged)) == sorted(server.workers())
        replace(path, good)
        assert not any("reason" in entry(worker) for worker in workers)
        assert server.metric("model_faults", model="m") == 0


@pytest.mark.slow
def test_a_worker_that_is_asked_nothing_notices_too(tmp_path):
    save_scaling(path := tmp_path / "m.fbm", 2)
    with (tmp_path / "log").open("w") as log, running(tmp_path, stderr=log) as server:
        assert server.request("/v2/models/m/ready")[0] == 200
        replace(path, b"no model")
        eventually(lambda: "still serving" in (tmp_path / "log").read_text())


def test_a_fault_that_one_worker_met_is_told_by_the_other_and_ends_with_its_file(tmp_path):
    save_scaling(path := tmp_path / "m.fbm", 2)
    (tmp_path / "cut.fbm").write_bytes(path.read_bytes()[:-100])
    replace(path, with_a_damaged_weight(path.read_bytes(), 2))
    with running(tmp_path, "--workers", "2") as server, contextlib.ExitStack() as stack:
        first, second = one_to_each_worker(server, stack)
        assert "not ready" in ask(first, "/v2/models/m/ready")["error"]
        assert (entry(second)["state"], entry(second, "cut")["state"]) == ("UNAVAILABLE", "UNAVAILABLE")
        assert server.metric("model_faults", model="m", state="unavailable", cause="checksum") == 2
        save_scaling(path, 3)
        assert [entry(worker)["state"] for worker in (first, second)] == ["READY", "READY"]
        (tmp_path / "cut.fbm").unlink()
        eventually(lambda: server.metric("model_faults") == 0)


def test_a_text_model_goes_on_whole_if_only_the_new_tokenizer_is_damaged(tmp_path):
    good = (path := shutil.copy(BUILT["embedder"], tmp_path / "m.fbm")).read_bytes()
    asked = {"model": "m", "input": "a"}
    with running(tmp_path) as server:
        before = server.request("/v1/embeddings", asked)
        for damaged in (flipped(good, good.index(b'"vocab"')), good[:-100]):
            replace(path, damaged)
            assert server.request("/v2/models/m/ready")[0] == 200
            assert server.request("/v1/embeddings", asked) == before
            assert server.request("/v1/models/m")[0] == 200
            assert "still serving" in server.request(INDEX, {})[1][0]["reason"]


def test_a_method_that_cannot_be_compiled_shows_in_the_index(tmp_path):
    g, model = fbmodel.GraphBuilder(), scaling(2)
    g.output(g.Add(g.input("x", "float32"), g.constant(np.int64(1))), "y")
    model.module.add_method("broken", g.graph())
    fbmodel.save(model, tmp_path / "m.fbm")
    with running(tmp_path) as server:
        assert [server.request(f"/v2/models/{name}/ready")[0] for name in ("m", "m:broken")] == [200, 503]
        assert server.request(INDEX, {})[1][0]["reason"].startswith("served only in part")
        assert server.metric("model_faults", state="partial", cause="engine") == 1


def test_a_new_worker_is_not_ready_while_its_lone_file_cannot_be_opened(tmp_path):
    save_scaling(path := tmp_path / "m.fbm", 2)
    with running(path) as server:
        eventually(lambda: server.request("/v2/health/ready")[0] == 200)
        replace(path, b"no model")
        eventually(lambda: server.metric("model_faults", state="stale") == 1)
        [old] = server.workers()
        os.kill(old, signal.SIGKILL)
        eventually(lambda: server.workers() not in ([old], []))
        eventually(lambda: server.metric("model_faults", state="unavailable") == 1)
        assert (server.request("/v2/health/ready")[0], server.metric("model_faults")) == (503, 1)
        save_scaling(path, 3)
        eventually(lambda: server.request("/v2/health/ready")[0] == 200)
