"""`fbmodel run`: its options, and which go together. For a quick start, it imports one kind of run."""

import math
import sys
from typing import Any

import click

from fbmodel.api import load
from fbmodel.cli.arguments import Assignment, key_option, limits_option, repeatable, whole_number
from fbmodel.cli.output import LOCATION, json_option
from fbmodel.cli.targets import file_target
from fbmodel.options import Limits


@click.command("run")
@click.argument("model", type=LOCATION)
@repeatable("--text", "texts", "TEXT", "A text for a built model, or - for standard input.")
@repeatable("--image", "images", "FILE", "A local picture, or - for standard input.", type=LOCATION)
@repeatable("--audio", "recordings", "FILE", "A local recording, or - for standard input.", type=LOCATION)
@click.option("--language", metavar="CODE", help="The language that is spoken, as en. Otherwise detected.")
@repeatable("--label", "labels", "LABEL", "A label for zero-shot classification.")
@click.option("--no-truncate", is_flag=True, help="Refuse a text that is too long, and do not cut it.")
@click.option("--max-tokens", type=click.IntRange(min=0), metavar="N", help="The most tokens to generate.")
@click.option("--temperature", type=click.FloatRange(0, 100), metavar="T", help="Sample; 0 is greedy.")
@click.option("--raw", is_flag=True, help="Continue the text itself, without the chat template.")
@repeatable("-i --input", "files", "[NAME=]FILE", "An .npy file, or an .npz of several.", type=LOCATION)
@repeatable("--dim", "sizes", "NAME=SIZE", "A symbolic size, otherwise 1.", type=Assignment(whole_number))
@click.option("--seed", default=0, type=click.IntRange(min=0), metavar="N", help="Seeds sampling and inputs.")
@repeatable("--output", "outputs", "NAME", "Compute just this output.")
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
@repeatable("--provider", "providers", "NAME", "An execution provider of ONNX Runtime.")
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
    """Run MODEL once, on arrays or on text, pictures or speech.

    An .npy file without a NAME fills the next input. Required inputs that are not given are generated: masks
    and booleans are ones, floats are normal, positions count up, token types are zeros, other integers are 0
    or 1, and strings are "text". --save writes a sequence as NAME.0, NAME.1 and so on. It replaces only a
    file of this model's outputs, or an .npy file that is no input. JSON has path, inputs, outputs,
    compile_seconds, run_seconds and saved. Each array has name, dtype, shape, min, max, mean and
    first_values, and an input says whether it was generated.

    With --text, --image or --audio, a model from `fbmodel build` does its task for each. One that ranks, or
    answers questions, takes the first text as its query or question. --max-tokens and --temperature default
    to the checkpoint's. JSON has path, task and one list: texts, embeddings, labels, scores, entities or
    answers. An answer has text, start, end and score, and an entity also has label.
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
    from fbmodel.cli.run_built import TaskArguments, answer
    from fbmodel.text.settings import Medium

    medium = Medium.TEXT if texts else Medium.IMAGE if images else Medium.SPEECH
    inputs: list[Any] = [_standard_input(is_text=bool(texts)) if item == "-" else item for item in given]
    names = inputs if texts else given
    arguments = TaskArguments(
        medium, inputs, names, labels, language, not no_truncate, raw, max_tokens, temperature, seed
    )
    with load(model, limits=limits, key=key) as loaded:
        answer(loaded, arguments, threads, as_json)


def _standard_input(*, is_text: bool) -> str | bytes:
    if sys.stdin is None:
        raise click.UsageError("standard input is closed")
    content = sys.stdin.buffer.read()
    return content.decode("utf-8-sig", "surrogateescape") if is_text else content
