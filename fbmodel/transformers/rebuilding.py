"""A built file, or one that was converted from a checkpoint's folder, as a checkpoint to build from."""

import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from fbmodel.api import load, save
from fbmodel.errors import ValidationError
from fbmodel.formats.known_files import STAGE, is_tokenizers
from fbmodel.formats.safetensors.built.checkpoint import checkpoint_of, naming, other_metadata
from fbmodel.formats.safetensors.built.settings import PLAIN_TOKENIZER, TOKENIZER_CONFIG
from fbmodel.formats.safetensors.built.stages import MODULES, NETWORK, PIPELINE
from fbmodel.formats.safetensors.built.weights import is_built, stages_of, unrelated_tensors
from fbmodel.ir.model import Model, loose_tensors
from fbmodel.storage.asset_names import check_file_names
from fbmodel.storage.scratch import scratch_folder
from fbmodel.storage.urls import file_name, is_url, local_path
from fbmodel.text.settings import TOKENIZER, Task, built_task
from fbmodel.transformers.checkpoint import Checkpoint
from fbmodel.transformers.loading import quiet

# Facts about the graphs, which are new.
_TRACED = "text.cache_in_place", "text.has_encoder"


class Rebuild(NamedTuple):
    checkpoint: Checkpoint
    old: Model

    @property
    def task(self) -> Task | None:
        """It may have been chosen against the checkpoint's own."""
        return built_task(self.old)

    def finished(self, model: Model) -> Model:
        """With the old one's origin, and all that its users added or edited."""
        old, metadata = self.old, dict(model.metadata)
        metadata["source"] = Path(file_name(self.checkpoint.name)).stem
        metadata |= {key: value for key, value in other_metadata(old).items() if key != "format"}
        if self.task is built_task(model):
            edited = (key for key in old.metadata if key.startswith("text.") and key not in _TRACED)
            metadata |= {key: old.metadata[key] for key in edited}
        if "quantization" in old.metadata:
            metadata["quantization"] = old.metadata["quantization"]
        stages = stages_of(old)
        added = {name: old.assets[name] for name in old.assets if not _is_made_anew(name, stages)}
        others = (
            name for name in (unrelated_tensors(old) if old.module else ()) if name not in model.tensors
        )
        tensors = dict(loose_tensors(model).entries()) | {name: old.tensors.entry(name) for name in others}
        model = model.replace(tensors=tensors, metadata=metadata, assets=added | dict(model.assets))
        model._provenance = old._provenance
        return model


@contextlib.contextmanager
def rebuilding(source: str | os.PathLike[str], revision: str | None = None) -> Iterator[Rebuild]:
    """The checkpoint's weights are the file's own, and outlast the `with` statement. Its folder does not."""
    loaded = load(source)
    old, name = loaded.model, loaded._name
    if revision is not None:
        raise ValidationError(f"{name}: is a file, and only a checkpoint on the hub has revisions")
    with naming(f"{name}:"):
        if old.module is None and "adapter_config.json" in old.assets:
            raise ValidationError("was converted from an adapter's folder; convert it back, and build that")
        weights, stages, files = checkpoint_of(old, keeps_blocks=True)
    stage_files = {f"{stage}/model.safetensors": state for stage, state in stages.items()}
    check_file_names([*files, *stage_files])
    if is_url(local_path(os.fspath(source))):
        # A build reads each weight several times.
        loaded.prefetch()
    with scratch_folder() as folder:
        checkpoint = Checkpoint(name, Path(folder), None, weights)
        for file in (*files, *stage_files):
            (path := checkpoint.path(file)).parent.mkdir(parents=True, exist_ok=True)
            if file in stage_files:
                save(stage_files[file], path)
            else:
                path.write_bytes(files[file])
        yield Rebuild(checkpoint._replace(tokenizer=plain_tokenizer(checkpoint, old)), old)


def plain_tokenizer(checkpoint: Checkpoint, old: Model) -> Any:
    """None unless it is of no model's class. AutoTokenizer may choose one, which splits texts otherwise."""
    if not is_built(old) or TOKENIZER not in old.assets:
        return None
    if checkpoint.json(TOKENIZER_CONFIG).get("tokenizer_class") != PLAIN_TOKENIZER:
        return None
    with checkpoint.failing_to("load its tokenizer"), quiet():
        return transformers.TokenizersBackend.from_pretrained(checkpoint.folder)


def _is_made_anew(asset: str, stages: Collection[str]) -> bool:
    """Such a file would contradict the new ones, or hold the same again."""
    folder = asset.rpartition("/")[0]
    is_of_stages = asset in (MODULES, NETWORK, PIPELINE) or folder in stages or STAGE.fullmatch(folder)
    return bool(is_of_stages) or is_tokenizers(asset)
