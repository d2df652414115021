"""`fbmodel edit`."""

import json
import os
from pathlib import Path
from typing import Any

import click

from fbmodel.cli.arguments import Assignment, allow_loss_option, base_option, limits_option
from fbmodel.cli.output import (
    LOCATION,
    Styled,
    json_option,
    making_folder_of,
    print_json,
    print_line,
    print_table,
    progress_bar,
    reporting_beside,
)
from fbmodel.cli.targets import file_target
from fbmodel.editing.edit import edit
from fbmodel.options import Limits
from fbmodel.storage.provenance import deriving_from, statuses_of
from fbmodel.wording import size

_STYLES = {"added": "green", "replaced": "yellow", "removed": "red"}

Pairs = tuple[tuple[str, Any], ...]


@click.command("edit")
@click.argument("model", type=LOCATION)
@click.option(
    "--set", "texts", multiple=True, type=Assignment(), metavar="KEY=TEXT", help="Set metadata to text."
)
@click.option(
    "--set-json",
    "values",
    multiple=True,
    type=Assignment(json.loads),
    metavar="KEY=JSON",
    help="Set metadata to a number, list or other JSON value.",
)
@click.option("--remove", "keys", multiple=True, metavar="KEY", help="Remove metadata.")
@click.option(
    "--set-asset",
    "files",
    multiple=True,
    type=Assignment(),
    metavar="NAME=FILE",
    help="Store a file as an asset.",
)
@click.option("--remove-asset", "names", multiple=True, metavar="NAME", help="Remove an asset.")
@click.option(
    "-o", "--output", type=LOCATION, callback=file_target, help="Write here, and leave MODEL as it is."
)
@base_option
@allow_loss_option
@limits_option
@json_option
def command(
    model: str,
    texts: Pairs,
    values: Pairs,
    keys: tuple[str, ...],
    files: Pairs,
    names: tuple[str, ...],
    output: str | None,
    base: str | None,
    allow_loss: bool,
    limits: Limits,
    as_json: bool,
) -> None:
    """Change MODEL's metadata and assets. Every option can be repeated.

    The file is checked as it is copied and then replaced atomically. All else in it stays as it was.
    """
    if not (texts or values or keys or files or names):
        raise click.UsageError(
            "nothing to do; give --set, --set-json, --remove, --set-asset or --remove-asset"
        )
    target = output or model
    sources = statuses_of(file for _, file in files if os.path.isfile(file))
    with reporting_beside(target), making_folder_of(target), deriving_from(sources):
        with progress_bar(f"Writing {target}") as progress:
            result = edit(
                model,
                metadata=dict(texts + values),
                assets={name: Path(file).read_bytes() for name, file in files},
                remove_metadata=keys,
                remove_assets=names,
                output=output or None,
                base=base,
                allow_loss=allow_loss,
                progress=progress,
                limits=limits,
            )
        if as_json:
            changed = [change._asdict() for change in result.changes]
            print_json({"path": target, "content_hash": result.content_hash, "changes": changed})
            return
        print_table(
            ([Styled(c.action, _STYLES[c.action]), Styled(c.part, "dim"), c.name] for c in result.changes),
            "<<<",
        )
        print_line("Wrote ", Styled(target, "bold"), Styled(f" ({size(result.total_bytes)})", "dim"))
