"""`fbmodel extract`."""

import os

import click

from fbmodel.cli.arguments import limits_option
from fbmodel.cli.output import LOCATION, Styled, json_option, print_json, print_line, print_table
from fbmodel.cli.targets import folder_target
from fbmodel.editing.extract import extract
from fbmodel.options import Limits
from fbmodel.wording import size


@click.command("extract")
@click.argument("model", type=LOCATION)
@click.argument("folder", type=LOCATION, callback=folder_target)
@click.argument("names", nargs=-1)
@click.option("--force", is_flag=True, help="Replace files that are there already, unless they are models.")
@limits_option
@json_option
def command(
    model: str, folder: str, names: tuple[str, ...], force: bool, limits: Limits, as_json: bool
) -> None:
    """Write MODEL's assets, or those in NAMES, into FOLDER. Nothing is written outside it.

    Nothing is written at all if an asset fails its checksum, if its name is no plain relative path, or if a
    symbolic link lies on that path. JSON is a list with the name, path and bytes of each.
    """
    written = extract(model, folder, names or None, force=force, limits=limits)
    if as_json:
        print_json([{"name": n, "path": path, "bytes": os.path.getsize(path)} for n, path in written.items()])
    elif written:
        print_table(([path, Styled(size(os.path.getsize(path)), "dim")] for path in written.values()), "<>")
    else:
        print_line(f"{model} has no assets")
