"""`fbmodel convert`."""

import dataclasses
from typing import Any

import click

from fbmodel.api import _load_to_convert, convert, save
from fbmodel.cli import arguments, output
from fbmodel.cli.shrinking import shrinking_options
from fbmodel.cli.targets import file_target
from fbmodel.formats.registry import format_for_name, writable_formats
from fbmodel.options import GraphDumpConfig, GraphDumpFormat, Limits, for_rewriting
from fbmodel.serializer.dumper import DumpResult
from fbmodel.serializer.result import LoadResult
from fbmodel.storage.atomic import replacing_afterwards
from fbmodel.wording import counted, size

_WRITABLE = [format.value for format in writable_formats()]
_STRIPPED = {
    "value-names": "keep_var_name",
    "tensor-names": "keep_param_name",
    "node-names": "keep_op_name",
    "source-locations": "keep_source_location",
}


def _checked_alignment(ctx: click.Context, param: click.Parameter, alignment: int) -> int:
    try:
        return GraphDumpConfig(alignment=alignment).alignment
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command("convert")
@click.argument("source", type=output.LOCATION)
@click.argument("target", type=output.LOCATION, callback=file_target)
@click.option("--format", type=click.Choice(_WRITABLE), help="The format to write, whatever the suffix.")
@arguments.allow_loss_option
@arguments.repeatable("--outputs", "outputs", "NAME", "Keep only what this output needs.")
@click.option("--optimize", "optimize_for_inference", is_flag=True, help="Simplify the graph for inference.")
@arguments.prepare_option
@arguments.base_option
@shrinking_options
@click.option(
    "--strip", multiple=True, type=click.Choice(list(_STRIPPED)), help="Leave these out. Repeatable."
)
@click.option(
    "--alignment",
    default=GraphDumpConfig.alignment,
    show_default=True,
    metavar="BYTES",
    callback=_checked_alignment,
    help="Start each tensor at a multiple of this power of two.",
)
@click.option(
    "--external-data/--no-external-data",
    default=None,
    help="For ONNX: put the weights in a second file. By default only a model that needs it does.",
)
@click.option(
    "--max-shard-size",
    type=arguments.byte_count,
    default=f"{GraphDumpConfig.max_shard_size // 10**9}GB",
    show_default=True,
    metavar="SIZE",
    help="For a folder or a shard index: the most tensor data in one file.",
)
@click.option("--durable/--no-durable", default=True, help="Wait until the file is on disk, as by default.")
@arguments.limits_option
@output.json_option
def command(
    source: str,
    target: str,
    format: str | None,
    outputs: tuple[str, ...],
    strip: tuple[str, ...],
    shrinking: dict[str, Any],
    as_json: bool,
    **options: Any,
) -> None:
    """Write the model SOURCE to TARGET, which is replaced atomically.

    SOURCE's content gives its format. TARGET's suffix gives the new one: .onnx, .safetensors, .gguf,
    .npz, and otherwise .fbm. NAME.safetensors.index.json gives shards, and FOLDER/ a new hub-style
    folder with the assets. SOURCE's plans are dropped unless --prepare makes new ones.

    Without --allow-loss, TARGET may not be a base that would lose what its overlays borrow, or a shard or the
    external data of another model. Nor may it be SOURCE itself with --quantize, a --dtype that rounds,
    --outputs, --optimize or --strip. A symbolic link is followed, unless it leads to a blob in a hub cache.

    JSON has source, target, format and the fields of DumpResult. With --dtype or --quantize, changes says
    what was changed and left, and drift says how far the answers moved.
    """
    options |= {_STRIPPED[part]: False for part in strip}
    with output.reporting_beside(target), output.making_folder_of(target):
        with output.StepProgress() as steps:
            options |= {"format": format, "outputs": outputs or None, "progress": steps.progress}
            if shrinking["dtype"] or shrinking["quantize"]:
                result, changes, drift = _shrunk_and_saved(source, target, shrinking, steps, **options)
            else:
                steps.begin(f"Writing {target}")
                result, changes, drift = convert(source, target, **options), [], None
        format = format or (format_for_name(target) or GraphDumpFormat.FLATBUFFERS).value
        if as_json:
            report = {"source": source, "target": target, "format": format, "changes": changes}
            output.print_json(report | {"drift": drift} | dataclasses.asdict(result))
            return
        facts = [format, size(result.total_bytes), counted(len(result.params), "tensor")]
        if result.node_count and format in (GraphDumpFormat.FLATBUFFERS.value, GraphDumpFormat.ONNX.value):
            facts.append(counted(result.node_count, "node"))
        output.print_written(target, *facts)
        output.print_table(([text] for text in changes), "<", "  ")
        if drift:
            output.print_line(f"  drift: {drift}")


@replacing_afterwards
def _shrunk_and_saved(
    source: str,
    target: str,
    shrinking: dict[str, Any],
    steps: output.StepProgress,
    limits: Limits,
    **options: Any,
) -> tuple[DumpResult, list[str], str | None]:
    """Also what the passes say that they changed, and what that cost."""
    from fbmodel.text.drift import shrunk_with_drift  # A plain conversion starts without it.

    with _load_to_convert(source, target, limits, options["allow_loss"]) as loaded:
        model = shrunk_with_drift(
            loaded.model, **shrinking, progress=steps.progress, tell=steps.begin, limits=limits
        )
        steps.begin(f"Writing {target}")
        result = save(LoadResult(model, loaded.origin), target, limits=for_rewriting(limits), **options)
        reports = ((model.metadata.get(key), loaded.metadata.get(key)) for key in ("quantization", "cast"))
        changes = [new for new, old in reports if new is not None and new != old]
        return result, changes, model.metadata.get("drift")
