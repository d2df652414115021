"""Keep the credentials in a command line's URLs out of all that the command prints.

Other URLs are left as they are, since they may be a model's own metadata.
"""

from collections.abc import Callable, Iterable
from pathlib import PurePath

import click

from fbmodel.storage.urls import is_url, without_credentials

_KEY = "fbmodel.urls"


def note_urls(context: click.Context, arguments: Iterable[str]) -> None:
    """Also those in --option=URL and NAME=URL."""
    shown = {}
    for argument in arguments:
        while argument and not is_url(argument):
            argument = argument.partition("=")[2]
        if (name := without_credentials(argument)) != argument:
            # An option that takes only a path would quote it with one slash.
            shown[argument] = shown[str(PurePath(argument))] = name
    # One may be the start of another.
    context.meta[_KEY] = sorted(shown.items(), reverse=True)


def concealed(text: str, spelling: Callable[[str], str] = str) -> str:
    """`spelling` gives a URL as the text would have it."""
    context = click.get_current_context(silent=True) if ":" in text else None
    for url, name in context.meta.get(_KEY, ()) if context else ():
        text = text.replace(spelling(url), spelling(name))
    return text
