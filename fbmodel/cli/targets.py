"""The path that a command writes to, where "-" is standard output."""

import os

import click

_STANDARD_OUTPUT = "/dev/stdout"


def file_target(ctx: click.Context, param: click.Parameter, path: str | None) -> str | None:
    if path == "-" and (os.name != "posix" or os.isatty(1)):
        raise click.BadParameter("'-' needs a pipe or a redirection, on Linux or macOS; name a file")
    return _STANDARD_OUTPUT if path == "-" else path


def folder_target(ctx: click.Context, param: click.Parameter, path: str) -> str:
    if path == "-":
        raise click.BadParameter("standard output is no folder; name one, such as ./-")
    return path
