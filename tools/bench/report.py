"""Results as Markdown tables and a chart, and their place in docs/performance.md."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Iterable
from pathlib import Path

from tools.bench import (
    adapters,
    bases,
    building,
    chat,
    checks,
    generation,
    llama_build,
    overlays,
    processors,
    quality,
    remote,
    server,
    view,
)
from tools.bench import text as text_models
from tools.bench.measure import ROOT
from tools.bench.targets import is_peer, is_won, outcomes

PAGE = ROOT / "docs/performance.md"
CHART = ROOT / "docs/performance.svg"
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
UNITS = {"s": 1, "ms": 1e-3, "µs": 1e-6, "MB": 1e6}
CHARTED = (
    *("one tensor: 100,000 tensors", "all tensors: 100,000 tensors", "save: 1 GiB"),
    *("graph open: 100,000 nodes", "first answer, warm: SmolLM2", "memory, 4 running: 500 MB MatMul"),
)
HEADLINES = {
    "one tensor: 100,000 tensors": "Open a file of 100,000 tensors and read one",
    "all tensors: SmolLM2": "Open SmolLM2-135M and take every tensor",
    "save: 1 GiB": "Save 1 GiB, ours with checksums",
    "first answer, warm: SmolLM2": "First answer of a prepared SmolLM2",
    "first answer, cold: SmolLM2": "The same with a cold disk cache",
    "first answer, warm: ResNet-50": "First answer of a prepared ResNet-50",
    "memory, 4 running: 500 MB MatMul": "Memory of four workers on 503 MB of weights",
    overlays.DISK: "Disk for twenty fine-tunes of MiniLM",
    text_models.FIRST_EMBEDDING: "From process start to MiniLM's first embedding",
    **{
        f"{task}: {model}, {precision}": f"{label}, SmolLM2-{model} in {precision}"
        for task, label, models in (
            (generation.FIRST, "From a path to the first token", generation.MODELS),
            (generation.TOKEN, "Each further token", [generation.LARGE]),
            (generation.PROMPT, "A prompt of 512 tokens", [generation.LARGE]),
        )
        for model in models
        for precision in generation.PRECISIONS
    },
    server.SENTENCE: "Time for each sentence that MiniLM embeds for 32 clients over HTTP",
    chat.TURN.format("360M"): "First token of a chat's next turn after 1,800 tokens, SmolLM2-360M",
    chat.MANY.format("360M"): "Time for each token that eight clients get over HTTP, SmolLM2-360M",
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


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(cells) + " |" for cells in [header, ["---"] * len(header), *rows])


def table(results: dict) -> str:
    present = {name for values in results.values() for name in values}
    names = sorted(present, key=lambda name: (not name.startswith("fbmodel"), name == "limit", name.lower()))
    tasks = list(dict.fromkeys(row.split(":")[0] for row in results))
    rows = [
        [
            row,
            *(figure(row, values[name]) if name in values else "" for name in names),
            "" if row.startswith(UNRANKED) or is_won(values) else "**lost**",
        ]
        for row, values in sorted(results.items(), key=lambda item: tasks.index(item[0].split(":")[0]))
    ]
    return _markdown(["Row", *names, ""], rows)


def target_table(results: dict) -> str:
    rows = [[target, measured, "met" if met else "**missed**"] for target, measured, met in outcomes(results)]
    return _markdown(["Target", "Measured", ""], rows)


def machine(packages: Iterable[str]) -> str:
    processor = re.search(r"model name\s*: (.*)", cpuinfo := Path("/proc/cpuinfo").read_text())
    vectors = "AVX-512" if "avx512f" in cpuinfo else "no AVX-512"
    gibibytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    versions = ", ".join(f"{name} {_version(name)}" for name in packages)
    return (
        f"Measured on {os.cpu_count()} cores of {processor[1] if processor else platform.machine()} with "
        f"{vectors} and {gibibytes:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}, {versions}."
    )


def _version(package: str) -> str:
    return llama_build.VERSION if package == llama_build.PACKAGE else importlib.metadata.version(package)


def _markers(name: str) -> tuple[str, str]:
    return f"<!-- {name} -->", f"<!-- end of {name} -->"


def unmarked(sections: Iterable[str]) -> list[str]:
    text = PAGE.read_text()
    return [name for name in sections if not all(marker in text for marker in _markers(name))]


def publish(sections: dict[str, dict]) -> None:
    """Replace what lies between the markers of these sections. The others stay, and so may be older."""
    for name, results in sections.items():
        block = "\n\n".join([machine(("numpy", *PACKAGES[name])), target_table(results), table(results)])
        _replace(PAGE, name, block)
    rows = _rows_of(PAGE.read_text())
    for page in (PAGE, ROOT / "README.md"):
        _replace(page, "headlines", _headlines(rows))
    draw({row: {name: _number(cell) for name, cell in rows[row].items() if name} for row in CHARTED}, CHART)


def _replace(page: Path, name: str, block: str) -> None:
    text, (start, end) = page.read_text(), _markers(name)
    page.write_text(f"{text[: text.index(start)]}{start}\n{block}\n{text[text.index(end) :]}")


def _headlines(rows: dict[str, dict[str, str]]) -> str:
    lines = []
    for row, label in HEADLINES.items():
        # Of a row that each class of processor has, the machine's own. A section may be unmeasured yet.
        endings = ("", *(f", {cpu}" for cpu in processors.CLASSES))
        if not (cells := next((rows[row + ending] for ending in endings if row + ending in rows), None)):
            continue
        peers = (name for name in cells if name and is_peer(name))
        best = min(peers, key=lambda name: _number(cells[name]))
        lines.append([label, cells["fbmodel"], f"{cells[best]}, {best}", cells.get("", "")])
    return _markdown(["On two cores; less is better", "fbmodel", "Best peer", ""], lines)


def _rows_of(page: str) -> dict[str, dict[str, str]]:
    """The cells of each row that the page has, by contender. The verdict has an empty name."""
    rows, names = {}, []
    for line in page.splitlines():
        row, *cells = [cell.strip() for cell in line.split("|")[1:-1]] or [""]
        if row == "Row":
            names = cells
        elif "fbmodel" in names and len(cells) == len(names):
            rows[row] = {name: cell for name, cell in zip(names, cells, strict=True) if cell}
    return rows


def _number(cell: str) -> float:
    number, unit = cell.replace(",", "").split()
    return float(number) * UNITS[unit]


def draw(results: dict, path: Path) -> None:
    import matplotlib

    matplotlib.use("agg")
    matplotlib.rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": "fbmodel", "font.size": 9, "axes.titlesize": 9}
    )
    from matplotlib import pyplot

    chart, panels = pyplot.subplots(2, 3, figsize=(13, 5.6), layout="constrained")
    for row, panel in zip(CHARTED, panels.flat, strict=True):
        values = dict(sorted(results[row].items(), key=lambda item: -item[1]))
        colours = [
            "#1b7f5c" if name == "fbmodel" else "#d5d8dc" if name == "limit" else "#85929e" for name in values
        ]
        bars = panel.barh(list(values), list(values.values()), color=colours)
        panel.bar_label(bars, [figure(row, value) for value in values.values()], padding=3)
        wide = max(values.values()) > 50 * min(values.values())
        panel.set(title=row + " (log scale)" * wide, xscale="log" if wide else "linear")
        panel.tick_params(which="both", bottom=False, labelbottom=False, left=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.margins(x=0.4)
    chart.suptitle("Shorter is better")
    chart.savefig(path, metadata={"Date": None})
