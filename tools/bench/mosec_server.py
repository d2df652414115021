"""The peer of the server benchmarks. Its settings come in BENCH_MOSEC."""

import base64
import json
import os

import mosec

from tools.bench import text_worker

SETTINGS = json.loads(os.environ["BENCH_MOSEC"])


class Embedder(mosec.Worker):
    def __init__(self) -> None:
        text_worker.THREADS, text_worker.BATCH = SETTINGS["threads"], SETTINGS["run"]
        self._embed = text_worker.embedder(SETTINGS["model"], SETTINGS["tokenizer"])

    def forward(self, requests: list[dict]) -> list[dict]:
        rows = self._embed([request["input"] for request in requests])
        return [{"data": [{"embedding": base64.b64encode(row).decode()}]} for row in rows]


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(
        Embedder, SETTINGS["workers"], SETTINGS["batch"], SETTINGS["wait"], "fork", route="/v1/embeddings"
    )
    server.run()
