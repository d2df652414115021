"""Measure fbmodel beside its peers. Run it as tools/bench/run, on an otherwise idle Linux machine."""

import argparse
import compileall
import json
import os
from pathlib import Path

from tools.bench import (
    adapters,
    bases,
    budgets,
    building,
    chat,
    checkpoints,
    checks,
    generation,
    graphs,
    inference,
    latency,
    overlays,
    publishing,
    quality,
    remote,
    report,
    server,
    store,
    tasks,
    text,
    view,
    weights,
)
from tools.bench.measure import DEFAULT_FOLDER, NO_TELEMETRY, ROOT

SECTIONS = {
    "weights": weights,
    "checkpoints": checkpoints,
    "remote": remote,
    "graphs": graphs,
    "inference": inference,
    "checks": checks,
    "latency": latency,
    "store": store,
    "overlays": overlays,
    "adapters": adapters,
    "bases": bases,
    "building": building,
    "text": text,
    "tasks": tasks,
    "generation": generation,
    "quality": quality,
    "server": server,
    "chat": chat,
    "view": view,
    "budgets": budgets,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/bench/run", description=__doc__)
    parser.add_argument("--section", action="append", choices=SECTIONS, help="measure only this section")
    parser.add_argument(
        "--only", action="append", default=[], help='measure only this workload, such as "1 GiB" or int4'
    )
    parser.add_argument("--rounds", type=int, default=2, help="how many processes each contender gets")
    parser.add_argument(
        "--folder", type=Path, default=DEFAULT_FOLDER, help="scratch space on a real disk, 35 GB"
    )
    parser.add_argument("--write", action="store_true", help="put these sections' results in the docs")
    options = parser.parse_args()
    os.environ |= NO_TELEMETRY
    options.folder.mkdir(parents=True, exist_ok=True)
    # An installed package has its bytecode, and so do the peers.
    compileall.compile_dir(ROOT / "fbmodel", quiet=1)

    saved = options.folder / "results.json"
    sections = json.loads(saved.read_text()) if saved.exists() else {}
    measured = {}
    for name in options.section or SECTIONS:
        results = SECTIONS[name].measure(options.folder.resolve(), options.rounds, options.only)
        print(f"\n{report.markdown(report.figures(results))}", flush=True)
        sections.setdefault(name, {}).update(results)
        measured |= results
        saved.write_text(json.dumps(sections))
    print(f"\n{report.markdown(report.targets(measured))}")
    if options.write:
        publishing.publish({name: sections[name] for name in options.section or SECTIONS})


if __name__ == "__main__":
    main()
