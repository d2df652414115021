"""The options of `build` and `convert` for smaller weights. `diff` shares that for texts."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from fbmodel.cli.arguments import repeatable
from fbmodel.options import CAST_DTYPES, QUANTIZED_BITS

texts_option = repeatable(
    "--texts",
    "texts",
    "FILE",
    "Compare the answers on this text file.",
    type=click.Path(readable=False, path_type=Path),
    callback=lambda ctx, param, paths: paths or None,
)


def shrinking_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets their values as the dict `shrinking`. One that would have no effect is refused."""

    @click.option("--dtype", type=click.Choice(CAST_DTYPES), help="Store the weights in this type.")
    @click.option("--quantize", type=click.Choice(list(QUANTIZED_BITS)), help="Store matrices as integers.")
    @repeatable("--keep", "keep", "PATTERN", "Do not quantize the matrices of this name.")
    @texts_option
    @click.option(
        "--measure/--no-measure", default=True, help="Say what smaller weights cost, as by default."
    )
    @functools.wraps(command)
    def checked(**options: Any) -> None:
        shrinking = {name: options.pop(name) for name in ("dtype", "quantize", "keep", "texts", "measure")}
        dtype, quantize, keep, texts, measure = shrinking.values()
        if keep and not quantize:
            raise click.UsageError("--keep goes with --quantize")
        if texts and not (measure and (quantize or dtype not in (None, "float32"))):
            raise click.UsageError(
                "--texts goes with --quantize or a 16-bit --dtype, and not with --no-measure"
            )
        command(shrinking=shrinking, **options)

    return checked
