"""One process of one contender of generation: python -m tools.bench.generation_worker MODEL.

A .gguf file is run by llama.cpp, and any other by fbmodel. It prints JSON, in seconds and bytes.
"""

import argparse
import json
import os
import statistics
import time
from pathlib import Path
from typing import Protocol

from tools.bench import llama_build, processors
from tools.bench.measure import DEFAULT_FOLDER, NO_TELEMETRY, best_time
from tools.bench.worker import private_bytes

THREADS, NEW_TOKENS = 2, 24
# With the chat template applied already, as llama.cpp's library cannot run one. It is 16 tokens.
PROMPT = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
LONG_PROMPT = list(range(100, 612))
# How far a process goes. Each includes those before it.
START, SHORT, LONG = EXTENTS = ("start", "short", "long")


class Engine(Protocol):
    def start(self, path: str, prompt: str) -> str:
        """From nothing loaded to the text of the first token."""

    def tokenize(self, prompt: str) -> list[int]: ...

    def restart(self, length: int) -> None:
        """Forget the sequence. A prompt of this length comes next."""

    def feed(self, ids: list[int]) -> int:
        """The likeliest next token."""

    def wipe_state(self) -> int:
        """Write to all room for keys and values, so that all of it is resident, and give its bytes."""


def figures(engine: Engine, path: str, extent: str) -> dict:
    before, start = private_bytes(), time.perf_counter()
    piece = engine.start(path, PROMPT)
    found = {"first": time.perf_counter() - start, "piece": piece, "ids": engine.tokenize(PROMPT)}
    if extent == START:
        return found

    def prompt_time(ids: list[int], **limits: float) -> float:
        return best_time(lambda: engine.feed(ids), lambda: engine.restart(len(ids)), **limits)

    def added_memory() -> int:
        state = engine.wipe_state()
        return private_bytes() - before - state

    found["warm"] = prompt_time(found["ids"], budget=0.5, least=3)
    found["token"] = _token_time(engine, found["ids"])
    found |= {"memory": added_memory(), "memory of imports": before}
    if extent == LONG:
        found["long"] = prompt_time(LONG_PROMPT, budget=2, least=1)
        found["long memory"] = added_memory()
    return found


def _token_time(engine: Engine, prompt: list[int]) -> float:
    engine.restart(len(prompt))
    token, times = engine.feed(prompt), []
    for _ in range(NEW_TOKENS):
        start = time.perf_counter()
        token = engine.feed([token])
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _engine(options: argparse.Namespace) -> Engine:
    if options.model.endswith(".gguf"):
        from tools.bench.llama_engine import Llama

        return Llama(options.cpu, THREADS, options.repack, options.flash)
    from tools.bench.our_engine import Ours

    return Ours(options.cpu, THREADS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--cpu", choices=processors.CLASSES, default=processors.own())
    parser.add_argument("--extent", choices=EXTENTS, default=LONG)
    parser.add_argument("--repack", action="store_true", help="llama.cpp copies weights to its own layout")
    parser.add_argument("--flash", action="store_true", help="llama.cpp uses flash attention")
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="where llama.cpp is built")
    options = parser.parse_args()
    os.environ |= NO_TELEMETRY
    if options.model.endswith(".gguf"):
        os.environ |= llama_build.built(options.folder.resolve(), options.cpu)
    print(json.dumps(figures(_engine(options), options.model, options.extent)))


if __name__ == "__main__":
    main()
