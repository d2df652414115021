"""The contenders of the chat benchmarks. All stay alive, so that they can take turns closely."""

import contextlib
import functools
import multiprocessing
import os
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tools.bench import generation, llama_build, llama_files, processors, text
from tools.bench.chat_load import Answer
from tools.bench.generation_worker import THREADS
from tools.bench.launching import Running, Setup, running, serving
from tools.bench.load import first_answer, gotten
from tools.bench.measure import isolated, python, warm

OURS, NO_CACHE, LIBRARY, PEER = "fbmodel", "fbmodel, no cache", "fbmodel, TextModel", "llama-server"
LIVE = "/v2/health/live"
SLOTS, _SLOT_TOKENS = 8, 2048


class Side(NamedTuple):
    """The peer's settings share a name. `files` are its weights."""

    name: str
    server: Running | None
    files: tuple[Path, ...]
    setting: str = ""


class Sides(NamedTuple):
    """`process` is where TextModel and the probes of health run."""

    ours: Side
    no_cache: Side
    library: Side
    peers: list[Side]
    process: ProcessPoolExecutor


@contextlib.contextmanager
def started(folder: Path, made: Path, model: str, template: str) -> Iterator[Sides]:
    program, (ours, embedder, theirs) = llama_build.server(folder), _files(folder, made, model)
    (template_file := made / "template.jinja").write_text(template)
    with contextlib.ExitStack() as stack:

        def start(setup: Setup, health: str) -> Running:
            server = stack.enter_context(running(setup))
            first_answer(server.port, gotten(health))
            return server

        def our_side(name: str, *options: object) -> Side:
            setup = serving(ours.parent, "--threads", THREADS, *options)
            return Side(name, start(setup, "/v2/models/chat/ready"), (ours, embedder))

        def peer(flash: str) -> Side:
            options = [
                *("--model", theirs, "--chat-template-file", template_file, "--flash-attn", flash),
                *("--threads", THREADS, "--parallel", SLOTS, "--ctx-size", SLOTS * _SLOT_TOKENS),
                # Its slots keep their prompts. To copy idle ones as well would only cost it time and memory.
                *("--cache-prompt", "--no-cache-idle-slots"),
                *("--offline", "--no-ui", "--host", "127.0.0.1", "--port"),
            ]
            server = start(Setup(options, program=(program,)), "/health")
            return Side(PEER, server, (theirs,), f"flash attention {flash}")

        process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        process.submit(processors.check_kernel, processors.own()).result()
        servers = our_side(OURS), our_side(NO_CACHE, "--prompt-cache", 0)
        yield Sides(*servers, Side(LIBRARY, None, (ours,)), [peer("off"), peer("on")], process)


def _files(folder: Path, made: Path, model: str) -> tuple[Path, Path, Path]:
    """Our generator and embedder, prepared anew, and the peer's file. What they are made from is kept."""
    (kept := folder / "generation").mkdir(exist_ok=True)
    generator = generation.unprepared(kept, model, generation.BFLOAT16)
    if not (theirs := generator.with_suffix(".gguf")).exists():
        isolated(llama_files.write_gguf, generator, theirs)
    if not (embedder := kept / "MiniLM.fbm").exists():
        python("fbmodel", "build", text.MINILM, embedder)
    (models := made / model).mkdir()
    files = models / "chat.fbm", models / "minilm.fbm"
    for source, prepared in zip((generator, embedder), files, strict=True):
        python("fbmodel", "convert", source, prepared, "--prepare")
    os.sync()
    warm(*files, theirs)
    return *files, theirs


def library_answer(path: Path, messages: list[dict], new_tokens: int) -> Answer:
    """What `TextModel.stream` does, with the counts that it does not give."""
    generator, sent = _text_model(path)._generator, time.perf_counter()
    made = generator.start(messages, max_tokens=new_tokens, temperature=0, eos_token_id=[])
    first, began = next(pieces := iter(made)), time.perf_counter()
    whole, ended = first + "".join(pieces), time.perf_counter()
    return Answer(sent, began, ended, whole, made.prompt_tokens, made.cached_tokens, made.new_tokens)


@functools.cache
def _text_model(path: Path):
    from fbmodel.text import TextModel

    return TextModel(path, THREADS)
