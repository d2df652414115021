"""Writing the page of `fbmodel view`, and using it in Chromium.

Writing is the whole of `fbmodel view MODEL -o PAGE`, from process start. MiniLM is built and prepared, the
tensors are of 1 KiB under dotted names, and the nodes are the chain of graphs.py. Opening is the page's load
in headless Chromium. The steps are to show each tab, sort and search the table, open a box and search the
graph, each until its frame is drawn. No peer writes such a page.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np

from tools.bench import graphs, text
from tools.bench.measure import best_time, child_environment, isolated, keep_best

WRITE, SIZE, OPEN, USE = (
    "write a page: {}",
    "bytes of a page: {}",
    "open a page: {}",
    "slowest step in a page: {}",
)
MINILM = "MiniLM"
SCALED = [(f"10,000 {kind} viewed", f"100,000 {kind} viewed") for kind in ("tensors", "nodes")]
# Each is timed in the page, until the next frame has been drawn.
_SEARCH = "const box = document.querySelector('input'); box.value = 77; box.dispatchEvent(new Event('input'))"
_STEPS = (
    "location.hash = '#sizes'",
    "location.hash = '#tensors'",
    "document.querySelector('th button').click()",
    _SEARCH,
)
_GRAPH_STEPS = (
    "location.hash = '#graph'",
    "document.querySelector('.box:has(.chevron)').dispatchEvent(new Event('click'))",
    _SEARCH,
)
_TIMED = """
const [done, start] = [arguments[0], performance.now()];
{};
setTimeout(() => requestAnimationFrame(() => setTimeout(() => done((performance.now() - start) / 1000))));
"""


def measure(folder: Path, rounds: int, only: list[str]) -> dict:
    results: dict = {}
    (place := folder / "view").mkdir(exist_ok=True)
    for workload in [name for name in (MINILM, *SCALED[0], *SCALED[1]) if name in only or not only]:
        model, page = isolated(write_model, workload, place), place / "page.html"
        command = [sys.executable, "-m", "fbmodel", "view", model, "-o", page]
        for _ in range(rounds):
            keep_best(results, WRITE.format(workload), "fbmodel", best_time(lambda c=command: _run(c)))
            steps = _STEPS + _GRAPH_STEPS * ("tensors" not in workload)
            for row, seconds in zip((OPEN, USE), isolated(time_page, page, steps), strict=True):
                keep_best(results, row.format(workload), "fbmodel", seconds)
        results[SIZE.format(workload)] = {"fbmodel": page.stat().st_size}
    if WRITE.format(MINILM) in results:
        results[WRITE.format(MINILM)]["limit"], results[SIZE.format(MINILM)]["limit"] = 1, 10**6
    return results


def _run(command: list) -> None:
    subprocess.run(command, env=child_environment(), stdout=subprocess.DEVNULL, check=True)


def write_model(workload: str, folder: str) -> str:
    import fbmodel

    path = f"{folder}/graph.fbm"
    if workload == MINILM:
        fbmodel.save(fbmodel.transformers.build(text.MINILM), path, prepare=True)
    elif "nodes" in workload:
        graphs.write_graph(folder, _count(workload))
    else:
        names = (
            f"layers.{n // 8}.part{n // 2 % 4}.{('weight', 'bias')[n % 2]}" for n in range(_count(workload))
        )
        fbmodel.save({name: np.zeros((16, 16), np.float32) for name in names}, path)
    return path


def _count(workload: str) -> int:
    return int(workload.split()[0].replace(",", ""))


def time_page(page: str, steps: list[str]) -> tuple[float, float]:
    from tools.browser import chromium

    with chromium() as driver:
        driver.get(Path(page).as_uri())
        opened = driver.execute_script("return performance.getEntriesByType('navigation')[0].duration / 1000")
        slowest = max(driver.execute_async_script(_TIMED.format(step)) for step in steps)
        assert not driver.get_log("browser")
    return opened, slowest
