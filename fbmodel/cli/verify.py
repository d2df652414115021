"""`fbmodel verify`."""

import click

from fbmodel.cli.arguments import key_option, limits_option
from fbmodel.cli.failures import exit_code, message, print_error
from fbmodel.cli.output import LOCATION, Styled, json_option, print_json, print_line, progress_bar
from fbmodel.errors import FbmodelError
from fbmodel.formats.codec import Checked
from fbmodel.options import Limits
from fbmodel.serializer.audit import audited
from fbmodel.storage.keys import read_key

_EXTENTS = {
    Checked.ALL: "structure and checksums",
    Checked.SOME: "structure, and checksums for some of the tensors",
    Checked.NONE: "structure only",
}


@click.command("verify")
@click.argument("models", nargs=-1, required=True, type=LOCATION)
@key_option
@limits_option
@json_option
def command(models: tuple[str, ...], key: str | None, limits: Limits, as_json: bool) -> None:
    """Check all of each model's structure and every checksum that it has.

    Where a format has no checksums, as safetensors, GGUF and ONNX do not, a changed weight can pass,
    unless --key checks the signature in MODEL.sig too. A prepared file's plans are derived again from its
    graphs, and must be the same. A PyTorch checkpoint that could run code fails.

    JSON is a list with the path, ok and error of each model. Its checksums is true if every tensor had one,
    and its unchecked_plans gives the reason for each method whose plan could not be derived here.
    """
    status, public = 0, None if key is None else read_key(key)
    reports: list[dict[str, object]] = []
    for path in models:
        reports.append({"path": path, "ok": False, "checksums": False, "unchecked_plans": {}, "error": None})
        try:
            with progress_bar(f"Verifying {path}", measured=False):
                _, checked, unchecked = audit = audited(path, limits, public)
        except (OSError, FbmodelError) as error:
            print_error(message(error))
            status = max(status, exit_code(error))
            reports[-1]["error"] = message(error)
            continue
        reports[-1] |= {"ok": True, "checksums": checked is Checked.ALL, "unchecked_plans": unchecked}
        if not as_json:
            extent = (
                _EXTENTS[checked] if key is None else f"signature, {_EXTENTS[checked].removesuffix(' only')}"
            )
            print_line(f"{path}: ", Styled("ok", "green"), Styled(f" ({extent})", "dim"))
            for doubt in audit.doubts():
                print_line(Styled(doubt, "yellow"))
    if as_json:
        print_json(reports)
    raise click.exceptions.Exit(status)
