"""Clients that leave, dawdle or crowd in."""

import contextlib
import functools
import http.client
import json
import resource
import select
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.serving.models import ENDLESS, X, flipped, save_looping, save_onnx_text, save_scaling, turns
from tests.serving.server.running import as_json, eventually, inputs, running, utils
from tests.support import optional

LOOP, MB = "/v2/models/loop/infer", 1 << 20
WIDE = "wide (int64[1] n) => (float[k] y) { y = ConstantOfShape(n) }"
STUCK = as_json(turns(ENDLESS))
# glibc keeps freed blocks for each thread, by amounts that vary with timing and look like held bodies.
RETURNING_FREED = {"MALLOC_MMAP_THRESHOLD_": "16384"}


@pytest.fixture
def folder(tmp_path):
    save_looping(tmp_path / "loop.fbm")
    save_scaling(tmp_path / "double.fbm", 2)
    save_onnx_text(tmp_path / "sum.fbm", "sum (float[n] x) => (float[1] y) { y = ReduceSum(x) }")
    return tmp_path


def answers_others(server):
    return all(server.infer(p, "double", X).as_numpy("y")[0, 0] == 2 for p in ("http", "grpc"))


def is_closed(connection):
    with contextlib.suppress(ConnectionError):
        while select.select([connection], [], [], 0)[0]:
            if not connection.recv(MB):
                return True
        return False
    return True


def test_runs_whose_clients_leave_are_stopped_and_others_are_answered_meanwhile(folder):
    with running(folder, "--max-runs", "4") as server:
        padded = json.dumps(STUCK).encode() + b" " * 300_000
        with contextlib.ExitStack() as clients:
            for body in (STUCK, padded) * 2:
                clients.enter_context(server.begin(LOOP, body))
            client = clients.enter_context(server.client("grpc"))
            calls = [
                client.async_infer("loop", inputs("grpc", turns(ENDLESS)), lambda **_: None) for _ in "ab"
            ]
            eventually(lambda: server.metric("queue_depth", model="loop") == 2)
            eventually(server.is_computing)
            assert answers_others(server)
            for call in calls:
                call.cancel()
        eventually(lambda: server.metric("requests_total", outcome="cancelled") == 6)
        eventually(lambda: not server.is_computing())
        assert server.infer("http", "loop", turns(3)).as_numpy("y") == 3


def test_a_run_stops_at_the_deadline_of_its_client(folder):
    with running(folder) as server:
        status, body = server.request(LOOP, STUCK, {"Request-Timeout": "0.2"})
        assert (status, "deadline" in body["error"]) == (504, True)
        assert server.request(LOOP, STUCK, {"Request-Timeout": "soon"})[0] == 400
        for protocol, option, status in (
            ("http", {"timeout": 200_000}, "504"),
            ("grpc", {"timeout": 200_000}, "StatusCode.DEADLINE_EXCEEDED"),
            ("grpc", {"client_timeout": 1}, "StatusCode.DEADLINE_EXCEEDED"),
        ):
            with pytest.raises(utils.InferenceServerException) as caught:
                server.infer(protocol, "loop", turns(ENDLESS), **option)
            assert caught.value.status() == status
        eventually(lambda: not server.is_computing())
        assert server.metric("requests_total", model="loop", outcome="timed_out") >= 3


def test_a_client_cannot_extend_the_deadline_of_the_operator(folder):
    with running(folder, "--timeout", "0.3") as server:
        assert server.request(LOOP, STUCK)[0] == 504
        assert server.request(LOOP, STUCK, {"Request-Timeout": "1000"})[0] == 504
        eventually(lambda: not server.is_computing())


def test_a_full_queue_refuses_at_once_and_readiness_says_so(folder):
    with running(folder, "--max-runs", "1", "--max-queue", "2") as server:
        with contextlib.ExitStack() as clients:
            clients.enter_context(server.begin(LOOP, STUCK))
            eventually(lambda: server.metric("queue_wait_seconds_count") == 1)
            for _ in range(2):
                clients.enter_context(server.begin(LOOP, STUCK))
            eventually(lambda: server.metric("queue_depth", model="loop") == 2)
            response, _ = server.exchange(LOOP, as_json(turns(1)))
            assert (response.status, response.headers["Retry-After"]) == (429, "1")
            with pytest.raises(utils.InferenceServerException, match=r"UNAVAILABLE.*busy"):
                server.infer("grpc", "loop", turns(1))
            assert server.metric("requests_total", model="loop", outcome="refused") == 2
            assert answers_others(server)
            assert server.request("/v2/models/loop/ready")[0] == 503
            assert server.request("/v2/health/ready")[0] == 200

            (folder / "sum.fbm").unlink()
            (folder / "new").write_bytes(flipped((folder / "double.fbm").read_bytes(), -100))
            (folder / "double.fbm").unlink()
            (folder / "new").rename(folder / "damaged.fbm")
            assert server.request("/v2/models/damaged/ready")[0] == 503
            assert server.request("/v2/health/ready")[0] == 503
            assert not clients.enter_context(server.client("grpc")).is_server_ready()
            assert server.request("/v2/health/live")[0] == 200
        eventually(lambda: server.request("/v2/health/ready")[0] == 200)


