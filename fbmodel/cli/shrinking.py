"""The options of `build` and `convert` for smaller weights. `diff` shares that for texts."""

from pathlib import Path
from typing import Any

import click

keep_option = click.option(
    "--keep", multiple=True, metavar="PATTERN", help="Do not quantize the matrices of this name. Repeatable."
)
texts_option = click.option(
    "--texts",
    multiple=True,
    type=click.Path(readable=False, path_type=Path),
    metavar="FILE",
    callback=lambda ctx, param, paths: paths or None,
    help="Compare the answers on this text file. Repeatable.",
)
measure_option = click.option(
    "--measure/--no-measure",
    default=True,
    help="Run the model to say what --dtype or --quantize cost, as by default.",
)


def check_shrinking(dtype: str | None, quantize: str | None, keep: Any, texts: Any, measure: bool) -> None:
    """An option that would have no effect is refused."""
    if keep and not quantize:
        raise click.UsageError("--keep goes with --quantize")
    if texts and not (measure and (quantize or dtype not in (None, "float32"))):
        raise click.UsageError("--texts goes with --quantize or a 16-bit --dtype, and not with --no-measure")
