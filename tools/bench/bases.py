"""A file that borrows its weights from a checkpoint's safetensors, beside the same model as a whole file.

SmolLM2 is built with `--base`, so that it borrows its weights from the checkpoint's safetensors, which are
the limit of its size. The first token is timed from a path in a new process, with the files in the page
cache, beside the same model converted to a whole file. Each figure is the best of five starts in each round.
A first start also checks every weight.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

from tools.bench.generation import MODELS
from tools.bench.generation_worker import START
from tools.bench.measure import keep_best, python, warm
from tools.bench.models import smollm_folder

WHOLE = "fbmodel, whole file"
SIZE, FIRST = "bytes over a checkpoint: {}", "first token over a checkpoint: {}, {}"
# A machine checks the weights at their first start, and remembers that.
PREPARED, UNPREPARED, UNCHECKED = STATES = ("prepared", "unprepared", "prepared, first start")
STARTS_IN_A_ROUND = 5


def measure(folder: Path, rounds: int, only: list[str]) -> dict:
    results: dict = {}
    for model in [name for name in MODELS if name in only or not only]:
        shutil.rmtree(place := folder / "bases", ignore_errors=True)
        place.mkdir()
        results |= contest(model, _built(model, place), rounds)
        shutil.rmtree(place)
    return results


def _built(model: str, place: Path) -> Path:
    """With the checkpoint behind a link, as a snapshot in the hub's cache."""
    (checkpoint := place / "checkpoint").symlink_to(smollm_folder(model))
    python("fbmodel", "build", checkpoint, built := place / "model.fbm", "--base", checkpoint)
    return built


def contest(model: str, built: Path, rounds: int) -> dict:
    """`built` has its base in the folder `checkpoint` beside it."""
    weights = sorted((checkpoint := built.with_name("checkpoint")).glob("*.safetensors"))
    python(
        "fbmodel",
        "convert",
        built,
        prepared := built.with_stem("prepared"),
        "--prepare",
        "--base",
        checkpoint,
    )
    sizes = {"fbmodel": built.stat().st_size, "fbmodel, prepared": prepared.stat().st_size}
    results = {SIZE.format(model): sizes | {"limit": sum(path.stat().st_size for path in weights)}}
    for overlay, options, states in (
        (built, (), [UNPREPARED]),
        (prepared, ["--prepare"], [PREPARED, UNCHECKED]),
    ):
        python("fbmodel", "convert", overlay, whole := built.with_stem("whole"), *options)
        os.sync()
        warm(overlay, whole, *weights)
        for state in states:
            contenders = {"fbmodel": overlay, WHOLE: whole}
            _first_tokens(results, FIRST.format(model, state), contenders, rounds, state != UNCHECKED)
    return results


def _first_tokens(
    results: dict, row: str, contenders: dict[str, Path], rounds: int, is_checked: bool
) -> None:
    pieces = set()
    with tempfile.TemporaryDirectory(dir=contenders[WHOLE].parent) as cache:
        for path in contenders.values() if is_checked else ():
            _start(path, cache)
        for turn in range(rounds * STARTS_IN_A_ROUND):
            for name, path in list(contenders.items())[:: -1 if turn % 2 else 1]:
                figures = _start(path, cache if is_checked else f"{cache}/{turn} {name}")
                keep_best(results, row, name, figures["first"])
                pieces.add(figures["piece"])
    assert len(pieces) == 1, f"the first tokens differ: {pieces}"


def _start(path: Path, cache: str) -> dict:
    variables = {"FBMODEL_CACHE_DIR": cache}
    return json.loads(python("tools.bench.generation_worker", path, "--extent", START, variables=variables))
