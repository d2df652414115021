"""A summary's main facts in words, for the terminal and the page."""

from collections.abc import Iterator, Mapping
from typing import Any

from fbmodel.ir.plan import PLATFORM_KEYS, Platform
from fbmodel.wording import amount, counted, listed, size

Report = Mapping[str, Any]


def facts(report: Report) -> list[tuple[str, str]]:
    return [(label, text) for label, text in _facts(report) if text]


def _facts(report: Report) -> Iterator[tuple[str, str | None]]:
    version = f", version {report['version']}" if report["version"] else ""
    yield "format", report["format"] + version
    if names := report["unsafe_names"]:
        yield "unsafe", f"could run code in torch.load: {listed(names)}"
    yield "size", size(report["file_bytes"])
    if base := report["base"]:
        share = f"{base['borrowed_tensors']:,} of {counted(report['tensor_count'], 'tensor')}"
        yield "base", f"{base['path']}, from which it borrows {size(base['borrowed_bytes'])}: {share}"
    yield "hash", report["content_hash"]
    yield "producer", report["producer"]
    tied = f" ({report['tied_count']:,} tied)" if report["tied_count"] else ""
    yield "tensors", f"{report['tensor_count']:,}{tied}, with {amount(report['parameters'])} parameters"
    yield "dtypes", ", ".join(f"{dtype} {size(nbytes)}" for dtype, nbytes in report["dtypes"].items())
    if report["node_count"]:
        functions = [counted(len(report["functions"]), "function")] if report["functions"] else []
        yield "graph", ", ".join([counted(report["node_count"], "node"), *functions])
        yield "opsets", ", ".join(f"{domain} {number}" for domain, number in report["opsets"].items())
    if kernel := report["kernel"]:
        yield "kernel", kernel["path"] or f"none, so each process copies the matrices: {kernel['reason']}"


def describe_plan(plan: Report) -> tuple[str, str]:
    """What a plan is for, and how it runs."""
    notes = [] if plan["finished"] else ["optimized at each start"]
    if packed := plan["packed"]:
        notes.append(f"{counted(len(packed), 'weight')} packed, {size(sum(w['bytes'] for w in packed))}")
    return str(Platform(*(plan[field] for field in PLATFORM_KEYS))), "; ".join(notes) or (
        "" if plan["fits"] is False else "runs in place"
    )
