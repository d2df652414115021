"""`fbmodel view`."""

import os
import tempfile
import webbrowser
from pathlib import Path

import click

from fbmodel.api import load
from fbmodel.cli.arguments import limits_option
from fbmodel.cli.output import LOCATION, Styled, making_folder_of, print_line, progress_bar, reporting_beside
from fbmodel.cli.targets import file_target
from fbmodel.errors import SerializationError
from fbmodel.formats.fbm.bulk import collector_paused
from fbmodel.formats.registry import format_for_name
from fbmodel.inspection.view.content import content
from fbmodel.inspection.view.page import layout_script, page
from fbmodel.options import Limits
from fbmodel.serializer.overwriting import check_elsewhere, check_no_model, has_content
from fbmodel.storage import OutputFile
from fbmodel.storage.opening import open_to_peek
from fbmodel.storage.permissions import deriving_from
from fbmodel.storage.urls import local_path, without_credentials
from fbmodel.wording import size


@click.command("view")
@click.argument("model", type=LOCATION)
@click.argument("other", type=LOCATION, required=False)
@click.option(
    "-o",
    "--output",
    type=LOCATION,
    callback=file_target,
    metavar="PAGE",
    help="Write the page here, or to standard output for -, and open no browser.",
)
@click.option("--stats", is_flag=True, help="Read the weights, for ranges, histograms, NaN and infinity.")
@limits_option
def command(model: str, other: str | None, output: str | None, stats: bool, limits: Limits) -> None:
    """Show MODEL in the browser: its summary, sizes, graphs and tensors. With OTHER, also what changed.

    The page is one file that makes no request. Without -o it stays in the temporary folder. It holds no
    weights. It holds names, shapes, the file's hash, the nodes' attributes and source locations, constants of
    up to eight numbers, and chat templates. It also holds each metadata value of up to 64 KiB, and the text
    of at most 32 assets of up to that size. With OTHER, it holds the modules' settings that changed, and
    64 KiB of a larger metadata value that did.

    --stats and OTHER read the weights, and check their checksums. Larger constants are listed and compared
    with the tensors, under (constants), but are not counted as parameters.
    """
    if output is not None and (os.path.isdir(output) or format_for_name(output)):
        raise click.UsageError(f"{output} names a folder or a model; name an .html file")
    layout = layout_script()
    reads_weights = stats or other is not None
    models = [load(name, verify=reads_weights, limits=limits) for name in (model, other) if name is not None]
    if output is not None:
        for loaded in models:
            check_elsewhere(loaded.origin, output)
        _check_replaceable(output)
    with progress_bar("Reading", measured=reads_weights) as progress, collector_paused():
        html = page(content(models, stats=stats, progress=progress), layout)
    target = output or os.path.join(tempfile.mkdtemp(prefix="fbmodel-"), "view.html")
    sources = {path: status for m in models for path, status in m.origin.provenance().sources().items()}
    with reporting_beside(target), making_folder_of(target):
        with deriving_from(sources), OutputFile(target).seekable(durable=True) as stream:
            stream.write(html)
        print_line("Wrote ", Styled(target, "bold"), Styled(f" ({size(len(html))})", "dim"))
    if not output and not webbrowser.open(Path(target).as_uri()):
        print_line("No browser was found. Open that file in one.")


def _check_replaceable(output: str) -> None:
    """A model's data or configuration can have any name and content, so only a page is replaced."""
    check_no_model(output)
    if output.lower().endswith((".html", ".htm")) or not has_content(output):
        return
    old = open_to_peek(local_path(output))
    try:
        is_page = old.head.lower().startswith(b"<!doctype html")
    finally:
        old.release()
    if not is_page:
        raise SerializationError(
            f"{without_credentials(output)}: is no page, and the page would replace it; "
            "name an .html file, or remove it"
        )
