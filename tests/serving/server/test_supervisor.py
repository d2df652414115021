import collections
import contextlib
import fcntl
import http.client
import json
import os
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fbmodel
from tests import tuning
from tests.serving.models import ENDLESS, X, factor_of, save_looping, save_scaling, turns
from tests.serving.server.running import as_json, command, eventually, psutil, running


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_scaling(folder / "double.fbm", 2)
    with running(folder, "--workers", "2") as server:
        yield server


def test_it_listens_on_loopback_alone(server):
    sockets = [found for pid in server.workers() for found in psutil.Process(pid).connections()]
    listening = [
        f"{s.laddr.ip.removeprefix('::ffff:')}:{s.laddr.port}" for s in sockets if s.status == "LISTEN"
    ]
    assert sorted(listening) == sorted([server.addresses["http"], server.addresses["grpc"]] * 2)
    assert all(address.startswith("127.0.0.1:") for address in listening)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_port_in_use_is_refused_and_not_shared(server, protocol):
    port = server.addresses[protocol].rpartition(":")[2]
    second = command(server.folder, f"--{protocol}-port", port)
    done = subprocess.run(second, capture_output=True, text=True, timeout=60)
    assert done.returncode
    assert f"cannot listen on 127.0.0.1:{port}" in done.stderr


def test_a_worker_that_dies_is_replaced(server):
    first = server.workers()
    for pid in first:
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: len(set(server.workers()) - set(first)) == 2)
    assert server.infer("http", "double", X).as_numpy("y")[0, 0] == 2
    assert server.infer("grpc", "double", X).as_numpy("y")[0, 0] == 2


def test_no_worker_outlives_a_killed_supervisor(server):
    workers = server.workers()
    server.process.kill()
    eventually(lambda: all(map(has_ended, workers)))


