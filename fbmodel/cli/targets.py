"""The path that a command writes to, where "-" is standard output."""

import contextlib
import io
import os

import click

from fbmodel.storage.paths import named_descriptor

_STANDARD_OUTPUT = "/dev/stdout"


def file_target(ctx: click.Context, param: click.Parameter, path: str | None) -> str | None:
    if path == "-" and (os.name != "posix" or os.isatty(1)):
        raise click.BadParameter("'-' needs a pipe or a redirection, on Linux or macOS; name a file")
    target = _STANDARD_OUTPUT if path == "-" else path
    if target and named_descriptor(target) == 1 and _stderr_joins_stdout():
        # Warnings and progress would land in the data. An error is printed after this has ended.
        ctx.with_resource(contextlib.redirect_stderr(io.StringIO()))
    return target


def _stderr_joins_stdout() -> bool:
    try:
        return not os.isatty(1) and os.path.sameopenfile(1, 2)
    except OSError:
        return False


def folder_target(ctx: click.Context, param: click.Parameter, path: str) -> str:
    if path == "-":
        raise click.BadParameter("standard output is no folder; name one, such as ./-")
    return path
