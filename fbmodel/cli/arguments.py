"""Option types that several commands share."""

from collections.abc import Callable
from typing import Any

import click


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