def test_a_slow_load_blocks_nothing_else_and_is_finished_before_stopping(tmp_path):
    save_scaling(tmp_path / "slow.fbm", 2, convolved=True)
    with running(tmp_path) as server, ThreadPoolExecutor(40) as pool:
        server.infer("http", "slow", X)
        [entry] = (tmp_path / ".cache").iterdir()
        (tmp_path / "slow.fbm").unlink()
        assert server.request("/v2/models/slow/ready")[0] == 404
        save_scaling(tmp_path / "slow.fbm", 3, convolved=True)
        save_scaling(tmp_path / "quick.fbm", 4)
        # As if another worker were preparing it.
        with open(f"{entry}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            waiting = [pool.submit(server.infer, "http", "slow", X) for _ in range(40)]
            [worker] = server.workers()
            eventually(lambda: f"-> FLOCK  ADVISORY  WRITE {worker} " in Path("/proc/locks").read_text())
            eventually(
                lambda: sum(s.status == "ESTABLISHED" for s in psutil.Process(worker).connections()) >= 40
            )
            assert server.infer("grpc", "quick", X).as_numpy("y")[0, 0] == 4
            assert server.request("/v2/health/live") == (200, {"live": True})
            server.process.terminate()
            eventually(lambda: not any(s.status == "LISTEN" for s in psutil.Process(worker).connections()))
        assert {reply.result().as_numpy("y")[0, 0] for reply in waiting} == {3}
        assert server.process.wait(60) == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_workers_in_endless_runs_end_when_the_grace_is_over(tmp_path, number):
    save_looping(tmp_path / "loop.fbm")
    with running(tmp_path, "--workers", "2", "--grace", "1") as server, contextlib.ExitStack() as clients:
        for _ in range(6):
            clients.enter_context(server.begin("/v2/models/loop/infer", as_json(turns(ENDLESS))))
        eventually(lambda: server.metric("queue_wait_seconds_count") >= 4)
        workers = server.workers()
        server.process.send_signal(number)
        assert server.process.wait(60) == (0 if number == signal.SIGTERM else -number)
        eventually(lambda: all(map(has_ended, workers)))


def test_killing_a_worker_replacing_the_model_and_a_full_disk_lose_no_request_of_another_worker(tmp_path):
    save_scaling(path := tmp_path / "m.fbm", 1)
    done, answers = threading.Event(), collections.Counter()

    def ask(connection):
        connection.request("POST", "/v2/models/m/infer", json.dumps(as_json(X)))
        outputs = json.load(connection.getresponse())["outputs"]
        return factor_of({output["name"]: np.reshape(output["data"], output["shape"]) for output in outputs})

    def ask_until_done(connection):
        while not done.is_set():
            answers[ask(connection)] += 1

    with running(tmp_path, "--workers", "2") as server, ThreadPoolExecutor(8) as pool:
        workers, connections = server.workers(), collections.defaultdict(list)
        while min(len(connections[pid]) for pid in workers) < 2:
            ask(connection := http.client.HTTPConnection(server.addresses["http"], timeout=60))
            connections[server.accepted_by(connection.sock)].append(connection)
        doomed, spared = ([pool.submit(ask_until_done, c) for c in connections[pid][:2]] for pid in workers)
        try:
            eventually(lambda: answers[1] > 20)
            # From here on, no write to any file succeeds in them.
            for pid in (server.process.pid, *workers):
                psutil.Process(pid).rlimit(psutil.RLIMIT_FSIZE, (0, 0))
            os.kill(workers[0], signal.SIGKILL)
            save_scaling(path, 2)
            eventually(lambda: answers[2] > 20 and len(set(server.workers()) - {workers[0]}) == 2)
        finally:
            done.set()
        assert [client.exception() for client in spared] == [None, None]
        assert all(client.exception() for client in doomed)
        assert server.metric("requests_total", outcome="ok") >= sum(answers.values())
        assert server.metric("requests_total", outcome="failed") == 0


def test_a_file_is_served_alone_and_loaded_before_the_server_is_ready(tmp_path):
    save_scaling(tmp_path / "alone.fbm", 2)
    save_scaling(tmp_path / "beside.fbm", 3)
    with running(tmp_path / "alone.fbm", "--no-grpc") as server:
        eventually(lambda: server.request("/v2/health/ready")[0] == 200)
        assert server.metric("resident_models") == 1
        assert server.infer("http", "alone", X).as_numpy("y")[0, 0] == 2
        assert server.request("/v2/models") == (200, {"models": ["alone"]})
        assert server.request("/v2/models/beside")[0] == 404
        maps = Path(f"/proc/{server.workers()[0]}/maps").read_text()
        assert (server.addresses["grpc"], "cygrpc" in maps, "tokenizers" in maps) == (None, False, False)
        (tmp_path / "alone.fbm").unlink()
        assert server.request("/v2/health/ready")[0] == 503


def test_a_lone_file_without_forward_becomes_ready(tmp_path):
    g = fbmodel.GraphBuilder()
    g.output(g.Neg(g.input("x", "float32")), "y")
    g.module.add_method("encode", g.graph())
    fbmodel.save(g.module, tmp_path / "m.fbm")
    with running(tmp_path / "m.fbm") as server:
        eventually(lambda: server.request("/v2/health/ready")[0] == 200)
        assert server.metric("resident_models") == 1
    with running(tmp_path) as server:
        assert [server.request(path)[0] for path in ("/v2/models/m", "/v2/health/ready")] == [503, 200]


def test_a_file_that_is_no_model_stops_the_start(tmp_path):
    (tmp_path / "notes.fbm").write_text("These are notes, and they are not a model of any kind.")
    done = subprocess.run(command(tmp_path / "notes.fbm"), capture_output=True, text=True, timeout=60)
    assert (done.returncode > 0, "notes.fbm" in done.stderr, "Traceback" in done.stderr) == (
        True,
        True,
        False,
    )


def test_with_a_key_only_signed_models_are_served(tmp_path):
    (private, public), (_, overlay) = tuning.key_pair(tmp_path), tuning.save_pair(tmp_path, prepare=True)
    fbmodel.sign(overlay, private)
    with running(tmp_path, "--key", str(public)) as server:
        answer = server.infer("grpc", "tuned", tuning.X).as_numpy("y")
        status, body = server.request("/v2/models/base")
    np.testing.assert_allclose(answer, tuning.expected(1), atol=1e-3)
    assert (status, "is not signed" in body["error"]) == (503, True)


@pytest.mark.slow
def test_cp_over_a_served_model_under_load_kills_no_worker(tmp_path):
    (folder := tmp_path / "models").mkdir()
    for factor in (2, 3):
        save_scaling(tmp_path / f"{factor}.fbm", factor, 1024)
    shutil.copy(tmp_path / "2.fbm", folder / "m.fbm")
    body, is_done = json.dumps(as_json({"x": np.ones((4, 1024), np.float32)})), threading.Event()

    def factor_served():
        status, answer = server.request("/v2/models/m/infer", body)
        assert status in (200, 503), answer
        if status == 503:
            return None
        values = {output["name"]: set(output["data"]) for output in answer["outputs"]}
        [factor] = values["y"]
        assert values["z"] == {-(factor**2)}
        return factor

    def ask():
        found = set()
        while not is_done.is_set():
            found.add(factor_served())
            server.request("/v2/repository/index", b"{}")
        return found

    with running(folder, "--workers", "2") as server, ThreadPoolExecutor() as pool:
        workers, clients = server.workers(), [pool.submit(ask) for _ in range(6)]
        try:
            for factor in (3, 2) * 10:
                subprocess.run(["cp", tmp_path / f"{factor}.fbm", folder / "m.fbm"], check=True, timeout=40)
                eventually(lambda factor=factor: factor_served() == factor)
        finally:
            is_done.set()
        assert set().union(*(client.result() for client in clients)) <= {2, 3, None}
        assert server.workers() == workers
