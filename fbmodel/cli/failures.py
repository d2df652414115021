"""Turn an exception into a line on stderr and an exit code."""

import contextlib
import enum
import os
import sys
from collections.abc import Iterator

import click

from fbmodel.cli.credentials import concealed
from fbmodel.errors import CorruptFileError, ExecutionError, FbmodelError, MissingDependencyError
from fbmodel.storage.system import is_broken_pipe
from fbmodel.storage.urls import redacted
from fbmodel.wording import inert

_MESSAGE_CHARACTERS = 1000


class ExitCode(enum.IntEnum):
    """Documented in docs/cli.md, and kept for good."""

    FOUND = 1
    USAGE = 2
    INACCESSIBLE = 3
    DAMAGED = 4
    REFUSED = 5
    NOT_RUNNABLE = 6
    MISSING_PACKAGE = 7
    INTERRUPTED = 130
    PIPE_CLOSED = 141


# The first that matches counts.
_EXIT_CODES = {
    MissingDependencyError: ExitCode.MISSING_PACKAGE,
    ExecutionError: ExitCode.NOT_RUNNABLE,
    CorruptFileError: ExitCode.DAMAGED,
    OSError: ExitCode.INACCESSIBLE,
    click.UsageError: ExitCode.USAGE,
}


def exit_code(error: BaseException) -> ExitCode:
    return next((code for kind, code in _EXIT_CODES.items() if isinstance(error, kind)), ExitCode.REFUSED)


def message(error: BaseException) -> str:
    if isinstance(error, click.ClickException):
        return error.format_message()
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or type(error).__name__


def print_error(text: str) -> None:
    """One line on stderr."""
    line = inert(" ".join(redacted(concealed(text)).strip().split("\n")), _MESSAGE_CHARACTERS)
    label = "error:" if os.environ.get("NO_COLOR") else click.style("error:", fg="red", bold=True)
    click.echo(f"{label} {line}", err=True)


@contextlib.contextmanager
def reporting_failures() -> Iterator[None]:
    try:
        yield
    except click.exceptions.NoArgsIsHelpError:
        raise
    except (KeyboardInterrupt, click.Abort):
        raise click.exceptions.Exit(ExitCode.INTERRUPTED) from None
    except (FbmodelError, OSError, MemoryError, click.ClickException) as error:
        if is_broken_pipe(error):
            # Python flushes stdout as it exits, which would fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise click.exceptions.Exit(ExitCode.PIPE_CLOSED) from None
        print_error(message(error))
        if isinstance(error, click.UsageError) and error.ctx:
            click.echo(f"See '{error.ctx.command_path} --help'.", err=True)
        raise click.exceptions.Exit(exit_code(error)) from error
