"""Files of tensors: open, read, save, convert, verify and identify.

Workloads:
- 300, 10,000 and 100,000 tensors: 1 KiB each.
- 100 MiB, 1 GiB: tensors of 4 MiB.
- MiniLM, GPT-2, SmolLM2: the safetensors files of `all-MiniLM-L6-v2` (91 MB), `gpt2` (548 MB) and
  `SmolLM2-135M-Instruct` (269 MB, bfloat16).

Rows:
- convert: safetensors to the contender's format. Limit: copying the file.
- save: to a new file, not synced. Ours includes its checksums. Limit: plain `write` calls.
- open: opens the file and its index. Ours checks the index's checksum. Limit: bare `mmap`.
- one tensor: opens, and reads every byte of one tensor of median size.
- all tensors: opens, and takes every tensor without reading it.
- identify: names the format of the safetensors file.
- every byte: opens, takes every tensor and finds its largest byte. Limit: the same over a bare `mmap`.
- verify: all structure and every checksum. Limit: bare XXH3 over a bare `mmap`.
- prefetch: brings the file into memory. Limit: plain `read` calls.

safetensors' numpy tensors are copies, so that column pays for reading the data in "all tensors". All other
columns give views. "Cold" means dropped from the guest's page cache; the host may still cache the disk.
`torch.load` has `mmap=True`, and `torch.save` its CRCs turned off. ztensor writes with 4 KiB alignment rather
than its default of 64 KiB. It always syncs the file, which no other writer here does. We can beat a plain
write because we allocate the file at once and hash on a second core.
"""

import functools
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np

from tools.bench.contenders import CONTENDERS
from tools.bench.measure import best_time, evict, isolated, keep_best

# The number of tensors, and of float32 elements in each.
SYNTHETIC = {
    "300 tensors": (300, 256),
    "10,000 tensors": (10_000, 256),
    "100,000 tensors": (100_000, 256),
    "100 MiB": (25, 1 << 20),
    "1 GiB": (256, 1 << 20),
}
REAL = {
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "GPT-2": "openai-community/gpt2",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
# Contenders that take seconds for each run are measured in the first round only.
CLOSE = ("fbmodel", "safetensors numpy", "ztensor", "limit")


def measure(folder: Path, rounds: int, only: list[str]) -> dict:
    results: dict = {}
    for workload in [name for name in (*SYNTHETIC, *REAL) if name in only or not only]:
        scratch = folder / "weights"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        name = isolated(write_source, workload, scratch)
        for contender in [*CONTENDERS, *CLOSE * (rounds - 1)]:
            print(f"{time.strftime('%X')} {workload}: {contender}", file=sys.stderr)
            for task, seconds in isolated(time_tasks, contender, scratch, name).items():
                keep_best(results, f"{task}: {workload}", contender, seconds)
        shutil.rmtree(scratch)
    return results


def write_source(workload: str, folder: str) -> str:
    """Write the safetensors file that all start from. Returns the name of a tensor of median size."""
    import fbmodel

    source = Path(folder, "source.safetensors")
    if workload in REAL:
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(REAL[workload], "model.safetensors"), source)
    else:
        count, size = SYNTHETIC[workload]
        values = np.random.default_rng(0).random((count, 16, size // 16), np.float32)
        fbmodel.save({f"model.layers.{n}.weight": values[n] for n in range(count)}, source)
    evict(source)
    CONTENDERS["limit"]().prefetch(source)
    tensors = fbmodel.load(source).tensors
    return sorted(tensors, key=lambda name: tensors.info(name).nbytes)[len(tensors) // 2]


def touch(tensors: list) -> int:
    """Read every byte."""
    total = 0
    for tensor in tensors:
        if not isinstance(tensor, np.ndarray):
            import torch

            tensor = tensor.reshape(-1).view(torch.uint8).numpy()
        total += int(np.frombuffer(tensor.reshape(-1).view(np.uint8), np.uint8).max())
    return total


def time_tasks(contender: str, folder: str, name: str) -> dict[str, float]:
    import fbmodel

    library, source = CONTENDERS[contender](), os.path.join(folder, "source.safetensors")
    path = os.path.join(folder, f"model.{library.suffix}")
    arrays = {key: array.copy() for key, array in fbmodel.load(source).tensors.items()}
    is_large = sum(array.nbytes for array in arrays.values()) / len(arrays) > 1 << 16
    expected = touch([arrays[name]])
    own = getattr(library, "own_form", dict)(arrays)

    def remove() -> None:
        Path(path).unlink(missing_ok=True)

    times = {}
    if is_large and hasattr(library, "convert"):
        times["convert"] = best_time(lambda: library.convert(source, path), remove)
    times["save"] = best_time(functools.partial(library.save, own, path), remove)
    del arrays, own
    # Every reader starts from a page cache that a plain read has filled, whatever its writer left there.
    evict(path)
    CONTENDERS["limit"]().prefetch(path)

    times["open"] = best_time(lambda: library.open(path))
    if hasattr(library, "one"):

        def read_one() -> None:
            assert touch([library.one(path, name)]) == expected

        times["one tensor"] = best_time(read_one)
        times["all tensors"] = best_time(lambda: library.all(path))
    if hasattr(library, "identify"):
        times["identify"] = best_time(lambda: library.identify(source), budget=0.1)
    if is_large:
        take_all = getattr(library, "all", None) or library.bytes_of
        times["every byte, warm"] = best_time(lambda: touch(take_all(path)))
        if hasattr(library, "verify"):
            times["verify"] = best_time(lambda: library.verify(path))
        times["every byte, cold"] = best_time(lambda: touch(take_all(path)), lambda: evict(path), least=2)
        if hasattr(library, "prefetch"):
            times["prefetch, cold"] = best_time(lambda: library.prefetch(path), lambda: evict(path), least=2)
    remove()
    return times
