"""`fbmodel identify`."""

import click

from fbmodel.cli.failures import ExitCode, exit_code, message, print_error
from fbmodel.cli.output import LOCATION, Cell, Styled, json_option, print_json, print_table
from fbmodel.identification import Identification
from fbmodel.inspection.survey import survey


@click.command("identify")
@click.argument("paths", nargs=-1, required=True, type=LOCATION)
@click.option("--known", is_flag=True, help="Leave out files of no known kind.")
@json_option
def command(paths: tuple[str, ...], known: bool, as_json: bool) -> None:
    """Say what each file is, from its content alone. Folders are searched, except hidden ones.

    Exits with 1 if a file has a problem, such as being cut short. JSON is a list with the path, kind,
    format, version and problem of each file.
    """
    status = 0
    listed = []
    for path, found in survey(paths):
        if not isinstance(found, Identification):
            print_error(message(found))
            status = max(status, exit_code(found))
        elif not known or found.kind != "unknown" or found.problem:
            listed.append((path, found))
            status = max(status, ExitCode.FOUND if found.problem else 0)
    if as_json:
        print_json([{"path": p, **f._asdict(), "format": f.format and f.format.value} for p, f in listed])
    else:
        print_table((_row(path, found) for path, found in listed), "<<<")
    raise click.exceptions.Exit(status)


def _row(path: str, found: Identification) -> list[Cell]:
    version = f"v{found.version}" if found.version and found.version[0].isdigit() else found.version
    style = (
        "red" if found.problem else "green" if found.format else "dim" if found.kind == "unknown" else "cyan"
    )
    kind = Styled(f"{found.kind} {version}" if version else found.kind, style)
    return [path, kind, Styled(found.problem or "", "red")]
