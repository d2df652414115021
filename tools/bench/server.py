"""`fbmodel serve` under load from another process, beside mosec and the first release's server.

The load comes from another process, over loopback, and shares the two cores with the server. Sentences are
those of Python's language reference, of 21 tokens on average, and a short query is the first six words of
one, or 9 tokens. Each is sent alone to `/v1/embeddings`, for MiniLM. A figure is the best of a contender's
configurations.

Contenders:
- fbmodel: `fbmodel serve` on a folder with a built and prepared file, by default and with `--threads 1`.
- fbmodel, unbatched: the same with `--max-batch 1`.
- fbmodel, first release: the server of format version 1's release, with the model in its cache. It is sent
  tokens, as it takes no text.
- mosec: ONNX Runtime's prepacked MiniLM behind mosec's batching, as one worker of two threads or two of one,
  with two waits and two sizes of run.

Rows:
- server start to first answer: from starting the process to the first 200.
- time for each, 32 clients: the inverse of the rate over 5 s, with each client asking again at once.
- latency, one client: the median over 2.5 s. The trivial model negates 16 numbers, sent as JSON.
- overload: one minute at five times our capacity, which is the limit, sent in bursts every 25 ms, with a
  deadline of 1 s. We run with `--threads 1`, and once more without. mosec has two workers and a queue of half
  a second.
- memory: the sum over the server's processes: of PSS for the workers, and of RSS under overload.
"""

import base64
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from tools.bench import against, models, routes, text
from tools.bench.launching import Setup, allow_many_connections, running, serving
from tools.bench.load import at_rate, first_answer, in_turn, posted
from tools.bench.measure import ROOT, child_environment, isolated, keep_best, memory

RELEASE = "fb94fe3be9876dfe5a77306907eb32b41926c848"
OURS, UNBATCHED, PEER, EARLIER = "fbmodel", "fbmodel, unbatched", "mosec", "fbmodel, first release"
ALL_THREADS = "fbmodel, all cores in a run"
CLIENTS, SECONDS, OVERLOAD_SECONDS, OVERLOAD_FACTOR, DEADLINE, WORKERS = 32, 5, 60, 5, 1, 4

START = "server start to first answer"
SENTENCE, QUERY = (f"time for each, {CLIENTS} clients: {kind}" for kind in ("sentences", "short queries"))
LONE = "latency, one client: sentences"
TRIVIAL_LONE, TRIVIAL_MANY = "latency, one client: trivial", f"time for each, {CLIENTS} clients: trivial"
IN_TIME, UNANSWERED = "overload: time for each answer in time", "overload: requests with no reply"
GROWTH = "overload: most memory in the last 45 s"
MEMORY = f"memory, {WORKERS} workers: {models.MATMUL}"


def measure(folder: Path, rounds: int, only: list[str]) -> dict:
    made, results = folder / "server", {}
    shutil.rmtree(made, ignore_errors=True)
    (made / "models").mkdir(parents=True)
    os.environ["FBMODEL_CACHE_DIR"] = str(made / "cache")
    allow_many_connections()
    against.extract(RELEASE, made / "release")
    if not only or models.MINILM in only:
        _embedding(results, models.served(folder, [models.MINILM])[models.MINILM], made, rounds)
    if not only or "trivial" in only:
        _trivial(results, made, rounds)
    if not only or models.MATMUL in only:
        _workers(results, models.served(folder, [models.MATMUL])[models.MATMUL], made)
    shutil.rmtree(made)
    return results


def _ours(made: Path, *options: object, tree: Path = ROOT) -> Setup:
    return serving(made / "models", *options, tree=tree)


def _peer(made: Path, model: Path, *options: object, **settings: int) -> Setup:
    settings = {"workers": 1, "threads": 2, "batch": CLIENTS, "run": 8, "wait": 1} | settings
    described = json.dumps(settings | {"model": str(model), "tokenizer": str(made)})
    command = [
        "tools.bench.mosec_server",
        "--address",
        "127.0.0.1",
        "--log-level",
        "error",
        *options,
        "--port",
    ]
    return Setup(command, variables=(("BENCH_MOSEC", described),))


def _fbmodel(tree: Path, *arguments: object) -> None:
    command = [sys.executable, "-m", "fbmodel", *map(str, arguments)]
    subprocess.run(command, cwd=tree, env=child_environment(), check=True, capture_output=True)


def _tensors(name: str, arrays: dict) -> bytes:
    types = {"i": "INT64", "f": "FP32"}
    inputs = [
        {"name": key, "datatype": types[a.dtype.kind], "shape": a.shape, "data": a.ravel().tolist()}
        for key, a in arrays.items()
    ]
    return posted(f"/v2/models/{name}/infer", {"inputs": inputs})


def embedding_requests(texts: list[str]) -> list[bytes]:
    return [
        posted("/v1/embeddings", {"model": "minilm", "input": t, "encoding_format": "base64"}) for t in texts
    ]


def _time_for_each(port: int, requests: list[bytes], clients: int = CLIENTS) -> float:
    ends = sorted(reply.sent + reply.seconds for reply in in_turn(port, requests, clients, SECONDS))
    # Answers come a batch at a time, so the slope is fairer than a count between two instants.
    return float(np.polyfit(np.arange(len(ends)), ends, 1)[0])


def _latency(port: int, requests: list[bytes]) -> float:
    return statistics.median(reply.seconds for reply in in_turn(port, requests, 1, SECONDS / 2))


