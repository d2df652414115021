"""Serving beside ONNX Runtime on external data, and captured PyTorch models beside their stock export."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tools.bench.measure import isolated, keep_best, memory

SERVED = ("MiniLM", "ResNet-50", "500 MB MatMul")
CAPTURED = {"minilm": (1, 128), "resnet-50": (1, 224), "distilgpt2": (1, 64)}
WORKER = Path(__file__).with_name("worker.py")


def measure(folder: Path, rounds: int, only: list[str]) -> dict:
    results: dict = {}
    for name in [name for name in SERVED if name in only or not only]:
        place = _built(folder / name, build_served, name)
        weights = isolated(prepare, place)
        contenders = {
            "fbmodel": ("fbmodel", "model.fbm", "cache"),
            "fbmodel, not prepared": ("fbmodel", "model.fbm", "no-cache"),
            "ONNX Runtime": ("onnxruntime", "model.onnx", "no-cache"),
        }
        for contender, setup in list(contenders.items()) * (rounds + 3):
            with _worker(place, *setup, seconds=0.7) as (_, figures):
                for task, value in figures.items():
                    keep_best(results, f"{task}: {name}", contender, value)
        for contender, setup in contenders.items():
            for count in (1, 4):
                with contextlib.ExitStack() as stack:
                    processes = [stack.enter_context(_worker(place, *setup))[0] for _ in range(count)]
                    total = sum(memory(process, "Pss") for process in processes)
                results.setdefault(f"memory, {count} running: {name}", {"limit": weights})[contender] = total
    for name in [name for name in CAPTURED if name in only or not only]:
        place = _built(folder / f"captured {name}", build_captured, name)
        for contender, setup in [
            ("fbmodel", ("fbmodel", "model.fbm")),
            ("ONNX Runtime", ("onnxruntime", "model.onnx")),
        ] * (rounds + 1):
            with _worker(place, *setup, "no-cache", seconds=1.5) as (_, figures):
                keep_best(results, f"captured latency: {name}", contender, figures["latency"])
    return results


@contextlib.contextmanager
def _worker(
    place: Path, engine: str, model: str, cache: str, seconds: float = 0
) -> Iterator[tuple[int, dict]]:
    names = [path.stem for path in place.glob("*.npy")]
    command = [sys.executable, WORKER, engine, place / model, place, str(seconds), *names]
    environment = os.environ | {"FBMODEL_CACHE_DIR": str(place / cache)}
    start = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdout.readline() == b"answered\n"
        answered = time.perf_counter() - start
        values = map(float, process.stdout.readline().split())
        yield (
            process.pid,
            dict(
                zip(("compile", "private memory", "latency"), values, strict=True),
                **{"first answer": answered},
            ),
        )


def _built(place: Path, build, name: str) -> Path:
    """Models take minutes to export, so they are kept between runs."""
    if not (place / "model.fbm").exists():
        place.mkdir(exist_ok=True)
        isolated(build, place, name)
        os.sync()
    return place


def prepare(place: str) -> int:
    """Fill the cache, and return the size of the weights."""
    import fbmodel

    os.environ["FBMODEL_CACHE_DIR"] = f"{place}/cache"
    loaded = fbmodel.load(f"{place}/model.fbm")
    assert loaded.graph_compile_ahead(threads=1)
    os.sync()
    return sum(loaded.tensors.info(name).nbytes for name in loaded.tensors)


def build_served(place: str, name: str) -> None:
    import fbmodel

    onnx_path, random = f"{place}/model.onnx", np.random.default_rng(0)
    if name == "MiniLM":
        from huggingface_hub import hf_hub_download

        fbmodel.convert(
            hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), onnx_path, external_data=True
        )
        ids = random.integers(1000, 20_000, (1, 32))
        _save_inputs(place, {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})
    elif name == "ResNet-50":
        _export_stock(place, "resnet-50")
    else:
        g = fbmodel.GraphBuilder()
        x = g.input("x", "float32", ["batch", 2048])
        for layer in range(30):
            x = g.Tanh(g.MatMul(x, g.parameter(f"w{layer}", random.standard_normal((2048, 2048), "f4") / 45)))
        g.output(x, "y")
        fbmodel.save(g.model(), onnx_path, external_data=True)
        _save_inputs(place, {"x": random.standard_normal((8, 2048), "f4")})
    fbmodel.convert(onnx_path, f"{place}/model.fbm")


def build_captured(place: str, name: str) -> None:
    import fbmodel

    module, example, dynamic_shapes = _export_stock(place, name)
    fbmodel.save(fbmodel.torch.capture(module, (), example, dynamic_shapes), f"{place}/model.fbm")


def _export_stock(place: str, name: str) -> tuple:
    import torch

    from tools.bench.torch_models import RECIPES

    recipe = RECIPES[name]
    module, example = recipe.load(), recipe.inputs(*recipe.example)
    options = {"dynamic_shapes": recipe.dynamic_shapes, "external_data": True, "verbose": False}
    torch.onnx.export(module, (), f"{place}/model.onnx", kwargs=example, dynamo=True, **options)
    _save_inputs(place, {key: tensor.numpy() for key, tensor in recipe.inputs(*CAPTURED[name]).items()})
    return module, example, recipe.dynamic_shapes


def _save_inputs(place: str, inputs: dict) -> None:
    for name, array in inputs.items():
        np.save(f"{place}/{name}.npy", array)
