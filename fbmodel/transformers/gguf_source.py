"""A GGUF file as a checkpoint that can be built."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import transformers

from fbmodel.api import load
from fbmodel.errors import UnsupportedFormatError, ValidationError
from fbmodel.storage.scratch import scratch_folder
from fbmodel.storage.urls import file_name, is_url, without_credentials
from fbmodel.text.settings import GENERATION
from fbmodel.transformers.checkpoint import Checkpoint
from fbmodel.transformers.gguf_config import config_of
from fbmodel.transformers.gguf_header import GgufHeader
from fbmodel.transformers.gguf_tokenizer import GgufVocabulary
from fbmodel.transformers.gguf_weights import GgufWeights
from fbmodel.transformers.loading import quiet
from fbmodel.transformers.sources import GGUF, location_of

_SAMPLING = {
    "temp": "temperature",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def open_checkpoint(
    source: str | os.PathLike[str], revision: str | None, kind: str | None
) -> contextlib.AbstractContextManager[Checkpoint]:
    """`kind` is the source's `file_kind`."""
    if kind == GGUF:
        return gguf_checkpoint(source, revision)
    return contextlib.nullcontext(Checkpoint.fetch(source, revision))


@contextlib.contextmanager
def gguf_checkpoint(source: str | os.PathLike[str], revision: str | None = None) -> Iterator[Checkpoint]:
    """Its weights are views of the file, and outlast the `with` statement. A remote file is cached."""
    location = location_of(source, revision)
    if revision is not None and not location.startswith("hf://"):
        raise ValidationError(f"{without_credentials(location)}: only a file on the hub has revisions")
    name, loaded = without_credentials(location) if is_url(location) else file_name(location), load(location)
    header = _header_of_model(name, loaded.metadata)
    with scratch_folder() as folder:
        checkpoint = Checkpoint(name, Path(folder), None)
        with checkpoint.failing_to("be read as a model"), quiet():
            tensors = dict(loaded.tensors.entries())
            settings, vocabulary = config_of(header, tensors), GgufVocabulary(header)
            if len(vocabulary) > (rows := settings["vocab_size"]):
                raise ValidationError(f"{name}: has {len(vocabulary):,} tokens, and embeds only {rows:,}")
            ids = {f"{role}_token_id": vocabulary.ids.get(role) for role in ("bos", "eos", "pad")}
            config = transformers.AutoConfig.for_model(**settings | ids)
            tokenizer, generation = vocabulary.tokenizer(), ids | _generation(header, vocabulary)
            header.refuse_unread()
            weights = GgufWeights(header, config, tensors)
            config.save_pretrained(folder)
        checkpoint.path(GENERATION).write_text(json.dumps(generation))
        if is_url(location):
            # Only now, since a header is enough to refuse a file.
            loaded.prefetch()
        terms = header.text("general.license.name", header.text("general.license", ""))
        yield checkpoint._replace(
            weights=weights.tensors(),
            amend=weights.amend,
            tokenizer=tokenizer,
            facts={"source_format": "gguf", "license": terms},
            files=loaded.provenance().sources(),
        )


def _header_of_model(name: str, metadata: Mapping[str, Any]) -> GgufHeader:
    """Other things than whole models come as GGUF too, often in the same repository."""
    kind, architecture = (str(metadata.get(f"general.{key}", "model")) for key in ("type", "architecture"))
    if "split.no" in metadata and str(metadata["split.no"]) != "0":
        problem = "is a later part of a split file; name the first, whose name has -00001-of-"
    elif kind == "adapter" or "adapter.type" in metadata:
        problem = "is a LoRA adapter for llama.cpp; build the PEFT adapter that it was made from, with --base"
    elif kind in ("mmproj", "clip-vision") or architecture == "clip":
        problem = "is a projector for images or sound; name the language model that goes with it"
    elif kind != "model":
        problem = f"is no model, since its general.type is {kind[:80]!r}"
    else:
        return GgufHeader(name, metadata)
    raise UnsupportedFormatError(f"{name}: {problem}")


def _generation(header: GgufHeader, vocabulary: GgufVocabulary) -> dict[str, Any]:
    settings: dict[str, Any] = {
        ours: header.number(key)
        for theirs, ours in _SAMPLING.items()
        if (key := f"general.sampling.{theirs}") in header
    }
    if (key := "general.sampling.top_k") in header:
        settings["top_k"] = max(header.count(key, 0, least=-1), 0)
    return settings | {
        # transformers refuses to save a setting for sampling without this.
        "do_sample": bool(settings.keys() - {"repetition_penalty"}),
        "eos_token_id": vocabulary.end_ids or None,
        "suppress_tokens": header.items("tokenizer.ggml.suppress_tokens", int, default=[]) or None,
    }
