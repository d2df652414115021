"""Figures that have a fixed budget rather than a peer: private memory, and the time to identify a file.

Added memory is the peak of anonymous memory, sampled at each step of progress. Each file is identified by its
path, from the page cache. The limit is the budget that we set ourselves.
"""

import shutil
import statistics
import sysconfig
import time
from pathlib import Path

import numpy as np

import fbmodel
from tools.bench.measure import best_time, isolated, memory

IDENTIFY_BUDGET = 200e-6
MEMORY_BUDGETS = {"take every view of 1 GiB": 5e6, "save 1 GiB": 64e6, "convert 4 GiB of safetensors": 200e6}


def measure(folder: Path, rounds: int, only: list[str]) -> dict:
    place = folder / "budgets"
    shutil.rmtree(place, ignore_errors=True)
    place.mkdir()
    added = [*isolated(save_and_view, place)[::-1], isolated(convert, place)]
    results = {
        f"added memory: {task}": {"fbmodel": amount, "limit": budget}
        for (task, budget), amount in zip(MEMORY_BUDGETS.items(), added, strict=True)
    }
    for kind, seconds in isolated(identify, place).items():
        results[f"time to identify: {kind}"] = {"fbmodel": seconds, "limit": IDENTIFY_BUDGET}
    shutil.rmtree(place)
    return results


def _peak_added(work) -> int:
    """The most anonymous memory that `work(progress)` adds, sampled at each step of its progress."""
    samples = [memory("self", "Anonymous")]
    kept = work(lambda *_: samples.append(memory("self", "Anonymous")))
    peak = max(*samples, memory("self", "Anonymous")) - samples[0]
    del kept
    return peak


def save_and_view(place: str) -> tuple[int, int]:
    tensors, path = {f"t{n}": np.full(1 << 20, n, "f4") for n in range(256)}, f"{place}/gibibyte.fbm"
    saving = _peak_added(lambda progress: fbmodel.save(tensors, path, progress=progress))
    return saving, _peak_added(lambda _: dict(fbmodel.load(path).tensors))


def convert(place: str) -> int:
    source, target = Path(place, "large.safetensors"), Path(place, "large.fbm")
    fbmodel.save({f"t{n}": np.broadcast_to(np.float32(n), (1 << 24,)) for n in range(64)}, source)
    added = _peak_added(lambda progress: fbmodel.convert(source, target, progress=progress))
    target.unlink()
    return added


def identify(place: str) -> dict[str, float]:
    import torch
    from huggingface_hub import hf_hub_download

    weights = {f"layers.{n}.weight": np.zeros(4096, "f4") for n in range(300)}
    torch.save({name: torch.from_numpy(array) for name, array in weights.items()}, f"{place}/m.pt")
    np.savez(f"{place}/m.npz", **weights)
    fbmodel.save(weights, f"{place}/m.gguf", metadata={"tokens": [f"token{n}" for n in range(150_000)]})
    files = {
        "fbmodel, 1 GiB": f"{place}/gibibyte.fbm",
        "safetensors, 4 GiB": f"{place}/large.safetensors",
        "ONNX, MiniLM": hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        "PyTorch, 300 tensors": f"{place}/m.pt",
        "NPZ, 300 tensors": f"{place}/m.npz",
        "GGUF, 300 tensors and 150,000 tokens": f"{place}/m.gguf",
    }
    times = {kind: best_time(lambda path=path: fbmodel.identify(path)) for kind, path in files.items()}
    calls = []
    for path in [str(path) for path in Path(sysconfig.get_path("purelib")).rglob("*") if path.is_file()][::5]:
        fbmodel.identify(path)  # Brings it into the page cache.
        start = time.perf_counter()
        fbmodel.identify(path)
        calls.append(time.perf_counter() - start)
    return times | {"median file of site-packages": statistics.median(calls)}
