"""The verbs: save, load, verify, convert, compile and export_onnx."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from fbmodel.errors import CorruptFileError, UnsupportedFormatError, require, warn
from fbmodel.options import (
    DEFAULT_LIMITS,
    DEFAULT_LOAD,
    GraphDumpConfig,
    GraphDumpFormat,
    GraphLoadConfig,
    Limits,
    Location,
    Mode,
    for_rewriting,
)
from fbmodel.serializer.opening import open_model
from fbmodel.serializer.result import LoadResult
from fbmodel.storage import Source, Target
from fbmodel.storage.atomic import replacing_afterwards

if TYPE_CHECKING:
    from onnx import ModelProto

    from fbmodel.ir.tensors import Tensor
    from fbmodel.runtime.executable import Executable
    from fbmodel.serializer.dumpable import Dumpable
    from fbmodel.serializer.dumper import DumpResult

# Each function imports what only it needs, so that a process that only loads pays for none of that.


def save(
    model: "Dumpable",
    file: Target,
    *,
    format: GraphDumpFormat | str | None = None,
    metadata: Mapping[str, Any] | None = None,
    assets: Mapping[str, bytes] | None = None,
    **options: Any,
) -> "DumpResult":
    """Write a `Model`, `LoadResult`, `Module`, `Graph`, or a dict of arrays or torch tensors.

    `file` is a path or URL, which is replaced atomically, or a binary file object. Without `format`, its
    suffix decides, and an unknown one means .fbm. `metadata` and `assets` add to the model's own. `options`
    are the fields of `GraphDumpConfig`. Object, masked, structured and datetime arrays are refused.
    """
    from fbmodel.serializer.dumper import GraphDumper

    config = GraphDumpConfig(**options)
    return GraphDumper.make(file, format)._dump(model, config, metadata=metadata, assets=assets)


def load(
    file: Source,
    *,
    mode: Mode = "mmap",
    verify: bool = False,
    limits: Limits = DEFAULT_LIMITS,
    base: Source | None = None,
    key: Location | None = None,
) -> LoadResult:
    """Open a file of any readable format, or a hub-style folder. No code from the file is run.

    `file` is a path, a URL, a buffer, or a binary file object, which is read from its position. Its content
    gives the format. The other arguments are the fields of `GraphLoadConfig`.
    """
    config = DEFAULT_LOAD
    if mode != config.mode or verify or limits is not config.limits or base is not None or key is not None:
        config = GraphLoadConfig(mode=mode, verify=verify, limits=limits, base=base, key=key)
    return LoadResult(*open_model(file, None, config))


def verify(file: Source, *, limits: Limits = DEFAULT_LIMITS, key: Location | None = None) -> None:
    """Check all of a file's structure and every checksum it has. Raises an error that names what is wrong.

    It refuses a PyTorch checkpoint whose pickle names anything but tensors, plain data and torch's own
    layers. Each plan is derived again and compared, in a child process with bounded time and memory. One for
    another platform is logged as unchecked. With `key`, a public key's path, the signature is checked.
    """
    from fbmodel.serializer.audit import audited

    for doubt in audited(file, limits, key).doubts():
        warn("%s", doubt)


@replacing_afterwards
def convert(
    source: Source,
    target: Target,
    *,
    format: GraphDumpFormat | str | None = None,
    limits: Limits = DEFAULT_LIMITS,
    **options: Any,
) -> "DumpResult":
    """Load `source`, with its checksums checked, and save it as `target`. The rest is as for `save`.

    With `allow_loss`, an overlay whose base is gone gives the tensors, metadata and assets that it holds.
    """
    with _load_to_convert(source, target, limits, options.get("allow_loss", False)) as loaded:
        return save(loaded, target, format=format, limits=for_rewriting(limits), **options)


def _load_to_convert(source: Source, target: Target, limits: Limits, allow_loss: bool) -> LoadResult:
    try:
        # A save checks the tensors, but not the pickle that names a PyTorch checkpoint's.
        loaded = load(source, verify=True, limits=limits)
    except (CorruptFileError, UnsupportedFormatError):
        from fbmodel.serializer.salvaging import salvaged

        if not allow_loss or (own_part := salvaged(source, target, limits)) is None:
            raise
        return own_part
    loaded.provenance().is_rewrite = True
    return loaded


def compile(
    model: "Dumpable | Source",
    outputs: Sequence[str] | None = None,
    method: str = "forward",
    threads: int | None = None,
    providers: Sequence[Any] | None = None,
    *,
    limits: Limits = DEFAULT_LIMITS,
) -> "Executable":
    """Make a method runnable on ONNX Runtime. `model` is in memory, loaded, or anything that `load` takes.

    The next four arguments are as for `LoadResult.graph_compile`. A loaded model keeps its own `limits`.
    """
    if isinstance(model, LoadResult):
        return model.graph_compile(outputs, method, threads, providers)
    from fbmodel.runtime.compiling import compile_in_memory
    from fbmodel.runtime.request import CompileRequest
    from fbmodel.serializer.dumpable import as_model, is_dumpable

    if not is_dumpable(model):
        return load(model, limits=limits).graph_compile(outputs, method, threads, providers)
    return compile_in_memory(as_model(model), CompileRequest.of(outputs, method, threads, providers), limits)


@overload
def export_onnx(
    model: "Dumpable", *, method: str = ..., defer_weights: Literal[False] = ..., limits: Limits = ...
) -> "ModelProto": ...
@overload
def export_onnx(
    model: "Dumpable", *, method: str = ..., defer_weights: Literal[True], limits: Limits = ...
) -> "tuple[ModelProto, Mapping[str, Tensor]]": ...
def export_onnx(
    model: "Dumpable",
    *,
    method: str = "forward",
    defer_weights: bool = False,
    limits: Limits = DEFAULT_LIMITS,
) -> Any:
    """One method of a model as an ONNX ModelProto, with its calls inlined.

    A node's scope becomes its metadata `fbmodel.scope`. Its source location becomes its doc string, if it has
    none. A method's state becomes plain inputs and outputs.

    With `defer_weights`, returns the proto and its weights by name. The proto then marks each weight as
    external data whose location is its name.
    """
    require("onnx", "onnx")
    from fbmodel.formats.onnx.export import export
    from fbmodel.serializer.dumpable import as_model

    return export(as_model(model), method, defer_weights, limits)
