"""GraphDumper: from a model to a file of any writable format."""

import contextlib
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fbmodel.errors import SerializationError, UnsupportedFormatError, ValidationError, warn
from fbmodel.formats.fbm.writer import FileWriter
from fbmodel.formats.origin import Origin
from fbmodel.formats.registry import as_format, codec_for, format_for_name
from fbmodel.identification.probing import probe
from fbmodel.interop.torch_tensors import from_torch, is_torch_tensor
from fbmodel.ir.graph import Graph, Node
from fbmodel.ir.model import Model, node_count
from fbmodel.ir.module import Module
from fbmodel.ir.tensor_map import TensorMap
from fbmodel.ir.tensors import is_tensor
from fbmodel.options import GraphDumpConfig, GraphDumpFormat
from fbmodel.passes import optimize_for_inference, prune, validate
from fbmodel.passes.bypass import is_training_edge, remove_nodes
from fbmodel.passes.strip import strip_labels
from fbmodel.serializer.overlays import Base, base_for, dump_overlay
from fbmodel.serializer.overwriting import check_target, still_needed
from fbmodel.serializer.replace_checks import check_replacing, sources_of
from fbmodel.serializer.result import LoadResult
from fbmodel.storage import OutputFile, Target, Written
from fbmodel.storage.atomic import sync_tree
from fbmodel.storage.in_use import using_files
from fbmodel.storage.input import family_of
from fbmodel.storage.permissions import deriving_from

if TYPE_CHECKING:
    from typing_extensions import TypeIs

    from fbmodel.ir.plan import Plan

Dumpable = Model | LoadResult | Module | Graph | Mapping[str, Any]

EXTRA_STATE = "_extra_state"
_FOREIGN_SUFFIXES = (
    ".bin",
    ".ckpt",
    ".h5",
    ".keras",
    ".npy",
    ".ort",
    ".pb",
    ".pkl",
    ".pt2",
    ".tflite",
    ".zip",
)


@dataclass(frozen=True)
class DumpResult:
    """What a dump wrote. `inputs` and `outputs` are those of `forward`, and `params` names the tensors.

    `node_count`, `inputs` and `outputs` describe the model even where the format keeps no graph.
    """

    content_hash: str
    node_count: int
    total_bytes: int
    tensor_bytes: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    params: tuple[str, ...]

    def __repr__(self) -> str:
        return (
            f"<DumpResult {self.content_hash}: {self.total_bytes:,} bytes, "
            f"{len(self.params):,} tensors, {self.node_count:,} nodes>"
        )


class GraphDumper:
    """Writes models to one file in one format. Make one with `GraphDumper.make`."""

    def __init__(self, file: Target, format: GraphDumpFormat) -> None:
        self._target = OutputFile(file)
        self._format = format
        self._format_is_guess = False
        if (writer := codec_for(format).writer(self._target.name)) is None:
            raise UnsupportedFormatError(
                f"{self._target.name}: the {format.value} format can be read but not written; save as .fbm"
            )
        self._writer = writer

    @classmethod
    def make(cls, file: Target, format: GraphDumpFormat | str | None = None) -> "GraphDumper":
        """A dumper for `file`. Without `format` the suffix decides, and an unknown one means FLATBUFFERS."""
        asked = format_for_name(OutputFile(file).name) if format is None else as_format(format)
        dumper = cls(file, asked or GraphDumpFormat.FLATBUFFERS)
        dumper._format_is_guess = asked is None
        return dumper

    @staticmethod
    def should_remove_in_dump(node: Node) -> bool:
        """Whether a dump wires the node's first input to its readers instead. Subclasses may widen it."""
        return is_training_edge(node)

    def dump(self, model: Dumpable, config: GraphDumpConfig | None = None) -> DumpResult:
        return self._dump(model, config or GraphDumpConfig())

    @using_files
    def _dump(
        self,
        model: Dumpable,
        config: GraphDumpConfig,
        plans: Sequence["Plan"] = (),
        *,
        metadata: Mapping[str, Any] | None = None,
        assets: Mapping[str, bytes] | None = None,
    ) -> DumpResult:
        """`plans` are the model's own, for a caller that has changed neither its graphs nor its slots."""
        target = OutputFile(self._target)
        origin, base = model.origin if isinstance(model, LoadResult) else None, None
        if config.base is not None:
            base = base_for(target, self._format, config, origin)
        if origin is not None:
            check_target(origin, target, self._format, is_guess=self._format_is_guess)
            target.spared = still_needed(origin, target)
        given = as_model(model)
        check_replacing(target, self._format, given, origin, config)
        if (
            self._format_is_guess
            and (suffix := os.path.splitext(target.name)[1].lower()) in _FOREIGN_SUFFIXES
        ):
            warn(
                "%s: is written as .fbm, whatever %s suggests; name it so, or give the format",
                target.name,
                suffix,
            )
        final = self._transformed(_with_entries(given, metadata, assets), config)
        if (
            self._format is GraphDumpFormat.SAFETENSORS
            and "format" not in final.metadata
            and _is_of_torch(model, final, origin)
        ):
            # transformers 4 refuses a file without it.
            final = final.replace(metadata={"format": "pt", **final.metadata})
        if not config.allow_loss and (losses := self._writer.losses(final)):
            raise SerializationError(
                f"{self._target.name}: {self._format.value} would lose {'; '.join(losses)}. "
                "Save as .fbm, or accept that with allow_loss=True (convert --allow-loss)"
            )
        try:
            with (
                _reading_ahead(origin, final, config),
                self._planned(final, target, config, plans) as plans,
                deriving_from(sources_of(given, target, family_of(base.file) if base else ())),
            ):
                written = self._write(final, plans, base, target, config)
        except UnicodeEncodeError as error:
            raise ValidationError(f"the name {error.object[:80]!r} is not valid Unicode") from error
        if config.durable and target.path is not None and os.path.isdir(target.path):
            sync_tree(target.path)
        graph = final.graph
        return DumpResult(
            content_hash=written.content_hash,
            node_count=node_count(final),
            total_bytes=written.total_bytes,
            tensor_bytes=written.tensor_bytes,
            inputs=tuple(value.name for value in graph.inputs) if graph else (),
            outputs=tuple(value.name for value in graph.outputs) if graph else (),
            params=tuple(final.tensors),
        )

    def _planned(
        self, model: Model, target: OutputFile, config: GraphDumpConfig, kept: Sequence["Plan"]
    ) -> AbstractContextManager[Sequence["Plan"]]:
        if not config.prepare:
            return contextlib.nullcontext(kept if self._format is GraphDumpFormat.FLATBUFFERS else ())
        from fbmodel.serializer.preparing import new_plans

        return new_plans(model, target, self._format, config.limits)

    def _write(
        self,
        model: Model,
        plans: Sequence["Plan"],
        base: Base | None,
        target: OutputFile,
        config: GraphDumpConfig,
    ) -> Written:
        if base is not None:
            return dump_overlay(model, plans, base, target, config)
        return (
            FileWriter(model, config, plans).write(target)
            if plans
            else self._writer.dump(model, target, config)
        )

    def _transformed(self, model: Model, config: GraphDumpConfig) -> Model:
        validate(model, limits=config.limits)
        model = remove_nodes(model, self.should_remove_in_dump)
        if config.outputs is not None:
            model = prune(model, config.outputs, limits=config.limits)
        if config.optimize_for_inference:
            model = optimize_for_inference(model, limits=config.limits)
        return strip_labels(model, config)


