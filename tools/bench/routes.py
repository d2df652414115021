"""The contenders of inference: each way from a model's files to an answer, and what it needs beforehand."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tools.bench import against
from tools.bench.measure import isolated, python

PREPARED, CACHED, STORE, UNPREPARED = (
    "fbmodel",
    "fbmodel, cache entry",
    "fbmodel, ModelStore",
    "fbmodel, not prepared",
)
EXTERNAL, PREPACKED, OPENVINO = PEERS = ("ONNX Runtime", "ONNX Runtime, prepacked", "OpenVINO")
# What a process pays for each model but its first, once fbmodel has imported all that it needs.
IMPORTED = "fbmodel, all imported"
# The last release that rearranged matrices for the engine's kernels, with a file that it prepared itself.
BLOCKED, BLOCKED_COMMIT = "fbmodel, blocked release", "f750504f86c4e68f54c8fecef4f8d7c88287708b"
ALL = (PREPARED, IMPORTED, CACHED, STORE, UNPREPARED, BLOCKED, *PEERS)


class Route(NamedTuple):
    name: str
    engine: str
    model: Path
    cache: Path
    variables: dict[str, str]

    def environment(self) -> dict[str, str]:
        return self.variables | dict.fromkeys(("FBMODEL_CACHE_DIR", "BENCH_CACHE_DIR"), str(self.cache))

    def files(self) -> list[Path]:
        """The model, its external data and its cache."""
        cached = [path for path in self.cache.rglob("*") if path.is_file()]
        return [*self.model.parent.glob(f"{self.model.name}*"), *cached]


@contextlib.contextmanager
def made(place: Path, names: Iterable[str], variables: dict[str, str]) -> Iterator[dict[str, Route]]:
    """These routes to the model in `place`, for processes with these environment variables.

    What they save depends on the code and the CPU class, so it is never kept.
    """
    scratch = place / "made"
    shutil.rmtree(scratch, ignore_errors=True)
    portable, onnx, prepared = place / "model.fbm", place / "model.onnx", scratch / "prepared.fbm"
    # The engine, the file that it opens, and how to make what is missing.
    recipes = {
        PREPARED: ("fbmodel", prepared, write_prepared),
        IMPORTED: ("imported", prepared, write_prepared),
        CACHED: ("fbmodel", portable, fill_cache),
        STORE: ("store", prepared, write_prepared),
        UNPREPARED: ("fbmodel", portable, None),
        BLOCKED: ("fbmodel", scratch / "release/blocked.fbm", write_blocked),
        EXTERNAL: ("onnxruntime", onnx, None),
        PREPACKED: ("prepacked", scratch / "prepacked.onnx", write_prepacked),
        OPENVINO: ("openvino", onnx, None),  # Its first worker fills its cache.
    }
    try:
        routes, done = {}, {None}
        for name in names:
            engine, model, make = recipes[name]
            own = {"PYTHONPATH": str(model.parent)} if name == BLOCKED else {}
            route = routes[name] = Route(name, engine, model, scratch / f"cache of {name}", variables | own)
            route.cache.mkdir(mode=0o700, parents=True)
            if make not in done:
                isolated(make, place, model, variables=route.environment())
                done.add(make)
        os.sync()
        yield routes
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_prepared(place: str, model: str) -> None:
    import fbmodel

    fbmodel.convert(f"{place}/model.fbm", model, prepare=True)
    time.sleep(0.2)  # A check of a file that has only just changed is not remembered.
    fbmodel.verify(model)


def write_blocked(place: str, model: str) -> None:
    """That release's package goes beside the file, where its worker imports it from."""
    against.extract(BLOCKED_COMMIT, tree := Path(model).parent)
    python("fbmodel", "convert", f"{place}/model.onnx", model, "--prepare", tree=tree)


def fill_cache(place: str, model: str) -> None:
    import fbmodel

    assert fbmodel.load(model).graph_compile_ahead(threads=1)


def write_prepacked(place: str, model: str) -> None:
    import onnxruntime

    from fbmodel.runtime.session import SLOWING_OPTIMIZERS

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = model, 3
    for name, value in (
        ("optimized_model_external_initializers_file_name", f"{Path(model).name}.data"),
        ("optimized_model_external_initializers_min_size_in_bytes", "1024"),
        ("save_external_prepacked_constant_initializers", "1"),
    ):
        options.add_session_config_entry(f"session.{name}", value)
    # The peer gains by this as we do.
    options.add_session_config_entry(
        "optimization.disable_specified_optimizers", ";".join(SLOWING_OPTIMIZERS)
    )
    onnxruntime.InferenceSession(f"{place}/model.onnx", options, ["CPUExecutionProvider"])