def test_a_queue_is_bounded_in_bytes_too(folder):
    padded = json.dumps(STUCK).encode() + b" " * 600_000
    with running(folder, "--max-queue-bytes", "1MB") as server, server.begin(LOOP, padded):
        eventually(lambda: server.metric("queue_wait_seconds_count") == 1)
        assert server.request(LOOP, padded)[0] == 429
        assert server.request(LOOP, as_json(turns(1)))[0] == 200


def test_stalled_uploads_hold_bounded_memory_and_give_way(folder):
    def stall():
        with contextlib.suppress(ConnectionError):
            return server.begin("/v2/models/sum/infer", bytes(15 * MB), length=16 * MB)

    started = running(folder, "--max-transfer-size", "64MiB", variables=RETURNING_FREED)
    with started as server, ThreadPoolExecutor(12) as pool:
        assert answers_others(server)
        before = server.memory("VmHWM")
        stalled = [pool.submit(stall) for _ in range(12)]
        eventually(lambda: sum(upload.done() for upload in stalled) >= 4)
        assert answers_others(server)
        assert server.infer("http", "sum", {"x": np.ones(2 * MB, np.float32)}).as_numpy("y") == 2 * MB
        connections = [upload.result() for upload in stalled]
        assert server.memory("VmHWM") - before < 140 * MB
        for connection in filter(None, connections):
            connection.close()


def test_a_modest_request_passes_large_uploads_that_fill_the_room(folder):
    over = threading.Event()

    def trickle():
        with server.begin("/v2/models/sum/infer", b"", length=60 * MB) as connection:
            connection.settimeout(0.05)
            while not over.wait(0.02):
                with contextlib.suppress(TimeoutError):
                    connection.send(bytes(100_000))
            return is_closed(connection)

    with running(folder, "--max-transfer-size", "32MiB") as server, ThreadPoolExecutor(10) as pool:
        before, uploads = server.memory(), [pool.submit(trickle) for _ in range(10)]
        try:
            eventually(lambda: server.memory() - before > 34 * MB)
            assert server.infer("http", "sum", {"x": np.ones(150_000, np.float32)}).as_numpy("y") == 150_000
        finally:
            over.set()
        assert not any(upload.result() for upload in uploads)


