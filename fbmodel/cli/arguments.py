"""Options, and types of option, that several commands share."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import click

from fbmodel.cli.output import LOCATION
from fbmodel.options import DEFAULT_LIMITS, Limits
from fbmodel.wording import parse_size

F = TypeVar("F", bound=Callable[..., Any])


class Assignment(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """NAME=VALUE, as a pair whose value has been through `parse`."""

    name = "assignment"

    def __init__(self, parse: Callable[[str], Any] = str) -> None:
        self._parse = parse

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[str, Any]:
        name, equals, text = value.partition("=")
        if not name or not equals:
            self.fail(f"expected {param and param.metavar}, not {value!r}", param, ctx)
        try:
            return name, self._parse(text)
        except (ValueError, RecursionError) as error:
            self.fail(f"{value[:80]!r}: {error}", param, ctx)


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise ValueError("it must be a whole number")
    return int(text)


def byte_count(text: str) -> int:
    if (nbytes := parse_size(text)) < 1:
        raise ValueError("it must be at least one byte")
    return nbytes


def repeatable(flags: str, name: str, metavar: str, meaning: str, **others: Any) -> Callable[[F], F]:
    """An option whose values reach the command as a tuple, under `name`."""
    text = f"{meaning} Repeatable."
    return click.option(*flags.split(), name, multiple=True, metavar=metavar, help=text, **others)


def _as_limits(ctx: click.Context, param: click.Parameter, pairs: tuple[tuple[str, int], ...]) -> Limits:
    if unknown := dict(pairs).keys() - vars(DEFAULT_LIMITS).keys():
        raise click.BadParameter(
            f"there is no limit {min(unknown)!r}; there are {', '.join(vars(DEFAULT_LIMITS))}"
        )
    return dataclasses.replace(DEFAULT_LIMITS, **dict(pairs))


key_option = click.option(
    "--key", type=LOCATION, metavar="FILE", help="A public key. Refuse a model that its holder did not sign."
)
base_option = click.option(
    "--base",
    type=LOCATION,
    metavar="FILE",
    help="Write an overlay that borrows from this .fbm, safetensors, shard index, GGUF or folder.",
)
allow_loss_option = click.option(
    "--allow-loss",
    is_flag=True,
    help="Drop what the format cannot hold, replace a file that is still needed, or do without a lost base.",
)
prepare_option = click.option("--prepare", is_flag=True, help="Save plans, so that it starts sooner.")
limits_option = repeatable(
    "--limit",
    "limits",
    "NAME=N",
    "Change a limit on what a file may ask for, such as max_nodes.",
    type=Assignment(whole_number),
    callback=_as_limits,
)
