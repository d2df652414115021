"""GraphDumper: from a model to a file of any writable format."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from fbmodel.errors import SerializationError, UnsupportedFormatError, ValidationError, warn
from fbmodel.formats.fbm.writer import FileWriter
from fbmodel.formats.origin import Origin
from fbmodel.formats.registry import as_format, codec_for, format_for_name
from fbmodel.identification.probing import probe
from fbmodel.interop.torch_tensors import is_torch_tensor
from fbmodel.ir.graph import Node
from fbmodel.ir.model import Model, node_count
from fbmodel.ir.plan import Plan
from fbmodel.options import GraphDumpConfig, GraphDumpFormat
from fbmodel.passes import optimize_for_inference, prune, validate
from fbmodel.passes.bypass import is_training_edge, remove_nodes
from fbmodel.passes.strip import strip_labels
from fbmodel.serializer.dumpable import Dumpable, as_model
from fbmodel.serializer.overlays import base_for, dump_overlay
from fbmodel.serializer.overwriting import check_target, still_needed
from fbmodel.serializer.replace_checks import check_replacing
from fbmodel.serializer.result import LoadResult
from fbmodel.serializer.source_files import sources_of
from fbmodel.storage import OutputFile, Target
from fbmodel.storage.atomic import sync_tree
from fbmodel.storage.in_use import using_files
from fbmodel.storage.input import family_of
from fbmodel.storage.permissions import deriving_from

_OTHER_SUFFIXES = ".bin", ".ckpt", ".h5", ".keras", ".npy", ".ort", ".pb", ".pkl", ".pt2", ".tflite", ".zip"


@dataclass(frozen=True)
class DumpResult:
    """What a dump wrote: its `content_hash`, its `total_bytes`, and the `tensor_bytes` among those.

    `params` names the tensors, and `inputs` and `outputs` those of `forward`. These and `node_count` describe
    the model even where the format keeps no graph.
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

    def __init__(self, file: Target, format: GraphDumpFormat | None) -> None:
        self._target = OutputFile(file)
        asked = format or format_for_name(self._target.name)
        self._format = format = asked or GraphDumpFormat.FLATBUFFERS
        self._format_is_guess = asked is None
        if (writer := codec_for(format).writer(self._target.name)) is None:
            raise UnsupportedFormatError(
                f"{self._target.name}: the {format.value} format can be read but not written; save as .fbm"
            )
        self._writer = writer

    @classmethod
    def make(cls, file: Target, format: GraphDumpFormat | str | None = None) -> "GraphDumper":
        """A dumper for `file`. Without `format` the suffix decides, and an unknown one means FLATBUFFERS."""
        return cls(file, None if format is None else as_format(format))

    @staticmethod
    def should_remove_in_dump(node: Node) -> bool:
        """Whether a dump wires the node's first input to its readers instead. Subclasses may widen it."""
        return is_training_edge(node)

    def dump(self, model: Dumpable, config: GraphDumpConfig | None = None) -> DumpResult:
        """Write anything that `save` takes, with the options in `config`."""
        return self._dump(model, config or GraphDumpConfig())

    @using_files
    def _dump(
        self,
        model: Dumpable,
        config: GraphDumpConfig,
        plans: Sequence[Plan] = (),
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
        name, suffix = target.name, os.path.splitext(target.name)[1].lower() if self._format_is_guess else ""
        if suffix in _OTHER_SUFFIXES:
            warn("%s: is written as .fbm, whatever %s suggests; name it so, or give the format", name, suffix)
        final = self._transformed(_with_entries(given, metadata, assets), config)
        if self._format is GraphDumpFormat.SAFETENSORS and _lacks_torch_format(model, final, origin):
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
                if base is not None:
                    written = dump_overlay(final, plans, base, target, config)
                elif plans:
                    written = FileWriter(final, config, plans).write(target)
                else:
                    written = self._writer.dump(final, target, config)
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
        self, model: Model, target: OutputFile, config: GraphDumpConfig, kept: Sequence[Plan]
    ) -> AbstractContextManager[Sequence[Plan]]:
        if not config.prepare:
            return contextlib.nullcontext(kept if self._format is GraphDumpFormat.FLATBUFFERS else ())
        from fbmodel.serializer.preparing import new_plans  # Only preparing needs the runtime.

        return new_plans(model, target, self._format, config.limits)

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


def _lacks_torch_format(given: Dumpable, model: Model, origin: Origin | None) -> bool:
    if "format" in model.metadata:
        return False
    if origin is not None and any(probe(file).kind == "pytorch" for file in origin.files[:2]):
        return True
    is_state_dict = isinstance(given, dict) and any(map(is_torch_tensor, given.values()))
    return is_state_dict or any(name.endswith("config.json") for name in model.assets)
