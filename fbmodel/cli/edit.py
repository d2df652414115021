"""`fbmodel edit`."""

import json
import os
from pathlib import Path
from typing import Any

import click

from fbmodel.cli import output
from fbmodel.cli.arguments import Assignment, allow_loss_option, base_option, limits_option, repeatable
from fbmodel.cli.output import Styled
from fbmodel.cli.targets import file_target
from fbmodel.editing.edit import edit
from fbmodel.storage.permissions import deriving_from
from fbmodel.storage.provenance import statuses_of
from fbmodel.wording import size

_STYLES = {"added": "green", "replaced": "yellow", "removed": "red"}

Pairs = tuple[tuple[str, Any], ...]


@click.command("edit")
@click.argument("model", type=output.LOCATION)
@repeatable("--set", "texts", "KEY=TEXT", "Set metadata to text.", type=Assignment())
@repeatable("--set-json", "values", "KEY=JSON", "Set metadata to a JSON value.", type=Assignment(json.loads))
@repeatable("--remove", "keys", "KEY", "Remove metadata.")
@repeatable("--set-asset", "files", "NAME=FILE", "Store a file as an asset.", type=Assignment())
@repeatable("--remove-asset", "names", "NAME", "Remove an asset.")
@click.option(
    "-o",
    "--output",
    "copy",
    type=output.LOCATION,
    callback=file_target,
    help="Write here, in the format of its suffix.",
)
@base_option
@allow_loss_option
@limits_option
@output.json_option
def command(
    model: str,
    texts: Pairs,
    values: Pairs,
    keys: tuple[str, ...],
    files: Pairs,
    names: tuple[str, ...],
    copy: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Change MODEL's metadata and assets. Removals come first.

    The file is checked as it is copied, and then replaced atomically. All else in it stays as it was. Edits
    that run at once all take effect. A folder, a model in several files and an .npy file need -o. With -o and
    MODEL itself as --base, no weight is copied. A GGUF key keeps its type, unless you --remove it too.

    JSON has path, content_hash and changes. Each change has action, part and name.
    """
    if not (texts or values or keys or files or names):
        raise click.UsageError(
            "nothing to do; give --set, --set-json, --remove, --set-asset or --remove-asset"
        )
    target = copy or model
    sources = statuses_of(file for _, file in files if os.path.isfile(file))
    with output.reporting_beside(target), output.making_folder_of(target), deriving_from(sources):
        with output.progress_bar(f"Writing {target}") as progress:
            result = edit(
                model,
                metadata=dict(texts + values),
                assets={name: Path(file).read_bytes() for name, file in files},
                remove_metadata=keys,
                remove_assets=names,
                output=copy or None,
                progress=progress,
                **options,
            )
        if as_json:
            changed = [change._asdict() for change in result.changes]
            output.print_json({"path": target, "content_hash": result.content_hash, "changes": changed})
            return
        output.print_table(
            ([Styled(c.action, _STYLES[c.action]), Styled(c.part, "dim"), c.name] for c in result.changes),
            "<<<",
        )
        output.print_written(target, size(result.total_bytes))
