"""Generating text beside llama.cpp, which is built for the machine and has the same weights.

`SmolLM2-135M-Instruct` and `SmolLM2-1.7B-Instruct`, built in their own bfloat16, quantized to int4, and
prepared. In the Q4_K_M rows, llama.cpp made the GGUF file, and ours is built over it with `--base`. Both
sides run on two threads in fresh Python processes, with their libraries loaded and the page cache filled by a
plain read.

The peer is llama.cpp, compiled for this machine with all of its instructions. A machine with AVX-512 also
gets AVX2 rows, for which llama.cpp is compiled with only AVX2 and AVX-512 is hidden from our process.
llama.cpp gets the same weights: BF16, or the very blocks that our int4 has. It keeps keys and values in
float16, and may round activations to bfloat16. Each row has the best of its settings: flash attention on or
off, and in 4 bits repacking on or off. A setting that takes over 1.5 times its best on the long prompt is not
given that prompt again. The build adds one compiler barrier to its AMX code, without which GCC 12's build
crashes.

Rows:
- path to first token: from the path to the text of the first token, the tokenizer's loading included. The
  prompt has 16 tokens, and both sides must agree on them and on the answer. A round has three starts.
- prompts: the time to the first token. Our prompt cache is off, so each is read in full.
- each further token: the median of 24 steps. The limit is the quickest of twelve plain ways to read our
  weights on two threads.
- private memory: the anonymous memory added since the imports, less keys and values. Our imports take 29 MB,
  and llama.cpp's 21 MB.

A floor is the least that we accept, and an aim is what we tune toward. This section needs CMake, a C++
compiler and 35 GB of scratch space.
"""

import itertools
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tools.bench import llama_build, llama_files, llama_tools, processors, reading
from tools.bench.generation_worker import LONG, SHORT, START, THREADS
from tools.bench.measure import isolated, keep_best, python, warm
from tools.bench.models import reference_prose, smollm_folder
from tools.bench.routes import PREPARED, UNPREPARED

SMALL, LARGE = MODELS = ("135M", "1.7B")
BFLOAT16, INT4, Q4_K_M = PRECISIONS = ("bfloat16", "int4", "Q4_K_M")
# Q4_K_M with an importance matrix, which changes its answers and not its speed.
WEIGHTED, PEER = "Q4_K_M-weighted", "llama.cpp"
# Other chapters than those on which quality is measured, and how many characters of them.
_CALIBRATION = ("types", "compound", "import"), 20_000
FIRST, TOKEN = "path to first token", "each further token"
WARM, PROMPT = "warm 16-token prompt", "512-token prompt"
MEMORY, LONG_MEMORY = "private memory, short answer", "private memory, 512-token prompt"
CACHE = "bytes written to the cache"
# By the worker's names for them.
TASKS = {
    "first": FIRST,
    "token": TOKEN,
    "warm": WARM,
    "long": PROMPT,
    "memory": MEMORY,
    "long memory": LONG_MEMORY,
    "cache": CACHE,
}
# A process gives one first token but many of the rest, so a round has this many that only start.
EXTRA_STARTS = 2
# A setting of the peer that took this many times its best on the long prompt is not given that again.
HOPELESS = 1.5


class Workload(NamedTuple):
    model: str
    precision: str
    cpu: str

    def row(self, task: str) -> str:
        return f"{task}: {', '.join(self)}"


class Contender(NamedTuple):
    name: str
    file: Path
    settings: tuple[str, ...] = ()


def measure(folder: Path, rounds: int, only: list[str]) -> dict:
    results, place = {}, folder / "generation"
    place.mkdir(exist_ok=True)
    classes = processors.available(place)
    if only and not {*MODELS, *PRECISIONS, *classes} & set(only):
        return results
    axes = ([name for name in axis if name in only] or axis for axis in (MODELS, PRECISIONS, classes))
    for workload in itertools.starmap(Workload, itertools.product(*axes)):
        llama_build.built(folder, workload.cpu)
        contenders = _contenders(place, workload, classes[workload.cpu])
        rows = _contest(folder, workload, contenders, classes[workload.cpu], rounds)
        results |= {workload.row(task): rows[task] for task in TASKS.values()}
    return results


def unprepared(place: Path, model: str, precision: str) -> Path:
    """It takes minutes, so it is kept between runs."""
    if not (path := place / f"{model}-{precision}.fbm").exists():
        if precision in (Q4_K_M, WEIGHTED):
            theirs = _quantized_by_llama(place, model, precision)
            python("fbmodel", "build", theirs, path, "--base", theirs)
            return path
        if precision == BFLOAT16:
            python("fbmodel", "build", smollm_folder(model), path)
        else:
            options = "--quantize", precision, "--no-measure"
            python("fbmodel", "convert", unprepared(place, model, BFLOAT16), path, *options)
        path.with_suffix(".gguf").unlink(missing_ok=True)
    return path