def _with_entries(
    model: Model, metadata: Mapping[str, Any] | None, assets: Mapping[str, bytes] | None
) -> Model:
    if metadata or assets:
        model = model.replace()
        model.metadata.update(metadata or {})
        model.assets.update(assets or {})
    return model


def _reading_ahead(
    origin: Origin | None, final: Model, config: GraphDumpConfig
) -> AbstractContextManager[None]:
    if origin is None:
        return contextlib.nullcontext()
    # A tensor that is cast or quantized on the way no longer says where it lies.
    source = origin.contents.model if config.outputs is None else final
    return origin.reading_ahead(lambda: (tensor for _, tensor in source.tensors.entries()))


def _is_of_torch(given: Dumpable, model: Model, origin: Origin | None) -> bool:
    if origin is not None and any(probe(file).kind == "pytorch" for file in origin.files[:2]):
        return True
    is_state_dict = isinstance(given, dict) and any(map(is_torch_tensor, given.values()))
    return is_state_dict or any(name.endswith("config.json") for name in model.assets)


def is_dumpable(value: object) -> "TypeIs[Dumpable]":
    """Whether it is a model already, rather than a file."""
    return isinstance(value, Model | LoadResult | Module | Graph | Mapping) or hasattr(value, "state_dict")


def as_model(value: Dumpable) -> Model:
    if isinstance(value, Model):
        return value
    if isinstance(value, LoadResult):
        return value.model
    if isinstance(value, Module):
        return Model(module=value)
    if isinstance(value, Graph):
        root = Module()
        root.add_method("forward", value)
        return Model(module=root)
    if isinstance(value, TensorMap):
        return Model(value)
    if isinstance(value, Mapping):
        return _from_state_dict(value) if "torch" in sys.modules else Model(value)
    hint = "; pass its state_dict(), or capture it" if hasattr(value, "state_dict") else ""
    raise ValidationError(f"expected a model or a dict of arrays, not {type(value).__name__}{hint}")


def _from_state_dict(state: Mapping[str, Any]) -> Model:
    tensors, extra = dict[str, Any](), dict[str, Any]()
    for key, entry in state.items():
        is_extra = not is_torch_tensor(entry) and str(key).endswith(EXTRA_STATE)
        for name, value in _leaves(key, entry) if is_extra else ((key, entry),):
            offered = _offered(name, value)
            (extra if is_extra and not is_tensor(offered) else tensors)[name] = offered
    return Model(tensors, metadata=extra)


def _offered(name: str, value: Any) -> Any:
    try:
        return from_torch(value) if is_torch_tensor(value) else value
    except ValidationError as error:
        raise ValidationError(f"tensor {name!r}: {error}") from None


def _leaves(name: str, value: Any) -> list[tuple[str, Any]]:
    """What a module's `get_extra_state` gave stays whole, unless it holds tensors."""
    items = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list | tuple)
        else ()
    )
    leaves = [leaf for step, item in items for leaf in _leaves(f"{name}.{step}", item)]
    return leaves if any(is_torch_tensor(leaf) for _, leaf in leaves) else [(name, value)]
