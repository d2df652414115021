"""`fbmodel cache`."""

import datetime
from typing import Any

import click

from fbmodel.cli.output import Styled, json_option, print_json, print_line, print_table
from fbmodel.runtime.entry_reader import describe
from fbmodel.storage import cache_space, passed_checks
from fbmodel.storage.cache_folder import folder
from fbmodel.wording import counted, size


@click.command("cache")
@click.option("--clear", is_flag=True, help="Remove every entry. Running models are not disturbed.")
@json_option
def command(clear: bool, as_json: bool) -> None:
    """List the prepared and downloaded models in the cache, the most recently used first.

    FBMODEL_CACHE_DIR moves the cache, and FBMODEL_CACHE_LIMIT caps its size.

    JSON has folder, bytes, limit and entries. Each entry has path, kind, bytes, last_used, source, method and
    outputs. With --clear it has folder, removed and bytes.
    """
    if clear:
        removed = cache_space.trim(None)
        passed_checks.forget_all()
        freed = sum(entry.nbytes for entry in removed)
        if as_json:
            print_json({"folder": folder(), "removed": len(removed), "bytes": freed})
        else:
            print_line(f"{folder()}: removed {counted(len(removed), 'file')}, {size(freed)}")
        return
    entries = [_report(entry) for entry in cache_space.entries()]
    total, limit = sum(entry["bytes"] for entry in entries), cache_space.limit()
    if as_json:
        print_json({"folder": folder(), "bytes": total, "limit": limit, "entries": entries})
        return
    print_line(Styled(folder(), "bold"), f": {counted(len(entries), 'file')}, {size(total)} of {size(limit)}")
    print_table(map(_row, entries), "<><<<", "  ")


def _report(entry: cache_space.CachedFile) -> dict[str, Any]:
    used = datetime.datetime.fromtimestamp(entry.last_used).astimezone().isoformat(timespec="seconds")
    known = {"path": entry.path, "kind": entry.kind, "bytes": entry.nbytes, "last_used": used}
    return known | {"source": None, "method": None, "outputs": None} | describe(entry.path)


def _row(entry: dict[str, Any]) -> list[str | Styled]:
    outputs = f" -> {', '.join(entry['outputs'])}" if entry["outputs"] else ""
    return [
        entry["kind"],
        size(entry["bytes"]),
        entry["last_used"][:16].replace("T", " "),
        entry["source"] or Styled("damaged", "red"),
        (entry["method"] or "") + outputs,
    ]