def _embedding(results: dict, exported: Path, made: Path, rounds: int) -> None:
    from huggingface_hub import hf_hub_download

    _fbmodel(ROOT, "build", text.MINILM, made / "models/minilm.fbm", "--prepare")
    shutil.copy(hf_hub_download(text.MINILM, "tokenizer.json"), made)
    shutil.copy(exported / "model.fbm", made / "models/exported.fbm")
    _fbmodel(made / "release", "prepare", made / "models/exported.fbm")
    isolated(routes.write_prepacked, exported, prepacked := made / "prepacked.onnx")
    os.sync()
    prose = text.prose()[: text.SENTENCES]
    sentences = embedding_requests(prose)
    queries = embedding_requests([" ".join(sentence.split()[:6]) for sentence in prose])
    starts = [
        (OURS, _ours(made), sentences[0]),
        (
            EARLIER,
            _ours(made, tree=made / "release"),
            _tensors("exported", models.inputs_with_rows(exported, 16)),
        ),
        *((PEER, _peer(made, model), sentences[0]) for model in (prepacked, exported / "model.onnx")),
    ]
    answers = {}
    for name, setup, request in starts * 3 * rounds:
        with running(setup) as server:
            answers[name] = json.loads(first_answer(server.port, request).body)
            keep_best(results, START, name, time.perf_counter() - server.started)
    ours, theirs = (base64.b64decode(answers[name]["data"][0]["embedding"]) for name in (OURS, PEER))
    np.testing.assert_allclose(np.frombuffer(ours, "f4"), np.frombuffer(theirs, "f4"), atol=1e-4)

    # Each contender's figure is the best of its configurations: the cores in one run, or one in each.
    split = {"workers": 2, "threads": 1, "batch": CLIENTS // 2}
    # They take turns, and each has as many, since the machine's speed drifts.
    turns = zip([(), ("--threads", 1)] * 2, [{}, split, {"wait": 5}, split | {"run": 4}], strict=True)
    setups = [
        setup
        for threads, options in turns
        for setup in (
            (UNBATCHED, _ours(made, "--max-batch", 1, *threads)),
            (OURS, _ours(made, *threads)),
            (PEER, _peer(made, prepacked, **options)),
        )
    ]
    for name, setup in setups * rounds:
        with running(setup) as server:
            first_answer(server.port, sentences[0])
            keep_best(results, LONE, name, _latency(server.port, sentences[:40]))
            keep_best(results, QUERY, name, _time_for_each(server.port, queries))
            keep_best(results, SENTENCE, name, _time_for_each(server.port, sentences))
    _overload(results, OURS, _ours(made, "--threads", 1, "--timeout", DEADLINE), sentences)
    _overload(results, ALL_THREADS, _ours(made, "--timeout", DEADLINE), sentences)
    # Its queue is as long as it can empty in time. With its default of 1,024, next to nothing is answered.
    queue = "--capacity", int(DEADLINE / results[SENTENCE][PEER] / 2)
    _overload(results, PEER, _peer(made, prepacked, "--timeout", 1000 * DEADLINE, *queue, **split), sentences)


def _overload(results: dict, name: str, setup: Setup, requests: list[bytes]) -> None:
    """All get the same rate, which goes by our capacity."""
    with running(setup) as server:
        first_answer(server.port, requests[0])
        if name == OURS:
            capacity = min(
                _time_for_each(server.port, requests, clients) for clients in (CLIENTS, 2 * CLIENTS)
            )
            results[IN_TIME] = {"limit": capacity}
        processes = list(map(psutil.Process, server.pids()))

        def resident() -> int:
            """Reading PSS would hold up both the load and the server."""
            return sum(process.memory_info().rss for process in processes)

        rate, held = OVERLOAD_FACTOR / results[IN_TIME]["limit"], []
        replies = at_rate(server.port, requests, rate, OVERLOAD_SECONDS, lambda: held.append(resident()))
    in_time = sum(reply.status == 200 and reply.seconds <= DEADLINE for reply in replies)
    keep_best(results, IN_TIME, name, OVERLOAD_SECONDS / max(in_time, 1))
    keep_best(results, UNANSWERED, name, sum(not reply.status for reply in replies))
    keep_best(results, GROWTH, name, max(held[15:]))
    if name == OURS:
        results[GROWTH]["limit"] = max(held[:15])


def _trivial(results: dict, made: Path, rounds: int) -> None:
    import fbmodel

    g = fbmodel.GraphBuilder()
    g.output(g.Neg(g.input("x", "float32", ["batch", 16])), "y")
    fbmodel.save(g.model(), made / "models/trivial.fbm")
    requests = [_tensors("trivial", {"x": np.ones((1, 16), "f4")})]
    for name, tree in [(OURS, ROOT), (EARLIER, made / "release")] * rounds:
        with running(_ours(made, tree=tree)) as server:
            first_answer(server.port, requests[0])
            keep_best(results, TRIVIAL_LONE, name, _latency(server.port, requests))
            keep_best(results, TRIVIAL_MANY, name, _time_for_each(server.port, requests))


def _workers(results: dict, place: Path, made: Path) -> None:
    weights, path = (place / "model.fbm").stat().st_size, made / "models/large.fbm"
    request = _tensors("large", models.inputs_with_rows(place, 8))
    results[MEMORY] = {"limit": weights}
    for name, tree in ((OURS, ROOT), (EARLIER, made / "release")):
        _fbmodel(ROOT, "convert", place / "model.fbm", path, *["--prepare"] * (name == OURS))
        _fbmodel(tree, "prepare", path)
        with running(_ours(made, "--workers", WORKERS, tree=tree)) as server:
            first_answer(server.port, request)
            while sum(memory(pid, "Rss") > weights for pid in server.pids()) < WORKERS:
                in_turn(server.port, [request], 4 * WORKERS, 1)
            results[MEMORY][name] = server.memory()
