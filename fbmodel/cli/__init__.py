"""The `fbmodel` command. Each subcommand is the `command` of the module named after it."""

import importlib
from typing import Any

import click

from fbmodel.cli.credentials import note_urls
from fbmodel.cli.failures import reporting_failures
from fbmodel.version import __version__

__all__ = ["main"]

# Summaries are here so that --help imports no command.
_COMMANDS = {
    "build": "Make one runnable file from a checkpoint on the hub or in a folder.",
    "identify": "Say what files are, and what is wrong with them.",
    "inspect": "Show a model's modules, tensors, graph and metadata.",
    "view": "Show a model in the browser, or what changed between two.",
    "verify": "Check the structure and every checksum of models.",
    "sign": "Sign models, so that others can prove who made them.",
    "diff": "Compare two models of any formats.",
    "convert": "Write a model in another format.",
    "edit": "Set or remove metadata and assets.",
    "extract": "Write a model's assets to a folder.",
    "run": "Run a model once, on text, arrays or generated inputs.",
    "prepare": "Save plans in the cache, so that models start sooner.",
    "serve": "Serve a model or a folder of them, over REST and gRPC.",
    "cache": "List or clear the cache.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] not in _COMMANDS and not ctx.resilient_parsing:
            import difflib  # Only a mistake pays for it.

            nearest = difflib.get_close_matches(args[0], _COMMANDS, n=1)
            ctx.fail(f"no command {args[0]!r}" + "".join(f"; did you mean {name!r}?" for name in nearest))
        return args[0], self.get_command(ctx, args[0]), args[1:]

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        note_urls(ctx, args)
        with reporting_failures():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with reporting_failures():
            return super().invoke(ctx)


@click.group("fbmodel", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, "-V", "--version", prog_name="fbmodel", message="%(prog)s %(version)s")
def main() -> None:
    """Build, identify, inspect, convert, run and serve model files.

    A model is a file (.fbm, ONNX, safetensors, GGUF, NPZ, PyTorch), a hub-style folder, or a URL.
    """
