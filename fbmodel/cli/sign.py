"""`fbmodel sign`."""

import click

from fbmodel.cli.arguments import limits_option
from fbmodel.cli.output import LOCATION, json_option, print_json, print_written, progress_bar
from fbmodel.options import Limits
from fbmodel.serializer.signing import sign
from fbmodel.storage.keys import read_key


@click.command("sign")
@click.argument("models", nargs=-1, required=True, type=LOCATION)
@click.option("--key", required=True, type=LOCATION, metavar="FILE", help="A private key in PEM form.")
@limits_option
@json_option
def command(models: tuple[str, ...], key: str, limits: Limits, as_json: bool) -> None:
    """Verify each model, and write its signature to MODEL.sig, in the OpenSSF model-signing format.

    It stops at the first failure. JSON is a list with the path and signature of each model.
    The password of an encrypted key is asked for, or read from standard input. To make a key pair:

    \b
      openssl ecparam -name prime256v1 -genkey -noout -out private.pem
      openssl ec -in private.pem -pubout -out public.pem
    """
    private = read_key(key)
    is_encrypted = b"ENCRYPTED" in private.content
    password = click.prompt(f"Password of {key}", hide_input=True, err=True) if is_encrypted else None
    reports = []
    for path in models:
        with progress_bar(f"Signing {path}", measured=False):
            place = sign(path, private, password=password, limits=limits)
        reports.append({"path": path, "signature": place})
        if not as_json:
            print_written(place)
    if as_json:
        print_json(reports)
