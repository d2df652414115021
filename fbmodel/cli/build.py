"""`fbmodel build`."""

import dataclasses
import os
from pathlib import Path

import click

from fbmodel.api import save
from fbmodel.cli.arguments import (
    allow_loss_option,
    base_option,
    dtype_option,
    prepare_option,
    quantize_option,
)
from fbmodel.cli.output import (
    LOCATION,
    Styled,
    json_option,
    making_folder_of,
    print_json,
    print_line,
    print_table,
    progress_bar,
    reporting_beside,
    step_reporter,
)
from fbmodel.cli.shrinking import check_shrinking, keep_option, measure_option, texts_option
from fbmodel.cli.targets import file_target
from fbmodel.options import GraphDumpConfig, GraphDumpFormat
from fbmodel.serializer.dumper import GraphDumper
from fbmodel.serializer.overlays import base_for
from fbmodel.storage import OutputFile
from fbmodel.storage.urls import is_url
from fbmodel.wording import counted, size

_REPORTED = ("task", "source", "revision", "license", "adapter", "quantization", "cast", "drift")


@click.command("build")
@click.argument("source", type=LOCATION)
@click.argument("target", type=LOCATION, callback=file_target)
@click.option("--task", metavar="NAME", help="By the hub's name, if not the checkpoint's own.")
@click.option("--revision", metavar="NAME", help="A branch, tag or commit on the hub.")
@prepare_option
@base_option
@dtype_option
@quantize_option
@keep_option
@texts_option
@measure_option
@allow_loss_option
@json_option
def command(
    source: str,
    target: str,
    task: str | None,
    revision: str | None,
    prepare: bool,
    base: str | None,
    dtype: str | None,
    quantize: str | None,
    keep: tuple[str, ...],
    texts: tuple[Path, ...] | None,
    measure: bool,
    allow_loss: bool,
    as_json: bool,
) -> None:
    """Write the model SOURCE to TARGET with all that it needs to run.

    SOURCE is a name on the hub, a checkpoint's folder, a GGUF file, a built file or a PEFT adapter. It is
    checked against PyTorch first, and nothing is written if they differ. No code from SOURCE is run.
    """
    check_shrinking(dtype, quantize, keep, texts, measure)
    with reporting_beside(target), making_folder_of(target):
        _check_target(target, base)
        (step := step_reporter())("Importing PyTorch")
        from fbmodel.transformers import build

        model = build(
            source,
            task,
            revision=revision,
            base=base,
            dtype=dtype,
            quantize=quantize,
            keep=keep,
            texts=texts,
            measure=measure,
            progress=step,
        )
        with progress_bar(f"Writing {target}") as progress:
            result = save(
                model,
                target,
                prepare=prepare,
                base=base,
                allow_loss=allow_loss,
                durable=True,
                progress=progress,
            )
        facts = {key: model.metadata[key] for key in _REPORTED if key in model.metadata}
        if as_json:
            print_json({"target": target, **facts, **dataclasses.asdict(result)})
            return
        sizes = f" ({size(result.total_bytes)}, {counted(len(result.params), 'tensor')})"
        print_line("Wrote ", Styled(target, "bold"), Styled(sizes, "dim"))
        print_table(([Styled(key, "dim"), text] for key, text in facts.items()), "<<", "  ")


def _check_target(target: str, base: str | None) -> None:
    """A build takes a while, so what would stop the save stops it now."""
    if GraphDumper.make(target)._format is not GraphDumpFormat.FLATBUFFERS:
        raise click.UsageError(f"{target}: a build is an .fbm file; convert that for another format")
    if not is_url(target) and (os.path.isdir(target) or not os.path.isdir(os.path.dirname(target) or ".")):
        raise FileNotFoundError(f"{target}: is a folder, or is in one that does not exist")
    if base is not None:
        base_for(OutputFile(target), GraphDumpFormat.FLATBUFFERS, GraphDumpConfig(base=base), None)
