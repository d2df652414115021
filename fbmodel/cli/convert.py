"""`fbmodel convert`."""

import dataclasses
from pathlib import Path
from typing import Any

import click

from fbmodel.api import _load_to_convert, convert, save
from fbmodel.cli.arguments import (
    allow_loss_option,
    base_option,
    byte_count,
    dtype_option,
    limits_option,
    prepare_option,
    quantize_option,
)
from fbmodel.cli.output import (
    LOCATION,
    Steps,
    Styled,
    json_option,
    making_folder_of,
    print_json,
    print_line,
    print_table,
    reporting_beside,
)
from fbmodel.cli.shrinking import check_shrinking, keep_option, measure_option, texts_option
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
@click.argument("source", type=LOCATION)
@click.argument("target", type=LOCATION, callback=file_target)
@click.option("--format", type=click.Choice(_WRITABLE), help="The format to write, whatever the suffix.")
@allow_loss_option
@click.option(
    "--outputs", multiple=True, metavar="NAME", help="Keep only what this output needs. Repeatable."
)
@click.option("--optimize", "optimize_for_inference", is_flag=True, help="Simplify the graph for inference.")
@prepare_option
@base_option
@dtype_option
@quantize_option
@keep_option
@texts_option
@measure_option
@click.option(
    "--strip", multiple=True, type=click.Choice(list(_STRIPPED)), help="Leave these out. Repeatable."
)
@click.option(
    "--alignment",
    default=GraphDumpConfig.alignment,
    show_default=True,
    metavar="BYTES",
    callback=_checked_alignment,
    help="Start each tensor at a multiple of this.",
)
@click.option(
    "--external-data/--no-external-data",
    default=None,
    help="For ONNX: put the weights in a second file. By default only a model that needs it does.",
)
@click.option(
    "--max-shard-size",
    type=byte_count,
    default=f"{GraphDumpConfig.max_shard_size // 10**9}GB",
    show_default=True,
    metavar="SIZE",
    help="For a folder or a shard index: the most tensor data in one file.",
)
@click.option("--durable/--no-durable", default=True, help="Wait until the file is on disk, as by default.")
@limits_option
@json_option
def command(
    source: str,
    target: str,
    format: str | None,
    outputs: tuple[str, ...],
    strip: tuple[str, ...],
    dtype: str | None,
    quantize: str | None,
    keep: tuple[str, ...],
    texts: tuple[Path, ...] | None,
    measure: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Write the model SOURCE to TARGET, which is replaced atomically.

    SOURCE's content gives its format. TARGET's suffix gives the new one: .onnx, .safetensors, .gguf,
    .npz, and otherwise .fbm. NAME.safetensors.index.json gives shards, and FOLDER/ a new hub-style
    folder with the assets.
    """
    check_shrinking(dtype, quantize, keep, texts, measure)
    shrinking = {"dtype": dtype, "quantize": quantize, "keep": keep, "texts": texts, "measure": measure}
    options |= {_STRIPPED[part]: False for part in strip}
    with reporting_beside(target), making_folder_of(target):
        with Steps() as steps:
            options |= {"format": format, "outputs": outputs or None, "progress": steps.progress}
            if dtype or quantize:
                result, changes, drift = _shrunk_and_saved(source, target, shrinking, steps, **options)
            else:
                steps.begin(f"Writing {target}")
                result, changes, drift = convert(source, target, **options), [], None
        format = format or (format_for_name(target) or GraphDumpFormat.FLATBUFFERS).value
        if as_json:
            print_json(
                {
                    "source": source,
                    "target": target,
                    "format": format,
                    "changes": changes,
                    "drift": drift,
                    **dataclasses.asdict(result),
                }
            )
            return
        facts = [format, size(result.total_bytes), counted(len(result.params), "tensor")]
        if result.node_count and format in (GraphDumpFormat.FLATBUFFERS.value, GraphDumpFormat.ONNX.value):
            facts.append(counted(result.node_count, "node"))
        print_line("Wrote ", Styled(target, "bold"), Styled(f" ({', '.join(facts)})", "dim"))
        print_table(([text] for text in changes), "<", "  ")
        if drift:
            print_line(f"  drift: {drift}")


@replacing_afterwards
def _shrunk_and_saved(
    source: str, target: str, shrinking: dict[str, Any], steps: Steps, limits: Limits, **options: Any
) -> tuple[DumpResult, list[str], str | None]:
    """Also what the passes say that they changed, and what that cost."""
    from fbmodel.text.drift import shrunk_with_drift

    with _load_to_convert(source, target, limits, options["allow_loss"]) as loaded:
        model = shrunk_with_drift(
            loaded.model, **shrinking, progress=steps.progress, tell=steps.begin, limits=limits
        )
        steps.begin(f"Writing {target}")
        result = save(LoadResult(model, loaded.origin), target, limits=for_rewriting(limits), **options)
        reports = ((model.metadata.get(key), loaded.metadata.get(key)) for key in ("quantization", "cast"))
        changes = [new for new, old in reports if new is not None and new != old]
        return result, changes, model.metadata.get("drift")
