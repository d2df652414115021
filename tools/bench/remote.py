"""A remote file of 1 GiB, from a loopback server that adds 20 ms to each request.

A file of 1 GiB, with 300 tensors of 4 KiB in its middle, on a loopback server that waits 20 ms before each
answer. The counts for the small tensors include opening the file. The limit for a whole model is one request
by `urllib`, written to a file, with nothing checked. `prefetch` downloads into the cache and checks every
checksum, and `convert` writes a new `.fbm`.
"""

import contextlib
import http.server
import os
import re
import shutil
import threading
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tools.bench.measure import isolated, keep_best

DELAY, SMALL_TENSORS, SMALL_BYTES, LARGE_TENSORS = 0.02, 300, 4096, 256
# In bytes a second for each connection. Object stores give about this much.
STORE_RATE = 100e6
REQUESTS, FETCHED = (f"{what} for {SMALL_TENSORS} small tensors" for what in ("requests", "bytes fetched"))
WHOLE = "whole remote model, {}: {}"
LINKS, JOBS = {"loopback's speed": None, "100 MB/s a connection": STORE_RATE}, ("prefetch", "convert")


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self) -> None:
        time.sleep(DELAY)
        size, asked = (
            self.server.path.stat().st_size,
            re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""),
        )
        start, end = (int(asked[1]), min(int(asked[2]) + 1, size)) if asked else (0, size)
        self.server.sent.append(end - start)
        self.send_response(206 if asked else 200)
        self.send_header("Content-Range", f"bytes {start}-{end - 1}/{size}")
        self.send_header("Content-Length", str(end - start))
        self.send_header("ETag", '"1"')
        self.end_headers()
        began = time.perf_counter()
        with open(self.server.path, "rb") as file:
            for offset in range(start, end, 1 << 20):
                count = self.connection.sendfile(file, offset, min(1 << 20, end - offset))
                if self.server.rate:
                    time.sleep(
                        max(began + (offset + count - start) / self.server.rate - time.perf_counter(), 0)
                    )

    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def _serving(path: Path, rate: float | None) -> Iterator[tuple[str, list[int]]]:
    """Its URL, and the size of each answer."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        vars(server).update(path=path, rate=rate, sent=[])
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/{path.name}", server.sent
        finally:
            server.shutdown()


def measure(folder: Path, rounds: int, only: list[str]) -> dict:
    (scratch := folder / "remote").mkdir(exist_ok=True)
    isolated(write_model, path := scratch / "model.fbm")
    os.sync()
    variables = {"FBMODEL_CACHE_DIR": str(scratch / "out"), "no_proxy": "127.0.0.1"}
    with _serving(path, None) as (url, sent):
        isolated(timed, "small", url, "", variables=variables)
    results = {
        REQUESTS: {"fbmodel": len(sent), "limit": 10},
        FETCHED: {"fbmodel": sum(sent), "limit": SMALL_TENSORS * SMALL_BYTES},
    }
    for link, rate in [*LINKS.items()] * rounds:
        with _serving(path, rate) as (url, _):
            for job in ("download", *JOBS):
                (scratch / "out").mkdir(0o700)
                seconds = isolated(timed, job, url, scratch / "out/copy.fbm", variables=variables)
                shutil.rmtree(scratch / "out")
                for row in JOBS if job == "download" else [job]:
                    keep_best(
                        results, WHOLE.format(link, row), "limit" if job == "download" else "fbmodel", seconds
                    )
    shutil.rmtree(scratch)
    return results


def write_model(path: str) -> None:
    import fbmodel

    random = np.random.default_rng(0)
    tensors = {f"large.{n}": random.random(1 << 20, "f4") for n in range(LARGE_TENSORS // 2)}
    tensors |= {f"small.{n}": random.random(SMALL_BYTES // 4, "f4") for n in range(SMALL_TENSORS)}
    tensors |= {f"late.{n}": random.random(1 << 20, "f4") for n in range(LARGE_TENSORS // 2)}
    fbmodel.save(tensors, path)


def timed(job: str, url: str, target: str) -> float:
    """Imports are not timed."""
    import aiohttp  # noqa: F401
    import fsspec.implementations.http  # noqa: F401

    import fbmodel

    start = time.perf_counter()
    if job == "download":
        with urllib.request.urlopen(url) as response, open(target, "wb") as file:
            shutil.copyfileobj(response, file, 1 << 20)
    elif job == "convert":
        fbmodel.convert(url, target)
    else:
        names = [f"small.{n}" for n in range(SMALL_TENSORS)] if job == "small" else None
        fbmodel.load(url).prefetch(names)
    return time.perf_counter() - start
