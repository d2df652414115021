"""The verbs: save, load, verify, convert and export_onnx."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

from fbmodel.options import DEFAULT_LIMITS, GraphDumpConfig, GraphDumpFormat, GraphLoadConfig, Limits, Mode
from fbmodel.serializer.loader import open_model
from fbmodel.serializer.result import LoadResult
from fbmodel.storage import Source, Target

if TYPE_CHECKING:
    from onnx import ModelProto

    from fbmodel.ir.tensors import Tensor
    from fbmodel.serializer.dumper import Dumpable, DumpResult


def save(
    model: "Dumpable",
    file: Target,
    *,
    format: GraphDumpFormat | str | None = None,
    metadata: Mapping[str, Any] | None = None,
    assets: Mapping[str, bytes] | None = None,
    **options: Any,
) -> "DumpResult":
    """Write a model, a loaded model or a dict of arrays. A path is replaced atomically.

    `metadata` and `assets` add to the model's own. `options` are the fields of `GraphDumpConfig`.
    """
    from fbmodel.serializer.dumper import GraphDumper, as_model

    config = GraphDumpConfig(**options)
    dumper = GraphDumper.make(file, format)
    saved = as_model(model)
    if metadata or assets:
        saved = saved.replace()
        saved.metadata.update(metadata or {})
        saved.assets.update(assets or {})
    return dumper.dump(saved, config)


def load(
    file: Source, *, mode: Mode = "mmap", verify: bool = False, limits: Limits = DEFAULT_LIMITS
) -> LoadResult:
    """Open a file of any readable format, or a hub-style folder. No code from the file is run.

    `mode` is "mmap" for read-only views of the file, "cow" for writable views whose changes stay in this
    process, or "read" for a private copy. With `verify`, each tensor is checked on first access.
    """
    return LoadResult(*open_model(file, None, GraphLoadConfig(mode=mode, verify=verify, limits=limits)))


def verify(file: Source, *, limits: Limits = DEFAULT_LIMITS) -> None:
    """Check all of a file's structure and every checksum it has. Raises an error that names what is wrong."""
    from fbmodel.serializer.audit import audit_model

    model, origin = open_model(file, None, GraphLoadConfig(limits=limits))
    origin.verify()
    audit_model(model, origin)


def convert(
    source: Source,
    target: Target,
    *,
    format: GraphDumpFormat | str | None = None,
    limits: Limits = DEFAULT_LIMITS,
    **options: Any,
) -> "DumpResult":
    """Load `source`, whose content gives its format, and save it. `options` are those of `save`."""
    # Verified, or a damaged weight would be given a fresh checksum.
    with load(source, verify=True, limits=limits) as loaded:
        return save(loaded, target, format=format, **options)


@overload
def export_onnx(
    model: "Dumpable", *, method: str = ..., defer_weights: Literal[False] = ...
) -> "ModelProto": ...
@overload
def export_onnx(
    model: "Dumpable", *, method: str = ..., defer_weights: Literal[True]
) -> "tuple[ModelProto, Mapping[str, Tensor]]": ...
def export_onnx(model: "Dumpable", *, method: str = "forward", defer_weights: bool = False) -> Any:
    """One method of a model as an ONNX ModelProto, with its calls inlined.

    With `defer_weights`, returns the proto and its weights by name. The proto then marks each weight as
    external data whose location is its name.
    """
    from fbmodel.formats.onnx.export import export
    from fbmodel.serializer.dumper import as_model

    return export(as_model(model), method, defer_weights)