def _quantized_by_llama(place: Path, model: str, precision: str) -> Path:
    if not (path := place / f"{model}-{precision}.gguf").exists():
        wide = place / f"{model}-converted.gguf"
        llama_tools.convert(place.parent, smollm_folder(model), f"SmolLM2-{model}-Instruct", wide)
        if precision == WEIGHTED:
            llama_tools.quantize_by_importance(wide, path, reference_prose(*_CALIBRATION))
        else:
            llama_tools.quantize(place.parent, wide, path)
        wide.unlink()
    return path


def _contenders(place: Path, workload: Workload, variables: dict[str, str]) -> list[Contender]:
    ours = unprepared(place, workload.model, workload.precision)
    if not (theirs := ours.with_suffix(".gguf")).exists():
        isolated(llama_files.write_gguf, ours, theirs)
    # A plan depends on the code and the class of processor, so it is made anew. It stays, for profiling.
    prepared = ours.with_stem(f"{ours.stem}-{workload.cpu}")
    prepared.unlink(missing_ok=True)
    base = ("--base", theirs) if workload.precision == Q4_K_M else ()
    python("fbmodel", "convert", ours, prepared, "--prepare", *base, variables=variables)
    os.sync()
    warm(prepared, ours, theirs)
    # llama.cpp has no other layout for bfloat16, so there is nothing to repack.
    repacking = [()] if workload.precision == BFLOAT16 else [(), ("--repack",)]
    peers = [Contender(PEER, theirs, (*one, *other)) for one in repacking for other in [(), ("--flash",)]]
    half = len(peers) // 2
    return [*peers[:half], Contender(PREPARED, prepared), *peers[half:], Contender(UNPREPARED, ours)]


def _contest(
    folder: Path, workload: Workload, contenders: list[Contender], variables: dict[str, str], rounds: int
) -> dict:
    """By task. The peer's settings share a name, so each row has the best of them."""
    rows, answers = {CACHE: {"limit": 0}}, set()
    extents = {contender: START if contender.name == UNPREPARED else LONG for contender in contenders}
    for turn, only_starts in enumerate([False, *[True] * EXTRA_STARTS] * rounds):
        long_times = {}
        for contender in contenders[:: -1 if turn % 2 else 1]:
            extent = START if only_starts else extents[contender]
            figures = _run(folder, workload.cpu, contender, extent, variables)
            answers.add((tuple(figures.pop("ids")), figures.pop("piece")))
            assert len(answers) == 1, f"{contender} has another prompt or first token: {answers}"
            _log(workload, contender, figures)
            if contender.name != PEER:
                rows[CACHE][contender.name] = max(figures["cache"], rows[CACHE].get(contender.name, 0))
            elif extent == LONG:
                long_times[contender] = figures["long"]
            for key in figures.keys() & TASKS.keys() - {"cache"}:
                keep_best(rows, TASKS[key], contender.name, figures[key])
        extents |= {c: SHORT for c, seconds in long_times.items() if seconds > HOPELESS * rows[PROMPT][PEER]}
        if not only_starts:
            holder = PEER if workload.precision == Q4_K_M else PREPARED
            weights = next(contender.file for contender in contenders if contender.name == holder)
            keep_best(rows, TOKEN, "limit", isolated(reading.read_time, weights, THREADS))
    return rows


def _run(folder: Path, cpu: str, contender: Contender, extent: str, variables: dict[str, str]) -> dict:
    options = "--folder", folder, "--cpu", cpu, "--extent", extent, *contender.settings
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        variables = variables | {"FBMODEL_CACHE_DIR": cache}
        # Only a file's first start checks it. The section on checks has what that costs.
        Path(cache, "checked").symlink_to(folder / "checked")
        printed = python("tools.bench.generation_worker", contender.file, *options, variables=variables)
        Path(cache, "checked").unlink()
        written = sum(path.stat().st_size for path in Path(cache).rglob("*") if path.is_file())
    return json.loads(printed) | {"cache": written}


def _log(workload: Workload, contender: Contender, figures: dict) -> None:
    """The table does not say which of the peer's settings won a row."""
    shown = ", ".join(f"{key} {value:.4g}" for key, value in figures.items())
    print(*workload, contender.name, *contender.settings, f"| {shown}", file=sys.stderr)
