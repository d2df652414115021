"""build: from a checkpoint to a model that has been seen to answer as PyTorch does."""

import contextlib
import functools
import io
import logging
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from fbmodel.errors import ExecutionError, ValidationError
from fbmodel.formats.progress import ProgressMeter
from fbmodel.formats.safetensors.built.weights import UNTRAINED
from fbmodel.ir.model import Model
from fbmodel.ir.tensors import info_of
from fbmodel.options import CAST_DTYPES, QUANTIZED_BITS, Progress
from fbmodel.passes.casting import NARROW
from fbmodel.passes.shrinking import check_keep
from fbmodel.passes.spilling import spilled
from fbmodel.storage.in_use import FilesInUse
from fbmodel.storage.provenance import Provenance
from fbmodel.storage.urls import without_credentials
from fbmodel.text.corpus import Texts, as_items
from fbmodel.text.drift import shrunk_with_drift
from fbmodel.text.settings import Task
from fbmodel.torch.capturing import capture
from fbmodel.torch.preparation import replaced
from fbmodel.transformers.adapters.building import build_with_adapter
from fbmodel.transformers.adapters.reading import adapter_in
from fbmodel.transformers.attention import fused_attention
from fbmodel.transformers.checking import Reference
from fbmodel.transformers.checkpoint import Checkpoint, place_in_transformers
from fbmodel.transformers.gguf_source import open_checkpoint
from fbmodel.transformers.length_check import with_length_check
from fbmodel.transformers.loading import Loaded, as_task, load_config, load_network, quiet, task_of
from fbmodel.transformers.rebuilding import rebuilding
from fbmodel.transformers.recipes import Recipe
from fbmodel.transformers.repeated_layers import RepeatedLayers
from fbmodel.transformers.sources import BUILT, file_kind
from fbmodel.transformers.tasks.draft import ModelDraft
from fbmodel.transformers.tasks.families import FAMILIES, check_answers
from fbmodel.transformers.tidying import tidied
from fbmodel.transformers.weights import with_stored_weights
from fbmodel.wording import listed, size

_log = logging.getLogger("fbmodel")
_SECONDS_BETWEEN = 5


def build(
    source: str | os.PathLike[str],
    task: str | None = None,
    *,
    revision: str | None = None,
    base: str | os.PathLike[str] | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    keep: Sequence[str] = (),
    texts: Texts | None = None,
    measure: bool = True,
    progress: Callable[[str], None] | None = None,
) -> Model:
    """Turn a checkpoint into a `Model` with graphs, weights, tokenizer and settings, checked against PyTorch.

    `source` is a name on the hub, a folder, a GGUF file's path or URL, a built file, or a PEFT adapter. No
    code from it is run. `revision` is a branch, tag or commit on the hub. `task` is named as on the hub, and
    is by default the checkpoint's own. A built file keeps what you have added to it.

    An adapter goes onto `base`, or else onto the weights in its own local folder, or else onto the model that
    it names. It may name a model on the hub, and never a file or a URL. An adapter in a local folder may also
    name another folder, whose weights then go into the result. So give `base` for a stranger's adapter.

    The weights are read-only views of the source, so save the model before you overwrite that. `dtype`,
    `quantize` and `keep` go to `passes.cast` and `passes.quantize`. With `measure`, the metadata "drift" says
    what they cost, on `texts` if you give those. `progress` is called with a line of text for each step.

    The build fails if an output differs from PyTorch's by more than 0.0002 of the largest one, on texts of
    up to 512 tokens, or 300 for generation.

    - sentence-transformers' stages may be `Pooling`, `Dense`, `LayerNorm`, `Normalize`, `Dropout` and
      `LogitScore`.
    - The image processor may be that of BEiT, BiT, CLIP, ConvNeXt, DeiT, DINOv3, EfficientNet, LeViT,
      MobileNet V1 or V2, MobileViT, PoolFormer, PVT, SegFormer, SigLIP or ViT, or timm's `pretrained_cfg`.
      ResNet, Swin, DINOv2 and most others use one of those. It must give pictures of one size.
    - A setting that is unknown or cannot be followed stops the build, and the error names it. Examples are
      `penalty_alpha`, `num_beam_groups`, `force_words_ids`, `guidance_scale`, a quantized cache, a
      tokenizer's `split_special_tokens`, a processor's `do_pad`, and Whisper's `condition_on_prev_tokens`,
      `logprob_threshold` and `no_speech_threshold`.
    """
    report, asked = progress or (lambda step: None), None if task is None else as_task(task)
    if dtype not in (None, *CAST_DTYPES) or quantize not in (None, *QUANTIZED_BITS):
        raise ValidationError("dtype may be float32, float16 or bfloat16, and quantize may be int8 or int4")
    check_keep(keep, quantize)
    items = None if texts is None else as_items(texts)
    report(f"Fetching {without_credentials(os.fspath(source))}")
    with FilesInUse(trusting=False):
        model = _from_any(source, revision, base, asked, report)
        is_narrow = any(info_of(tensor).dtype in NARROW for _, tensor in model.tensors.entries())
        if not (quantize or dtype) or (dtype == "float32" and not quantize and not is_narrow):
            return model
        options: dict[str, Any] = {"keep": keep, "texts": items, "measure": measure, "tell": report}
        return shrunk_with_drift(model, dtype, quantize, progress=_in_lines(report, "New weights"), **options)


