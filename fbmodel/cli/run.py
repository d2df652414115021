"""`fbmodel run`: its options, and which of them go together."""

import math
import sys
from typing import Any

import click

from fbmodel.api import load
from fbmodel.cli.arguments import Assignment, key_option, limits_option, whole_number
from fbmodel.cli.output import LOCATION, json_option
from fbmodel.cli.targets import file_target
from fbmodel.options import Limits


@click.command("run")
@click.argument("model", type=LOCATION)
@click.option(
    "--text", "texts", multiple=True, metavar="TEXT", help="For a built model. - is stdin. Repeatable."
)
@click.option("--image", "images", multiple=True, type=LOCATION, metavar="FILE", help="A picture, likewise.")
@click.option(
    "--audio", "recordings", multiple=True, type=LOCATION, metavar="FILE", help="A recording, likewise."
)
@click.option("--language", metavar="CODE", help="The language that is spoken, as en. Otherwise detected.")
@click.option(
    "--label", "labels", multiple=True, metavar="LABEL", help="For an entailment model to weigh. Repeatable."
)
@click.option("--no-truncate", is_flag=True, help="Refuse a text that is too long, and do not cut it.")
@click.option("--max-tokens", type=click.IntRange(min=0), metavar="N", help="The most tokens to generate.")
@click.option("--temperature", type=click.FloatRange(0, 100), metavar="T", help="Sample; 0 is greedy.")
@click.option("--raw", is_flag=True, help="Continue the text itself, without the chat template.")
@click.option(
    "-i",
    "--input",
    "files",
    multiple=True,
    type=LOCATION,
    metavar="[NAME=]FILE",
    help="An .npy file for one input, or an .npz of several by name. Repeatable.",
)
@click.option(
    "--dim",
    "sizes",
    multiple=True,
    type=Assignment(whole_number),
    metavar="NAME=SIZE",
    help="A symbolic size of the generated inputs, otherwise 1. Repeatable.",
)
@click.option(
    "--seed", default=0, type=click.IntRange(min=0), metavar="N", help="Seed of sampling, and of inputs."
)
@click.option(
    "--output", "outputs", multiple=True, metavar="NAME", help="Compute just this output. Repeatable."
)
@click.option(
    "--save",
    "target",
    type=LOCATION,
    callback=file_target,
    metavar="FILE",
    help="Save the outputs, as .npz for example.",
)
@click.option("--method", default="forward", show_default=True, metavar="PATH", help="The method to run.")
@click.option("--threads", type=click.IntRange(min=1), metavar="N", help="Threads for each operator.")
@click.option(
    "--provider", "providers", multiple=True, metavar="NAME", help="An ONNX Runtime provider. Repeatable."
)
@key_option
@limits_option
@json_option
def command(
    model: str,
    texts: tuple[str, ...],
    images: tuple[str, ...],
    recordings: tuple[str, ...],
    language: str | None,
    labels: tuple[str, ...],
    no_truncate: bool,
    max_tokens: int | None,
    temperature: float | None,
    raw: bool,
    seed: int,
    threads: int | None,
    key: str | None,
    limits: Limits,
    as_json: bool,
    **of_tensors: Any,
) -> None:
    """Run MODEL once and describe its outputs. Inputs that are not given are generated.

    With --text, --image or --audio, a model from `fbmodel build` does its task for each. One that ranks, or
    answers questions, takes the first text as its query or question.
    """
    if temperature is not None and math.isnan(temperature):
        raise click.BadParameter("it must be a number", param_hint="--temperature")
    if sum(map(bool, (texts, images, recordings))) > 1:
        raise click.UsageError("a model takes only one of --text, --image and --audio")
    if not texts and (raw or (max_tokens, temperature) != (None, None)):
        raise click.UsageError("--max-tokens, --temperature and --raw go with --text")
    if not texts and (labels or no_truncate):
        raise click.UsageError("--label and --no-truncate go with --text")
    if not recordings and language is not None:
        raise click.UsageError("--language goes with --audio")
    if not (given := texts or images or recordings):
        from fbmodel.cli.run_tensors import run_once

        loaded = load(model, limits=limits, key=key)
        run_once(loaded, model, seed=seed, threads=threads, limits=limits, as_json=as_json, **of_tensors)
        return
    if of_tensors.pop("method") != "forward" or any(of_tensors.values()):
        raise click.UsageError(
            "--text, --image and --audio go with none of -i, --dim, --output, --save, --method and --provider"
        )
    if given.count("-") > 1:
        raise click.UsageError("standard input can be read only once")
    from fbmodel.cli.run_built import Asked, answer
    from fbmodel.text.settings import Medium

    medium = Medium.TEXT if texts else Medium.IMAGE if images else Medium.SPEECH
    inputs: list[Any] = [_standard_input(is_text=bool(texts)) if item == "-" else item for item in given]
    names = inputs if texts else given
    asked = Asked(
        medium, inputs, names, labels, language, not no_truncate, raw, max_tokens, temperature, seed
    )
    with load(model, limits=limits, key=key) as loaded:
        answer(loaded, asked, threads, as_json)


def _standard_input(*, is_text: bool) -> str | bytes:
    if sys.stdin is None:
        raise click.UsageError("standard input is closed")
    content = sys.stdin.buffer.read()
    return content.decode("utf-8-sig", "surrogateescape") if is_text else content
