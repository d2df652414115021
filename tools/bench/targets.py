"""What we aim for, as ratios between figures of one run."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from tools.bench import (
    adapters,
    bases,
    building,
    chat,
    chat_sides,
    checkpoints,
    checks,
    generation,
    overlays,
    quality,
    remote,
    server,
    tasks,
    text,
    view,
)
from tools.bench.models import CAPTURED, MATMUL, MINILM, RESNET, SERVED, SMOLLM
from tools.bench.processors import AVX2, AVX512, CLASSES
from tools.bench.routes import BLOCKED, EXTERNAL, PEERS, PREPACKED, UNPREPARED

SAFETENSORS = ("safetensors numpy", "safetensors torch")
ENGINE, LIMIT = (EXTERNAL, PREPACKED), ("limit",)
FASTEST = "the fastest peer"
SCALED_TASKS = (
    "open",
    "one tensor",
    "all tensors",
    "every byte, warm",
    "save",
    "convert",
    "verify",
    "identify",
    "graph open",
    "graph open and walk",
    *(row.removesuffix(": {}") for row in (view.WRITE, view.SIZE, view.OPEN, view.USE)),
)


class Outcome(NamedTuple):
    target: str
    measured: str
    met: bool


# The row, whom we compare with, and how many times as fast we must be.
FASTER = [
    ("one tensor: 300 tensors", SAFETENSORS, 1.5),
    ("one tensor: 10,000 tensors", SAFETENSORS, 25),
    ("one tensor: 100,000 tensors", SAFETENSORS, 75),
    ("all tensors: 100,000 tensors", SAFETENSORS, 2),
    ("save: 100,000 tensors", SAFETENSORS, 2),
    ("save: 1 GiB", SAFETENSORS, 1.1),
    ("graph open: 100,000 nodes", ("onnx.load",), 100),
    ("graph open and walk: 100,000 nodes", ("onnx.load",), 1),
    (f"first answer, warm: {MINILM}", PEERS, 1.5),
    (f"first answer, warm: {RESNET}", PEERS, 1),
    (f"first answer, warm: {MATMUL}", PEERS, 4),
    (f"first answer, warm: {SMOLLM}", PEERS, 3),
    *((f"first answer, cold: {name}", PEERS, 1 if name == RESNET else 2) for name in SERVED),
    *((f"process start to first answer: {name}", PEERS, 1) for name in (MATMUL, SMOLLM)),
    (text.FIRST_EMBEDDING, (text.LIBRARY,), 10),
    *((text.FIRST_EMBEDDING, (peer,), 1) for peer in ENGINE),
    *((text.EMBEDDING, (peer,), 1) for peer in (text.LIBRARY, *ENGINE)),
    (text.FIRST_TOKEN, (text.GENAI,), 1),
    *(
        (text.TOKEN.format(kind, n), (text.GENAI,), 0.9)
        for kind in ("float32", "int4")
        for n in text.CONTEXTS
    ),
    *((tasks.FIRST.format(name), (tasks.REFERENCE,), 5) for name in tasks.WORKLOADS),
    *((tasks.FURTHER.format(name), (tasks.REFERENCE,), 1) for name in tasks.WORKLOADS),
    *((checkpoints.OPEN.format(name), (checkpoints.SAFE,), 5) for name in checkpoints.WORKLOADS),
    *((checkpoints.START.format(name), (checkpoints.SAFE,), 10) for name in checkpoints.WORKLOADS),
    (server.START, (server.EARLIER,), 3),
    (server.START, (server.PEER,), 1),
    (server.SENTENCE, (server.UNBATCHED,), 2),
    (server.SENTENCE, (server.PEER,), 1),
    (server.TRIVIAL_LONE, (server.EARLIER,), 1),
    (server.TRIVIAL_MANY, (server.EARLIER,), 1),
]
# The row, whom we compare with, what to call them, and how many times their figure ours may be.
AT_MOST = [
    ("save: 1 GiB", LIMIT, "a plain write", 1.15),
    ("prefetch, cold: 1 GiB", LIMIT, "a plain read", 1.1),
    ("verify: 1 GiB", LIMIT, "bare XXH3", 1.2),
    ("import: package", LIMIT, "numpy", 1.3),
    *((f"process start to first answer: {name}", PEERS, FASTEST, 1.05) for name in (MINILM, RESNET)),
    *((f"first answer, warm: {name}", (BLOCKED,), "the blocked release", 1) for name in SERVED),
    *(
        (checks.ROW.format(state, cache, name), *bound)
        for state, cache, bound in (
            (checks.CHECKED, "warm", ((checks.BEFORE,), "that without checks", 1.03)),
            (checks.CHECKED, "cold", ((checks.BEFORE,), "that without checks", 1.03)),
            (checks.UNCHECKED, "warm", (LIMIT, "that without checks and a pass of hashing", 1)),
            (checks.UNCHECKED, "cold", ((checks.BEFORE,), "that without checks", 1.1)),
        )
        for name in SERVED
    ),
    *((f"file size: {name}", (UNPREPARED,), "the unprepared file", 1.05) for name in SERVED),
    *((f"file size: captured {name}", (UNPREPARED,), "the unprepared file", 1.05) for name in CAPTURED),
    *((f"captured latency: {name}", (EXTERNAL,), "the stock export", 1.1) for name in CAPTURED),
    ("memory, 4 running: 500 MB MatMul", LIMIT, "the weights", 1.35),
    ("store: list and first answer", LIMIT, "a second", 1),
    ("store descriptors: peak while cycling", LIMIT, "the limit", 1),
    ("store memory: peak growth while cycling", LIMIT, "the budget", 1),
    (overlays.DISK, LIMIT, "the base and the changes", 1.1),
    (overlays.FIRST_ANSWER, (overlays.WHOLE,), "a whole file", 1.2),
    *((row, (overlays.WHOLE,), "a whole file", 1) for row in overlays.WRITES.values()),
    *((adapters.TOKEN.format(name), (adapters.BASE,), "the base", 1.15) for name in adapters.WORKLOADS),
    *((adapters.DISK.format(name), LIMIT, "2 MB", 1) for name in adapters.WORKLOADS),
    (overlays.EDIT_WRITES, LIMIT, "a megabyte", 1),
    (overlays.SLICE, LIMIT, "those rows", 1.1),
    *(
        (bases.FIRST.format(model, state), (bases.WHOLE,), "a whole file", 1.1)
        for model in bases.MODELS
        for state in bases.STATES
    ),
    (text.BUILD, LIMIT, "a minute", 1),
    (view.WRITE.format(view.MINILM), LIMIT, "a second", 1),
    (view.SIZE.format(view.MINILM), LIMIT, "a megabyte", 1),
    (remote.REQUESTS, LIMIT, "ten", 1),
    (remote.FETCHED, LIMIT, "their bytes", 2),
    *(
        (remote.WHOLE.format(link, job), LIMIT, "a plain download", 1.2)
        for link in remote.LINKS
        for job in remote.JOBS
    ),
    (server.LONE, (server.UNBATCHED,), "the unbatched", 1.1),
    (server.IN_TIME, LIMIT, "that at capacity", 1.25),
    (server.GROWTH, LIMIT, "that of the first 15 s", 1.05),
    (server.MEMORY, LIMIT, "the weights", 1.4),
]
LATENCY = {
    AVX512: {MINILM: 1.1, RESNET: 1.05, MATMUL: 1.05, SMOLLM: 1.1},
    AVX2: dict.fromkeys(SERVED, 1.1),
}
# Of the large model's worker, beside its keys and values.
GENERATION_MEMORY = 100e6
PRIVATE_SHARE = dict.fromkeys(SERVED, 0.1) | {MATMUL: 0.01}
TEN_TIMES = [
    ("10,000 tensors", "100,000 tensors"),
    ("100 MiB", "1 GiB"),
    ("10,000 nodes", "100,000 nodes"),
    *view.SCALED,
]


def outcomes(results: dict) -> Iterator[Outcome]:
    for row, peers, factor in FASTER:
        if row in results:
            ratio = min(results[row][peer] for peer in peers) / results[row]["fbmodel"]
            peer = FASTEST if peers == PEERS else peers[0].removesuffix(" numpy")
            yield Outcome(f"{row}, at least {factor}x as fast as {peer}", f"{ratio:.3g}x", ratio >= factor)
    for row, peers, label, factor in AT_MOST:
        if row in results:
            ratio = results[row]["fbmodel"] / min(results[row][peer] for peer in peers)
            yield Outcome(f"{row}, at most {factor}x {label}", f"{ratio:.2f}x", ratio <= factor)
    yield from _latency_outcomes(results)
    yield from _building_outcomes(results)
    yield from _generation_outcomes(results)
    yield from _chat_outcomes(results)
    yield from itertools.starmap(Outcome, quality.outcomes(results))
    for row, values in results.items():
        if row.startswith("unprepared compile"):
            ratio = values[UNPREPARED] / values[EXTERNAL]
            yield Outcome(f"{row}, at most 1x ONNX Runtime", f"{ratio:.2f}x", ratio <= 1)
        if row.startswith(("added memory", "time to identify")):
            ratio = values["fbmodel"] / values["limit"]
            yield Outcome(f"{row}, within its budget", f"{ratio:.2f}x", ratio <= 1)
    if text.SIMILARITY in results:
        sizes, least = results[text.SIZE.format(MINILM)], results[text.SIMILARITY]["fbmodel, int8"]
        ratio = sizes["fbmodel, int8"] / sizes["fbmodel"]
        yield Outcome("int8 MiniLM, at most 0.3x the size", f"{ratio:.3f}x", ratio <= 0.3)
        yield Outcome("int8 MiniLM, a cosine similarity of at least 0.99", f"{least:.4f}", least >= 0.99)
    if server.UNANSWERED in results:
        lost = results[server.UNANSWERED]["fbmodel"]
        yield Outcome("overload: every request gets an answer or a refusal", f"{lost} get none", not lost)
    for row in filter(results.__contains__, map(bases.SIZE.format, bases.MODELS)):
        share = results[row]["fbmodel, prepared"] / results[row]["limit"]
        yield Outcome(f"{row}, prepared, under 1% of its safetensors", f"{share:.2%}", share < 0.01)
    if held := results.get(overlays.MEMORY):
        each = (held["fbmodel"] - 1.1 * held["limit"]) / overlays.TUNES / 1e6
        target = f"{overlays.MEMORY}, at most 1.1x the base and the changes, and 5 MB each"
        yield Outcome(target, f"{each:.1f} MB each", each <= 5)
    for name, share in PRIVATE_SHARE.items():
        if f"private memory: {name}" in results:
            ratio = (
                results[f"private memory: {name}"]["fbmodel"] / results[f"memory, 1 running: {name}"]["limit"]
            )
            yield Outcome(
                f"private memory: {name}, at most {share:.0%} of the weights", f"{ratio:.1%}", ratio <= share
            )
    for small, large in TEN_TIMES:
        growth = {
            task: results[f"{task}: {large}"]["fbmodel"] / results[f"{task}: {small}"]["fbmodel"]
            for task in SCALED_TASKS
            if f"{task}: {small}" in results and f"{task}: {large}" in results
        }
        if growth:
            worst = max(growth, key=growth.get)
            yield Outcome(
                f"{large} cost at most 12x {small}", f"{growth[worst]:.1f}x ({worst})", growth[worst] <= 12
            )


def _building_outcomes(results: dict) -> Iterator[Outcome]:
    for model, way in itertools.product(building.MODELS, building.WAYS):
        if held := results.get(row := building.MEMORY.format(model, way)):
            peak, most = held["fbmodel"] / 1e9, held["limit"] / 1e9
            yield Outcome(f"{row}, under {most:.0f} GB", f"{peak:.2f} GB", peak < most)
    for way in building.WAYS:
        small, large = (results.get(building.RATE.format(model, way)) for model in building.MODELS)
        if small and large:
            ratio = large["fbmodel"] / small["fbmodel"]
            target = f"build, {way}: each GB of {building.HUGE} takes no longer than one of {building.LARGE}"
            yield Outcome(target, f"{ratio:.2f}x", ratio <= 1)


def _latency_outcomes(results: dict) -> Iterator[Outcome]:
    """For each model and CPU class, the worst of its rows and threads."""
    for cpu, name in itertools.product(LATENCY, SERVED):
        task, factor = f"latency, {cpu}, ", LATENCY[cpu][name]
        ratios = {
            row.removeprefix(task).replace(f": {name}", ""): values["fbmodel"] / min(map(values.get, ENGINE))
            for row, values in results.items()
            if row.startswith(task) and f": {name}, " in row
        }
        if ratios:
            worst = max(ratios, key=ratios.get)
            target = f"latency, {cpu}: {name}, at most {factor}x ONNX Runtime's best"
            yield Outcome(target, f"{ratios[worst]:.2f}x ({worst})", ratios[worst] <= factor)


def _generation_outcomes(results: dict) -> Iterator[Outcome]:
    """The floors, and then the further aims."""
    every = itertools.product(generation.MODELS, generation.PRECISIONS, CLASSES)
    workloads = [
        w for w in itertools.starmap(generation.Workload, every) if w.row(generation.FIRST) in results
    ]
    for kind, targets in (("floor", _generation_floors), ("aim", _generation_aims)):
        for workload in workloads:
            for target, measured, met in targets(results, workload):
                yield Outcome(f"{kind}, {target}", measured, met)


def _generation_floors(results: dict, workload: generation.Workload) -> Iterator[Outcome]:
    is_large, is_int4 = workload.model == generation.LARGE, workload.precision == generation.INT4
    is_gguf = workload.precision == generation.Q4_K_M
    yield _beside_llama(results, workload.row(generation.FIRST), 1.3 if is_large or is_int4 or is_gguf else 1)
    yield _beside_llama(results, workload.row(generation.TOKEN), 1 / 1.1 if is_gguf else 1)
    yield _beside_llama(results, workload.row(generation.PROMPT), 1.3 if is_int4 else 1 / 1.25)
    if is_large:
        for row in map(workload.row, (generation.MEMORY, generation.LONG_MEMORY)):
            held, most = results[row]["fbmodel"], GENERATION_MEMORY
            yield Outcome(f"{row}, at most {most / 1e6:.0f} MB", f"{held / 1e6:.0f} MB", held <= most)
        written = max(results[row := workload.row(generation.CACHE)].values())
        yield Outcome(f"{row}, none", f"{written:,}", not written)


def _generation_aims(results: dict, workload: generation.Workload) -> Iterator[Outcome]:
    yield _beside_llama(results, workload.row(generation.FIRST), 3)
    token = results[row := workload.row(generation.TOKEN)]
    ratio = token["fbmodel"] / token["limit"]
    yield Outcome(f"{row}, at most 1.15x one read of the weights", f"{ratio:.2f}x", ratio <= 1.15)
    for task in (generation.WARM, generation.PROMPT):
        yield _beside_llama(results, workload.row(task), 1.5)


def _beside_llama(results: dict, row: str, factor: float) -> Outcome:
    ratio = results[row][generation.PEER] / results[row]["fbmodel"]
    return Outcome(
        f"{row}, at least {factor:.3g}x as fast as {generation.PEER}", f"{ratio:.3g}x", ratio >= factor
    )


def _chat_outcomes(results: dict) -> Iterator[Outcome]:
    for model in (model for model in chat.MODELS if chat.TURN.format(model) in results):
        for task, other, label, factor in (
            (chat.TURN, chat_sides.NO_CACHE, "without the cache", 10),
            (chat.TURN, chat_sides.PEER, chat_sides.PEER, 1),
            (chat.MANY, chat.ONE_CLIENT, "one client", 2.5),
            (chat.MANY, chat_sides.PEER, chat_sides.PEER, 1),
        ):
            ratio = results[row := task.format(model)][other] / results[row]["fbmodel"]
            yield Outcome(f"{row}, at least {factor}x as fast as {label}", f"{ratio:.3g}x", ratio >= factor)
        for task, other, label, factor in (
            (chat.LONE, chat_sides.LIBRARY, "TextModel", 1.05),
            (chat.MASKED, chat.NO_SCHEMA, "that without one", 1.15),
        ):
            ratio = results[row := task.format(model)]["fbmodel"] / results[row][other]
            yield Outcome(f"{row}, at most {factor}x {label}", f"{ratio:.3f}x", ratio <= factor)
        for row in (chat.EMBEDDING.format(model, clients) for clients in chat.EMBEDDING_CLIENTS):
            share = results[row][chat.NO_CHATS] / results[row]["fbmodel"]
            yield Outcome(f"{row}, at least 40% of the rate without them", f"{share:.1%}", share >= 0.4)
        wait, most = results[row := chat.HEALTH.format(model)]["fbmodel"], results[row]["limit"]
        yield Outcome(f"{row}, at most {most * 1e3:.0f} ms", f"{wait * 1e3:.0f} ms", wait <= most)


def is_peer(contender: str) -> bool:
    return contender != "limit" and not contender.startswith("fbmodel")


def is_won(values: dict[str, float]) -> bool:
    """We lead the fastest peer, or are within 5% of the limit."""
    peers = [value for name, value in values.items() if is_peer(name)]
    near_limit = "limit" in values and values["fbmodel"] <= 1.05 * values["limit"]
    return near_limit or (bool(peers) and values["fbmodel"] <= min(peers))
