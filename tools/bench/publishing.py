"""Write results to docs/measurements/, and from there to the tables and the chart of the manual."""

import csv
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tools.bench import chat, generation, overlays, processors, quality, report, server, text
from tools.bench.measure import ROOT
from tools.bench.targets import is_peer

# By row, the figure of each contender.
Measured = dict[str, dict[str, str]]

DATA = ROOT / "docs/measurements"
PAGE, CHART, README = ROOT / "docs/performance.md", ROOT / "docs/performance.svg", ROOT / "README.md"
UNITS = {"s": 1, "ms": 1e-3, "µs": 1e-6, "MB": 1e6, "": 1}
CHARTED = (
    *("one tensor: 100,000 tensors", "all tensors: 100,000 tensors", "save: 1 GiB"),
    *("graph open: 100,000 nodes", "first answer, warm: SmolLM2", "memory, 4 running: 500 MB MatMul"),
)
# By the name of each table's markers, its rows and what it calls them.
TABLES = {
    "files": {
        "one tensor: 100,000 tensors": "Open a file of 100,000 tensors and read one",
        "one tensor: 100 MiB": "Open a file of 25 tensors and read one",
        "all tensors: SmolLM2": "Open SmolLM2-135M and take every tensor",
        "save: 1 GiB": "Save 1 GiB, ours with checksums",
        "identify: SmolLM2": "Identify a file",
        "checkpoint, all tensors: SmolLM2": "Open SmolLM2-135M as a PyTorch checkpoint",
        "graph open: 100,000 nodes": "Open a graph of 100,000 nodes",
    },
    "starting": {
        "first answer, warm: SmolLM2": "Load and run SmolLM2-135M's float32 graph once",
        "first answer, cold: SmolLM2": "The same with a cold page cache",
        "first answer, warm: ResNet-50": "Load and run ResNet-50 once",
        "latency, AVX-512, 2 threads: SmolLM2, 1 row": "A later run of SmolLM2-135M on 1 token",
        "latency, AVX-512, 2 threads: SmolLM2, 512 rows": "The same on 512 tokens",
        "memory, 4 running: 500 MB MatMul": "Memory of four workers on 503 MB of weights",
        overlays.DISK: "Disk for twenty fine-tunes of MiniLM",
    },
    "tasks": {
        text.FIRST_EMBEDDING: "From process start to MiniLM's first embedding",
        text.EMBEDDING: "Embed 400 sentences",
        "process start to first result: ViT": "From process start to ViT's first label",
        "process start to first result: Whisper": "From process start to Whisper's first transcript",
        "each further result: Whisper": "Each further transcript",
        "process start to first result: summary": "From process start to BART's first summary",
    },
    "generation": {
        f"{generation.FIRST}: 135M, bfloat16": "First token, SmolLM2-135M in bfloat16",
        f"{generation.TOKEN}: 135M, int4": "Each further token, SmolLM2-135M in int4",
        **{
            f"{task}: 1.7B, {precision}": f"{label}, SmolLM2-1.7B in {precision}"
            for task, label in (
                (generation.FIRST, "First token"),
                (generation.TOKEN, "Each further token"),
                (generation.PROMPT, "A prompt of 512 tokens"),
            )
            for precision in ("bfloat16", "int4")
        },
        "private memory, short answer: 1.7B, int4": "Private memory, SmolLM2-1.7B in int4",
        f"{quality.DIVERGENCE}: 1.7B": "KL divergence from bfloat16, SmolLM2-1.7B in int4",
    },
    "server": {
        server.SENTENCE: "Each sentence that MiniLM embeds for 32 clients",
        chat.TURN.format("360M"): "First token of a chat's next turn, after 1,800 tokens",
        chat.MANY.format("360M"): "Each token of eight chats at once, SmolLM2-360M",
        "private memory of the server: 360M": "Private memory of the chat server",
    },
}
LABELS = {row: label for table in TABLES.values() for row, label in table.items()}
HEADLINES = (
    *("one tensor: 100,000 tensors", "first answer, warm: SmolLM2", overlays.DISK),
    *(f"{generation.FIRST}: 135M, bfloat16", f"{generation.TOKEN}: 1.7B, int4", chat.MANY.format("360M")),
)


def publish(sections: dict[str, dict]) -> None:
    """The sections that are not given stay, and so may be older."""
    for name, results in sections.items():
        _write(name, report.figures(results))
        _replace_section("targets", name, report.targets(results)[1:])
        _replace_section("machines", name, [[report.machine(name)]])
    for path, content in pages().items():
        path.write_text(content, encoding="utf-8")
    rows = _measured()
    draw({row: {name: _number(cell) for name, cell in rows[row].items()} for row in CHARTED}, CHART)


def pages() -> dict[Path, str]:
    """The pages that show figures, with those of the data files between their markers."""
    rows, texts = _measured(), {}
    for path, tables in {PAGE: TABLES, README: {"headlines": HEADLINES}}.items():
        content = path.read_text(encoding="utf-8")
        for name, shown in tables.items():
            before, _, after = re.split(f"<!-- (?:end of )?{name} -->", content)
            table = report.markdown([["Less is better", "fbmodel", "Best peer", ""], *_lines(shown, rows)])
            content = f"{before}<!-- {name} -->\n{table}\n<!-- end of {name} -->{after}"
        texts[path] = content
    return texts


def _read(name: str) -> list[list[str]]:
    with open(DATA / f"{name}.csv", newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def _write(name: str, rows: list[list[str]]) -> None:
    with open(DATA / f"{name}.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def _replace_section(name: str, section: str, new: list[list[str]]) -> None:
    header, *rows = _read(name)
    rows = [row for row in rows if row[0] != section] + [[section, *row] for row in new]
    _write(name, [header, *sorted(rows, key=lambda row: list(report.PACKAGES).index(row[0]))])


def _measured() -> Measured:
    rows = {}
    for section, _ in _read("machines")[1:]:
        (_, *names, _), *lines = _read(section)
        for row, *cells, _ in lines:
            rows[row] = {name: cell for name, cell in zip(names, cells, strict=True) if cell}
    return rows


def _lines(shown: Iterable[str], rows: Measured) -> Iterator[list[str]]:
    for row in shown:
        # Of a row that each class of processor has, the machine's own.
        endings = ("", *(f", {cpu}" for cpu in processors.CLASSES))
        cells = next(rows[row + ending] for ending in endings if row + ending in rows)
        best = min(filter(is_peer, cells), key=lambda name: _number(cells[name]))
        is_lost = _number(cells["fbmodel"]) > _number(cells[best])
        yield [LABELS[row], cells["fbmodel"], f"{cells[best]}, {best}", "**lost**" * is_lost]


def _number(cell: str) -> float:
    number, _, unit = cell.replace(",", "").partition(" ")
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
        panel.bar_label(bars, [report.figure(row, value) for value in values.values()], padding=3)
        wide = max(values.values()) > 50 * min(values.values())
        panel.set(title=row + " (log scale)" * wide, xscale="log" if wide else "linear")
        panel.tick_params(which="both", bottom=False, labelbottom=False, left=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.margins(x=0.4)
    chart.suptitle("Shorter is better")
    chart.savefig(path, metadata={"Date": None})
