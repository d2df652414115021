"""`fbmodel extract`."""

import click

from fbmodel.api import load
from fbmodel.cli.output import LOCATION, Styled, json_option, print_json, print_line, print_table
from fbmodel.cli.reports.extraction import extract_assets
from fbmodel.cli.wording import size


@click.command("extract")
@click.argument("model", type=LOCATION)
@click.argument("folder", type=LOCATION)
@click.argument("names", nargs=-1)
@click.option("--force", is_flag=True, help="Replace files that are there already.")
@json_option
def command(model: str, folder: str, names: tuple[str, ...], force: bool, as_json: bool) -> None:
    """Write MODEL's assets, or those in NAMES, into FOLDER. Nothing is written outside it."""
    with load(model, verify=True) as loaded:
        written = extract_assets(loaded.assets, folder, names, replace=force)
    if as_json:
        print_json([file._asdict() for file in written])
    elif written:
        print_table(([file.path, Styled(size(file.bytes), "dim")] for file in written), "<>")
    else:
        print_line(f"{model} has no assets")