def _from_any(
    source: str | os.PathLike[str],
    revision: str | None,
    base: str | os.PathLike[str] | None,
    task: Task | None,
    report: Callable[[str], None],
) -> Model:
    built = functools.partial(_built, report=report)
    if (kind := file_kind(source, revision)) == BUILT:
        with rebuilding(source, revision) as again:
            return again.finished(built(again.checkpoint, task or again.task))
    with open_checkpoint(source, revision, kind) as checkpoint:
        adapter = adapter_in(checkpoint)
        return build_with_adapter(adapter, base, task, built, report) if adapter else built(checkpoint, task)


def _built(checkpoint: Checkpoint, asked: Task | None, report: Callable[[str], None]) -> Model:
    config = load_config(checkpoint)
    task = asked or task_of(checkpoint, config)
    report(f"Loading it for {task}")
    network, placeholders, weights, missing = loaded = load_network(checkpoint, config, task)
    metadata: dict[str, Any] = {"task": task.value, **checkpoint.provenance()}
    assets = checkpoint.kept_files() | {"config.json": network.config.to_json_string().encode()}
    draft = ModelDraft(checkpoint, task, network, metadata, assets, placeholders)
    with quiet():
        with checkpoint.failing_to(f"be built for {task}"):
            with placeholders.running(None):
                recipe = FAMILIES[task].recipe(draft)
            total = len(recipe.trials) * sum(info_of(tensor).nbytes for tensor in weights.values())
            report(step := "Running PyTorch on its weights")
            with placeholders.running(ProgressMeter(_in_lines(report, step), total).advance):
                reference = Reference(network, recipe)
        if lacking := missing.intersection(reference.used):
            raise ValidationError(f"{checkpoint.name}: lacks {listed(sorted(lacking))}, which {task} needs")
        model, fused = _traced(checkpoint.name, loaded, recipe, reference, report)
    if task in (Task.GENERATION, Task.SPEECH):
        metadata["text.cache_in_place"] = fused
    if untrained := [name for name, _ in network.named_parameters(remove_duplicate=False) if name in missing]:
        metadata[UNTRAINED] = untrained
    model = model.replace(metadata=metadata, assets=assets)
    model._provenance = Provenance(None, checkpoint.files or {})
    check_answers(draft, model, report)
    return model


def _traced(
    name: str, loaded: Loaded, recipe: Recipe, reference: Reference, report: Callable[[str], None]
) -> tuple[Model, bool]:
    """The first way of tracing that passes the check, and whether that has fused attention."""
    network, placeholders, weights, _ = loaded
    for fused in (True, False):
        for repeats in (RepeatedLayers(network), None):
            try:
                report("Tracing it" + ("" if fused and repeats else " again, in a plainer way"))
                model = with_stored_weights(_captured(network, recipe, fused, repeats), placeholders, weights)
                # Those that transformers joined or split, of which the engine would keep private copies.
                model = spilled(model, _in_lines(report, "Rearranged weights"))
                report("Checking it against PyTorch")
                reference.check_weights(model)
                reference.check_answers(model, fused)
            except (ValidationError, ExecutionError) as error:
                fault = error
                _log.debug("%s: with fused=%s and repeats=%s, %s", name, fused, bool(repeats), fault)
                if repeats and not repeats.copies:
                    break
            else:
                return model, fused
    raise ValidationError(f"{name}: cannot be built: {_brief(fault)}") from fault


def _brief(error: Exception) -> str:
    """The exporter's cause and the model's line, without its advice to the authors of models."""
    cause = str(error).partition("\n")[0].partition(", and a saved model keeps no state")[0][:400]
    return cause + place_in_transformers(str(error))


def _captured(network: Any, recipe: Recipe, fused: bool, repeats: RepeatedLayers | None) -> Model:
    methods = recipe.methods(fused)
    with (
        contextlib.redirect_stderr(io.StringIO()),  # The exporter prints its whole graph when it fails.
        fused_attention(network) if fused else contextlib.nullcontext(),
        repeats.skipping() if repeats else contextlib.nullcontext(),
        replaced(network, **{name: method.function for name, method in methods.items()}),
    ):
        model = capture(network, methods={name: method.example for name, method in methods.items()})
    return with_length_check(tidied(repeats.completed(model) if repeats else model, fused))


def _in_lines(report: Callable[[str], None], step: str) -> Progress:
    """Bytes as lines of text. A step that is over quickly says nothing."""
    last = time.monotonic()

    def count(done: int, total: int) -> None:
        nonlocal last
        if (now := time.monotonic()) - last >= _SECONDS_BETWEEN:
            last = now
            report(f"{step}: {size(min(done, total))} of {size(total)}")

    return count