def test_steady_readers_get_their_whole_answers_though_the_room_is_full(folder):
    save_onnx_text(folder / "wide.fbm", WIDE)

    def read_slowly(_):
        asked = as_json(turns(MB * 5 // 2)) | {"parameters": {"binary_data_output": True}}
        with server.begin("/v2/models/wide/infer", asked) as connection:
            (response := http.client.HTTPResponse(connection)).begin()
            start = [time.sleep(0.1) or response.read(30_000) for _ in range(50)]
            return len(b"".join(start) + response.read()) > 10 * MB

    with running(folder, "--max-transfer-size", "1MiB") as server, ThreadPoolExecutor(3) as pool:
        assert all(pool.map(read_slowly, range(3)))


@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize("fault", ["in the run", "in decoding", "deadline"])
def test_a_request_that_fails_lets_go_of_its_body_at_once(folder, protocol, fault):
    arrays = {"n" if fault == "deadline" else "wrong": np.full(2 * MB, ENDLESS)}
    with running(folder, variables=RETURNING_FREED) as server, server.client(protocol) as client:
        assert answers_others(server)
        sent, before = inputs(protocol, arrays) * (1 + (fault == "in decoding")), server.memory("VmHWM")
        for _ in range(24 // len(sent)):
            with pytest.raises(utils.InferenceServerException):
                client.infer("loop", sent, timeout=50_000)
        assert server.memory("VmHWM") - before < 220 * MB


def test_uploads_beyond_the_room_wait_their_turn_and_none_fails(folder):
    x = {"x": np.ones(MB, np.float32)}
    with running(folder, "--max-transfer-size", "5MiB") as server, ThreadPoolExecutor(12) as pool:
        results = pool.map(lambda protocol: server.infer(protocol, "sum", x), ["http", "grpc"] * 12)
        assert {result.as_numpy("y").item() for result in results} == {MB}


def test_more_silent_sockets_than_descriptors_keep_no_one_out(folder):
    few = functools.partial(resource.setrlimit, resource.RLIMIT_NOFILE, (256, 256))
    with running(folder, preexec_fn=few) as server, contextlib.ExitStack() as sockets:
        silent = [sockets.enter_context(server.connect()) for _ in range(300)]
        assert answers_others(server)
        assert is_closed(silent[0])


def test_a_client_that_keeps_the_server_waiting_is_dropped_and_one_that_waits_is_not(folder):
    grpc = optional("grpc")
    save_onnx_text(folder / "wide.fbm", WIDE)
    never = threading.Event()
    with running(folder, "--client-timeout", "1") as server, contextlib.ExitStack() as stack:
        stack.callback(never.set)
        patient = stack.enter_context(server.begin(LOOP, STUCK))
        in_headers = server.connect()
        in_headers.sendall(b"POST /v2/mod")
        not_reading = stack.enter_context(server.begin("/v2/models/wide/infer", as_json(turns(8 * MB))))
        # Each answer is small enough to be written at once, and the next request then has to wait.
        asking_on = stack.enter_context(server.connect())
        small = json.dumps(as_json(turns(15_000))).encode()
        head = b"POST /v2/models/wide/infer HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(small)
        asking_on.sendall((head + small) * 200)
        dawdlers = [server.connect(), server.connect("grpc"), in_headers, server.begin(LOOP, b"{", length=9)]
        channel = stack.enter_context(
            grpc.insecure_channel(server.addresses["grpc"], [("grpc.enable_http_proxy", 0)])
        )
        with pytest.raises(grpc.RpcError, match="took too long to arrive"):
            channel.stream_unary("/inference.GRPCInferenceService/ModelInfer")(iter(never.wait, True))
        for connection in dawdlers:
            eventually(functools.partial(is_closed, stack.enter_context(connection)))
        eventually(lambda: not (server.accepted_by(not_reading) or server.accepted_by(asking_on)))
        assert server.accepted_by(patient)


def test_headers_without_end_are_refused(folder):
    with running(folder) as server, server.connect() as connection:
        connection.sendall(b"GET /v2 HTTP/1.1\r\nX: ")
        with pytest.raises(ConnectionError):  # noqa: PT012
            for _ in range(100):
                connection.sendall(b"a" * MB)
        with server.connect() as reused:
            for _ in range(8):
                reused.sendall(b"GET /v2 HTTP/1.1\r\nX: %b\r\n\r\n" % (b"a" * 30_000))
                response = http.client.HTTPResponse(reused)
                response.begin()
                assert json.load(response)["name"] == "fbmodel"


@pytest.mark.parametrize(
    ("path", "start", "item", "end", "status"),
    [
        ("sum", b'{"inputs":[{"name":"x","datatype":"FP32","shape":[%d],"data":[', b"0.5,", b"NaN]}]}", 200),
        ("sum", b'{"inputs":[{"name":"x","datatype":"FP32","shape":[%d],"data":[', b"[[]],", b"[]]}]}", 400),
        ("sum", b'{"inputs":[{"name":"x","datatype":"FP32","data":[1],"shape":[%d,', b"300,", b"1]}]}", 400),
        ("sum", b'{"id":"%d","inputs":[', b"{},", b"{}]}", 400),
        ("", b'{"model":"%d","input":[', b'"ab",', b'""]}', 400),
        ("", b'{"model":"%d","input":[', b"[],", b"[]]}", 400),
    ],
    ids=["numbers", "empty lists", "shape", "inputs", "texts", "tokens"],
)
def test_a_large_json_body_takes_a_small_multiple_of_its_size(folder, path, start, item, end, status):
    count = 30 * MB // len(item)
    with running(folder, "--no-grpc") as server:
        assert server.request("/v2/models/sum/ready")[0] == 200
        before, body = server.memory("VmHWM"), start % (count + 1) + item * count + end
        assert server.request(f"/v2/models/{path}/infer" if path else "/v1/embeddings", body)[0] == status
        assert server.memory("VmHWM") - before < 4 * len(body)


def test_the_memory_of_a_large_run_and_of_a_removed_model_is_returned(folder):
    nodes = "a = ConstantOfShape <value = float[1] {1}> (n) y = ReduceMax(a)"
    text = f"large (int64[1] n) => (float[1] y) {{ {nodes} }}"
    save_onnx_text(folder / "large.fbm", text)
    save_scaling(folder / "heavy.fbm", 1, width=2912, convolved=True)  # Matrices would take no memory.
    with running(folder, "--no-prepare") as server:
        assert server.infer("http", "large", turns(1)).as_numpy("y") == 1
        before = server.memory()
        assert server.request("/v2/models/heavy/ready")[0] == 200
        assert server.memory() - before > 60 * MB
        assert server.infer("http", "large", turns(100 * MB)).as_numpy("y") == 1
        assert server.memory("VmHWM") - before > 400 * MB
        (folder / "heavy.fbm").unlink()
        eventually(lambda: server.memory() - before < 20 * MB)
        eventually(lambda: server.metric("resident_models") == 1)


def test_loads_in_flight_count_against_the_budget(folder):
    save_scaling(folder / "heavy.fbm", 1, width=2900)
    for number in range(8):
        shutil.copy(folder / "heavy.fbm", folder / f"m{number}.fbm")
    x = {"x": np.ones((1, 2900), np.float32)}
    with running(folder, "--no-prepare", "--memory-budget", "70MB") as server, ThreadPoolExecutor(8) as pool:
        assert answers_others(server)
        before = server.memory("VmHWM")
        results = pool.map(lambda number: server.infer("http", f"m{number}", x), range(8))
        assert {result.as_numpy("y")[0, 0] for result in results} == {1}
        # A model is its mapped file, and those before it may still be answering.
        assert server.memory("VmHWM") - before < 5 * (folder / "heavy.fbm").stat().st_size
