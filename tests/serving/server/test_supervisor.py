import fcntl
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fbmodel
from tests import tuning
from tests.serving.models import X, save_scaling
from tests.serving.server.running import command, running
from tests.support import optional

psutil = optional("psutil")


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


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
    save_scaling(tmp_path / "slow.fbm", 2)
    with running(tmp_path) as server, ThreadPoolExecutor(40) as pool:
        server.infer("http", "slow", X)
        [entry] = (tmp_path / ".cache").iterdir()
        (tmp_path / "slow.fbm").unlink()
        assert server.request("/v2/models/slow/ready")[0] == 404
        save_scaling(tmp_path / "slow.fbm", 3)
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
    assert not list(tmp_path.glob("fbmodel-metrics-*"))


def test_with_a_key_only_signed_models_are_served(tmp_path):
    (private, public), (_, overlay) = tuning.key_pair(tmp_path), tuning.save_pair(tmp_path, prepare=True)
    fbmodel.sign(overlay, private)
    with running(tmp_path, "--key", str(public)) as server:
        answer = server.infer("grpc", "tuned", tuning.X).as_numpy("y")
        status, body = server.request("/v2/models/base")
    np.testing.assert_allclose(answer, tuning.expected(1), atol=1e-3)
    assert (status, "is not signed" in body["error"]) == (503, True)
