"""`fbmodel build`."""

import dataclasses
import os
from typing import Any

import click

from fbmodel.api import save
from fbmodel.cli import output
from fbmodel.cli.arguments import allow_loss_option, base_option, prepare_option
from fbmodel.cli.shrinking import shrinking_options
from fbmodel.cli.targets import file_target
from fbmodel.options import GraphDumpConfig, GraphDumpFormat
from fbmodel.serializer.dumper import GraphDumper
from fbmodel.serializer.overlays import base_for
from fbmodel.storage import OutputFile
from fbmodel.storage.urls import is_url
from fbmodel.wording import counted, size

_REPORTED = ("task", "source", "revision", "license", "adapter", "quantization", "cast", "drift")


@click.command("build")
@click.argument("source", type=output.LOCATION)
@click.argument("target", type=output.LOCATION, callback=file_target)
@click.option("--task", metavar="NAME", help="As the hub names it. By default the checkpoint's own.")
@click.option("--revision", metavar="NAME", help="A branch, tag or commit on the hub.")
@prepare_option
@base_option
@shrinking_options
@allow_loss_option
@output.json_option
def command(
    source: str,
    target: str,
    task: str | None,
    revision: str | None,
    base: str | None,
    shrinking: dict[str, Any],
    as_json: bool,
    **saving: Any,
) -> None:
    """Write the model SOURCE to TARGET with all that it needs to run.

    SOURCE is a name on the hub, a checkpoint's folder, a GGUF file, a built file or a PEFT adapter. It is
    checked against PyTorch first, and nothing is written if they differ. No code from SOURCE is run. An
    adapter goes onto --base, or else onto the hub model that it names. A local one may name a local folder.

    JSON has target, the fields of DumpResult, and whichever the model has of task, source, revision, license,
    adapter, quantization, cast and drift.
    """
    with output.reporting_beside(target), output.making_folder_of(target):
        _check_target(target, base)
        (step := output.step_reporter())("Importing PyTorch")
        from fbmodel.transformers import build  # It takes seconds, and needs an extra.

        model = build(source, task, revision=revision, base=base, progress=step, **shrinking)
        with output.progress_bar(f"Writing {target}") as progress:
            result = save(model, target, base=base, durable=True, progress=progress, **saving)
        facts = {key: model.metadata[key] for key in _REPORTED if key in model.metadata}
        if as_json:
            output.print_json({"target": target, **facts, **dataclasses.asdict(result)})
            return
        output.print_written(target, size(result.total_bytes), counted(len(result.params), "tensor"))
        output.print_table(([output.Styled(key, "dim"), text] for key, text in facts.items()), "<<", "  ")


def _check_target(target: str, base: str | None) -> None:
    """A build takes a while, so what would stop the save stops it now."""
    if GraphDumper.make(target)._format is not GraphDumpFormat.FLATBUFFERS:
        raise click.UsageError(f"{target}: a build is an .fbm file; convert that for another format")
    if not is_url(target) and (os.path.isdir(target) or not os.path.isdir(os.path.dirname(target) or ".")):
        raise FileNotFoundError(f"{target}: is a folder, or is in one that does not exist")
    if base is not None:
        base_for(OutputFile(target), GraphDumpFormat.FLATBUFFERS, GraphDumpConfig(base=base), None)
