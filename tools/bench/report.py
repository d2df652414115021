"""Results as tables of text.

A row is lost unless fbmodel leads every peer or is within 5% of the limit.
"""

import importlib.metadata
import os
import platform
import re
from pathlib import Path

from tools.bench import (
    adapters,
    bases,
    building,
    chat,
    checks,
    llama_build,
    overlays,
    quality,
    remote,
    server,
    view,
)
from tools.bench import text as text_models
from tools.bench.targets import is_won, outcomes

PACKAGES = {
    "weights": ("safetensors", "ztensor", "gguf", "torch", "xxhash"),
    "checkpoints": ("torch",),
    "remote": ("aiohttp",),
    "graphs": ("onnx",),
    "inference": ("onnxruntime", "openvino"),
    "checks": ("onnxruntime", "xxhash"),
    "latency": ("onnxruntime",),
    "store": ("onnxruntime",),
    "overlays": ("onnxruntime", "safetensors"),
    "adapters": ("onnxruntime", "tokenizers"),
    "bases": ("onnxruntime", "tokenizers"),
    "building": ("torch", "transformers"),
    "text": ("onnxruntime", "tokenizers", "sentence-transformers", "onnxruntime-genai"),
    "tasks": ("onnxruntime", "torch", "transformers", "pillow", "av", "faster-whisper", "ctranslate2"),
    "generation": ("onnxruntime", "tokenizers", llama_build.PACKAGE),
    "quality": ("onnxruntime", llama_build.PACKAGE),
    "server": ("onnxruntime", "mosec", "uvicorn"),
    "chat": ("onnxruntime", "llguidance", llama_build.PACKAGE),
    "view": ("netron",),
    "budgets": (),
}
# These rows have no peer, or are held against a target of their own.
UNRANKED = (
    *(row.format("") for row in (adapters.DISK, adapters.TOKEN)),
    *("import", "store", "latency", "captured latency", "added memory", "time to identify"),
    *("unprepared compile", "file size", quality.AGREEMENT, quality.PERPLEXITY),
    *(row.removesuffix("{}, {}") for row in (building.TIME, building.RATE)),
    *(f"first answer, {state}" for state in (checks.CHECKED, checks.UNCHECKED)),
    *(overlays.FIRST_ANSWER, *overlays.WRITES.values(), overlays.EDIT_READS, overlays.EDIT_WRITES),
    *(bases.SIZE.format(""), bases.FIRST.partition(":")[0]),
    *(text_models.SIMILARITY, text_models.PERPLEXITY, text_models.SIZE.format("")),
    *(text_models.TOKEN.format("int8", context) for context in text_models.CONTEXTS),
    *(server.TRIVIAL_MANY, server.GROWTH, server.MEMORY, remote.FETCHED),
    *(row.partition(":")[0] for row in (chat.MASKED, chat.EMBEDDING, chat.BESIDE)),
    *(row.format("") for row in (view.WRITE, view.SIZE, view.OPEN, view.USE)),
)


def figure(row: str, value: float) -> str:
    if "descriptors" in row or row in (server.UNANSWERED, remote.REQUESTS):
        return str(value)
    if row in (text_models.SIMILARITY, text_models.PERPLEXITY) or row.startswith(quality.FIGURES):
        return f"{value:.4g}"
    if "memory" in row or row.startswith(("file size", "bytes")):
        return (
            f"{value / 1e3:.0f} kB"
            if value < 1e6 and row.startswith("bytes")
            else f"{value / 1e6:,.{int(value < 1e7)}f} MB"
        )
    scale, unit = (1, "s") if value >= 1 else (1e3, "ms") if value >= 1e-3 else (1e6, "µs")
    return f"{value * scale:.3g} {unit}" if value * scale < 999 else f"{value * scale:.0f} {unit}"


def markdown(table: list[list[str]]) -> str:
    header, *rows = table
    return "\n".join("| " + " | ".join(cells) + " |" for cells in [header, ["---"] * len(header), *rows])


def figures(results: dict) -> list[list[str]]:
    present = {name for values in results.values() for name in values}
    names = sorted(present, key=lambda name: (not name.startswith("fbmodel"), name == "limit", name.lower()))
    tasks = list(dict.fromkeys(row.split(":")[0] for row in results))
    rows = [
        [
            row,
            *(figure(row, values[name]) if name in values else "" for name in names),
            "" if row.startswith(UNRANKED) or is_won(values) else "lost",
        ]
        for row, values in sorted(results.items(), key=lambda item: tasks.index(item[0].split(":")[0]))
    ]
    return [["Row", *names, "Result"], *rows]


def targets(results: dict) -> list[list[str]]:
    rows = [[target, measured, "met" if met else "missed"] for target, measured, met in outcomes(results)]
    return [["Target", "Measured", "Result"], *rows]


def machine(section: str) -> str:
    processor = re.search(r"model name\s*: (.*)", cpuinfo := Path("/proc/cpuinfo").read_text())
    vectors = "AVX-512" if "avx512f" in cpuinfo else "no AVX-512"
    gibibytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    versions = ", ".join(f"{name} {_version(name)}" for name in ("numpy", *PACKAGES[section]))
    return (
        f"{os.cpu_count()} cores of {processor[1] if processor else platform.machine()} with "
        f"{vectors} and {gibibytes:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}, {versions}"
    )


def _version(package: str) -> str:
    return llama_build.VERSION if package == llama_build.PACKAGE else importlib.metadata.version(package)
