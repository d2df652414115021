"""Many clients at once, and many one after the other."""

import asyncio
import contextlib
import gc
import http.client
import json
import os
import random
import shutil
import socket
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from fbmodel.serving.limits import ServingLimits
from tests.serving.models import BUILT
from tests.serving.server.running import eventually, running
from tests.support import optional

MB, CHAT = 1 << 20, "/v1/chat/completions"


@pytest.fixture
def folder(tmp_path):
    shutil.copy(BUILT["chat"], tmp_path / "chat.fbm")
    return tmp_path


def asking(*texts, tokens=1):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return {"model": "chat", "messages": messages, "max_tokens": tokens, "ignore_eos": True}


@pytest.mark.parametrize("is_connected_first", [False, True])
def test_a_health_check_passes_the_burst_that_came_before_it(is_connected_first):
    from fbmodel.serving.server.connections import Connections

    methods, usual, thresholds = [], gc.get_threshold(), set()

    async def app(scope, receive, send):
        methods.append(scope["method"])
        thresholds.add(gc.get_threshold())
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    async def main(listener, sockets):
        settings = types.SimpleNamespace(
            limits=ServingLimits(), max_connections=1000, certificate=None, workers=1
        )
        connections = Connections(app, listener, settings)
        clients = [
            sockets.enter_context(socket.create_connection(listener.getsockname())) for _ in range(280)
        ]
        while is_connected_first and len(connections.pending) < len(clients):
            await asyncio.sleep(0)
        for client in clients:
            client.sendall(b"%b / HTTP/1.1\r\n\r\n" % (b"GET" if client is clients[-1] else b"POST"))
        while "GET" not in methods:
            await asyncio.sleep(0)
        await connections.close()
        connections.sweep()

    with socket.create_server(("127.0.0.1", 0), backlog=300) as listener, contextlib.ExitStack() as sockets:
        optional("uvloop").run(main(listener, sockets))
    assert methods.index("GET") < 70
    assert len(methods) == 280
    # Full collections were put off for the burst alone.
    assert thresholds - {usual}
    assert gc.get_threshold() == usual


@pytest.mark.slow
def test_a_burst_waits_without_threads_or_is_refused_and_leaves_nothing_behind(folder):
    with running(folder, "--no-grpc", "--max-queue", "200", "--max-runs", "1") as server:
        assert server.request(CHAT, asking("a"))[0] == 200
        [worker] = map(optional("psutil").Process, server.workers())
        threads = worker.num_threads()
        with contextlib.ExitStack() as clients:
            for _ in range(400):
                clients.enter_context(server.begin(CHAT, asking("a", tokens=500) | {"n": 8}))
            eventually(lambda: server.metric("requests_total", outcome="refused") >= 150)
            assert server.request("/v2/health/live")[0] == 200
            assert worker.num_threads() < threads + 10
        eventually(lambda: server.metric("requests_total") == 401)
        assert server.metric("queue_depth") == server.metric("requests_total", outcome="failed") == 0
        eventually(lambda: not server.is_computing())


@pytest.mark.slow
def test_memory_is_flat_over_two_thousand_conversations(folder):
    def converse(seeds):
        with contextlib.closing(http.client.HTTPConnection(server.addresses["http"], timeout=60)) as client:
            for seed in seeds:
                # Far more than are remembered, but not all new, or the tokenizer's cache of words would grow.
                first = "".join(random.Random(seed % 200).choices("abcdefgh ", k=20))
                for body in (asking(first), asking(first, "so", "go on") | {"stream": seed % 2 == 0}):
                    client.request("POST", CHAT, json.dumps(body).encode())
                    (response := client.getresponse()).read()
                    assert response.status == 200

    def memory_after(start, stop):
        list(pool.map(converse, (range(n, n + 10) for n in range(start, stop, 10))))
        return server.memory()

    options = "--no-grpc", "--threads", "1", "--prompt-cache", "200kB"
    with running(folder, *options) as server, ThreadPoolExecutor(8) as pool:
        before, after = memory_after(0, 800), memory_after(800, 2000)
        assert after - before < 2 * MB
        assert server.metric("tokens_total", kind="new") == 2000 * 2
        assert (
            2000 * 15
            < server.metric("tokens_total", kind="cached")
            < server.metric("tokens_total", kind="prompt")
        )


@pytest.mark.slow
def test_the_memory_for_keys_and_values_has_its_flags(folder):
    with running(folder, "--no-grpc", "--prompt-cache", "0", "--key-value-memory", "20kB") as server:
        for _ in range(2):
            assert server.request(CHAT, asking("a"))[0] == 200
        assert (
            server.metric("tokens_total", kind="cached") == 0 < server.metric("tokens_total", kind="prompt")
        )
        status, body = server.request(CHAT, asking("a" * 400))
        assert (status, "--key-value-memory" in body["error"]["message"]) == (413, True)


@pytest.mark.slow
def test_an_open_stream_is_told_of_a_damaged_model_and_outlasts_a_stop(folder):
    def streamed_after(event, choices):
        with server.begin(CHAT, asking("a", tokens=400) | {"stream": True, "n": choices}) as client:
            (response := http.client.HTTPResponse(client)).begin()
            event()
            return response.read().decode()

    path = folder / "chat.fbm"
    with running(folder, "--no-grpc", "--threads", "1", "--max-runs", "1") as server:
        workers = server.workers()
        assert "was written to while it was open" in streamed_after(lambda: os.truncate(path, 100), 64)
        assert (server.workers(), server.metric("queue_depth")) == (workers, 0)
        shutil.copy(BUILT["chat"], path)
        assert streamed_after(server.process.terminate, 2).count('"length"') == 2
        assert server.process.wait(60) == 0
