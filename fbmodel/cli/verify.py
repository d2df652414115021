"""`fbmodel verify`."""

import click

from fbmodel.api import verify
from fbmodel.cli.failures import complain, exit_code, message
from fbmodel.cli.output import LOCATION, Styled, json_option, print_json, print_line, progress_bar
from fbmodel.errors import FbmodelError
from fbmodel.identification import identify
from fbmodel.options import GraphDumpFormat
from fbmodel.storage import open_input


@click.command("verify")
@click.argument("models", nargs=-1, required=True, type=LOCATION)
@json_option
def command(models: tuple[str, ...], as_json: bool) -> None:
    """Check all of each model's structure and every checksum that it has.

    Only .fbm has a checksum on each tensor, so a changed weight in another format can pass.
    """
    status = 0
    reports = []
    for path in models:
        try:
            with progress_bar(f"Verifying {path}", measured=False):
                checksums = _verified_checksums(path)
        except (OSError, FbmodelError) as error:
            complain(message(error))
            status = max(status, exit_code(error))
            reports.append({"path": path, "ok": False, "checksums": False, "error": message(error)})
            continue
        reports.append({"path": path, "ok": True, "checksums": checksums, "error": None})
        if not as_json:
            extent = "structure and checksums" if checksums else "structure only"
            print_line(f"{path}: ", Styled("ok", "green"), Styled(f" ({extent})", "dim"))
    if as_json:
        print_json(reports)
    raise click.exceptions.Exit(status)


def _verified_checksums(path: str) -> bool:
    try:
        source = open_input(path)
    except IsADirectoryError:
        verify(path)
        return False
    verify(source)
    return identify(source).format is GraphDumpFormat.FLATBUFFERS
