"""What sentence-transformers reads of a checkpoint: its list of stages, and their settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fbmodel.errors import UnsupportedFormatError
from fbmodel.formats.safetensors.built.stages import MODULES, NETWORK, PIPELINE
from fbmodel.text.settings import Task
from fbmodel.transformers import sentence_keys as keys
from fbmodel.transformers.checkpoint import Checkpoint
from fbmodel.transformers.keys import KnownKeys, unfollowed
from fbmodel.transformers.tokenizer_keys import TOKENIZER_ARGUMENTS

EMBEDDER, CROSS_ENCODER = "SentenceTransformer", "CrossEncoder"
_OLDER_NETWORKS = "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"
# Each part that is loaded, and the keys of its arguments. The older name wins.
ARGUMENTS = {
    "config": ("config_args", "config_kwargs"),
    "tokenizer": ("tokenizer_args", "processor_kwargs"),
    "model": ("model_args", "model_kwargs"),
}
# For each kind of network: the task that loads it here, and the outputs that it can hand on, by what name.
_NETWORKS = {
    "feature-extraction": (
        Task.EMBEDDING,
        {"last_hidden_state": "token_embeddings", "pooler_output": "sentence_embedding"},
    ),
    "sequence-classification": (Task.CLASSIFICATION, {"logits": "scores"}),
    "text-generation": (Task.GENERATION, {"logits": "causal_logits"}),
}


def listed_stages(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """Each stage's class name and folder. One from the repository's own code keeps its whole name."""
    with checkpoint.failing_to(f"read its {MODULES}"):
        stages = [
            (kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, stage["path"])
            for stage in checkpoint.json(MODULES)
            for kind in [stage["type"]]
        ]
    if stages and stages[0][0] != "Transformer":
        raise unknown_stage(checkpoint, stages[0][0])
    return stages


def unknown_stage(checkpoint: Checkpoint, kind: str) -> UnsupportedFormatError:
    return UnsupportedFormatError(
        f"{checkpoint.name}: {MODULES} has a stage {kind!r} that cannot be built there, and the model "
        "would be wrong without it"
    )


def network_folder(checkpoint: Checkpoint) -> Path:
    return checkpoint.path(next((path for _, path in listed_stages(checkpoint)), ""))


def network_json(checkpoint: Checkpoint, name: str) -> Any:
    return checkpoint.json(str(network_folder(checkpoint).relative_to(checkpoint.folder)), name)


def saved_as(checkpoint: Checkpoint) -> str | None:
    """The class that saved it. None for a checkpoint of transformers alone."""
    if not listed_stages(checkpoint):
        return None
    return str(_object(checkpoint, PIPELINE).get("model_type") or EMBEDDER)


class SentenceFiles:
    """As the class for `task` reads them. It passes over those that another class saved."""

    def __init__(self, checkpoint: Checkpoint, task: Task) -> None:
        self.checkpoint, self.task = checkpoint, task
        reader = {Task.EMBEDDING: EMBEDDER, Task.CLASSIFICATION: CROSS_ENCODER, Task.RANKING: CROSS_ENCODER}
        self.are_read = task in reader and saved_as(checkpoint) == reader[task]
        self.stages = listed_stages(checkpoint)[1:] if self.are_read else []
        self.pipeline = _object(checkpoint, PIPELINE) if self.are_read else {}
        self._file, self.network = NETWORK, dict[str, Any]()
        for name in (NETWORK, *(f"sentence_{kind}_config.json" for kind in _OLDER_NETWORKS)):
            if self.are_read and not self.network:
                self._file, self.network = name, _object(checkpoint, listed_stages(checkpoint)[0][1], name)

    def check(self) -> None:
        """Each stage's own config is checked as the stage is loaded."""
        name, file = self.checkpoint.name, self._file
        for stage in self.checkpoint.json(MODULES):
            keys.MODULE.check(stage, name, MODULES)
        keys.PIPELINE.check(self.pipeline or {"model_type": saved_as(self.checkpoint)}, name, PIPELINE)
        keys.NETWORK.check(self.network, name, file)
        for part, table in (("tokenizer", TOKENIZER_ARGUMENTS), ("model", keys.MODEL_ARGUMENTS)):
            table.check(self._arguments(part), name, f"{file}, among the {part}'s arguments,")
        keys.PROCESSING.check(processing := self._part(self.network, "processing_kwargs"), name, file)
        for part in ("text", "common"):
            keys.TOKENIZING.check(self._part(processing, part), name, f"{file}, under processing_kwargs,")
        given = self._part(processing, "chat_template")
        keys.TEMPLATING.check({k: given[k] for k in given.keys() & keys.TEMPLATING.neutral}, name, file)
        keys.MODALITY.check(self._modality(), name, f"{file}, under modality_config,")
        if (handed := self.network.get("module_output_name")) and handed != self.handed_on:
            raise unfollowed(name, file, "module_output_name", handed)

    @property
    def network_task(self) -> Task:
        """The task whose class of network it needs, since a ranker's head may be among its stages."""
        return _NETWORKS[self._kind][0] if self.are_read and self._kind in _NETWORKS else self.task

    @property
    def output(self) -> str:
        """Which of the network's outputs the stages take."""
        return str(self._modality().get("method_output_name") or next(iter(_NETWORKS[self._kind][1])))

    @property
    def handed_on(self) -> str | None:
        """The name by which the stages know that."""
        return _NETWORKS[self._kind][1].get(self.output)

    @property
    def message_format(self) -> str | None:
        """None unless texts go through the chat template."""
        modalities = self._part(self.network, "modality_config")
        return str(self._modality().get("format", "auto")) if "message" in modalities else None

    def arguments(self, part: str) -> dict[str, Any]:
        """Those that bear on the answer. A name that starts with `_` could lead to another file."""
        given = {k: v for k, v in self._arguments(part).items() if k not in keys.OF_LOADING}
        if part == "config":
            plain = [key for key in given if not key.startswith("_") and key not in keys.OF_OTHER_FILES]
            KnownKeys(followed=plain).check(given, self.checkpoint.name, self._file)
        else:
            place = f"{self._file}, among the {part}'s arguments,"
            TOKENIZER_ARGUMENTS.check(given, self.checkpoint.name, place)
        return given

    def processing(self, part: str) -> dict[str, Any]:
        return self._part(self._part(self.network, "processing_kwargs"), part)

    @property
    def forced_length(self) -> int | None:
        """A limit that goes before every other."""
        parts = ("chat_template", "text", "common") if self.message_format else ("common", "text")
        return next((length for part in parts if (length := self.processing(part).get("max_length"))), None)

    def stored_network(self) -> dict[str, Any]:
        """Without what the built file's config, tokenizer and limit have taken in."""
        taken = {key for names in ARGUMENTS.values() for key in names}
        taken |= {"query_length", "document_length"} if self.forced_length else set()
        stored = {key: value for key, value in self.network.items() if key not in taken}
        if parts := self._part(stored, "processing_kwargs"):
            stored["processing_kwargs"] = {
                part: {k: v for k, v in self.processing(part).items() if k != "max_length"} for part in parts
            }
        return stored

    @property
    def _kind(self) -> str:
        return str(self.network.get("transformer_task") or "feature-extraction")

    def _arguments(self, part: str) -> dict[str, Any]:
        return next((self._part(self.network, key) for key in ARGUMENTS[part] if key in self.network), {})

    def _modality(self) -> dict[str, Any]:
        modalities = self._part(self.network, "modality_config")
        return self._part(modalities, "message" if "message" in modalities else "text")

    def _part(self, settings: Mapping[str, Any], key: str) -> dict[str, Any]:
        return _as_object(settings.get(key) or {}, self.checkpoint, f"{key!r} in {self._file}")


def config_arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    """They describe the saved network, whatever it is built for."""
    task = Task.RANKING if saved_as(checkpoint) == CROSS_ENCODER else Task.EMBEDDING
    return SentenceFiles(checkpoint, task).arguments("config")


def _object(checkpoint: Checkpoint, *parts: str) -> dict[str, Any]:
    return _as_object(checkpoint.json(*parts), checkpoint, parts[-1])


def _as_object(content: Any, checkpoint: Checkpoint, what: str) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise UnsupportedFormatError(f"{checkpoint.name}: its {what} is no JSON object")
    return content
