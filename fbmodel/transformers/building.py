"""build: from a checkpoint to a model that has been seen to answer as PyTorch does."""

import contextlib
import io
import logging
import os
from collections.abc import Callable
from typing import Any

from fbmodel.errors import ExecutionError, ValidationError
from fbmodel.ir.model import Model
from fbmodel.ir.tensors import info_of
from fbmodel.options import CAST_DTYPES, DEFAULT_LIMITS, QUANTIZED_BITS
from fbmodel.passes.shrinking import shrunk
from fbmodel.storage.provenance import Provenance, statuses_of
from fbmodel.storage.urls import without_credentials
from fbmodel.storage.using import FilesInUse
from fbmodel.text.settings import Task
from fbmodel.torch.capturing import capture
from fbmodel.torch.preparation import replaced
from fbmodel.transformers import describing, encoders, stages
from fbmodel.transformers.attention import fused_attention
from fbmodel.transformers.checking import Reference, some
from fbmodel.transformers.checkpoint import Checkpoint, place_in_transformers
from fbmodel.transformers.decoders import Generation
from fbmodel.transformers.length_check import with_length_check
from fbmodel.transformers.loading import Loaded, as_task, load_config, load_network, quiet, task_of
from fbmodel.transformers.recipes import Recipe
from fbmodel.transformers.repeats import Repeats
from fbmodel.transformers.reporting import byte_counter
from fbmodel.transformers.tidying import tidied
from fbmodel.transformers.trials import Tokens
from fbmodel.transformers.weights import NARROW, with_stored_weights

_log = logging.getLogger("fbmodel")


def build(
    source: str | os.PathLike[str],
    task: str | None = None,
    *,
    revision: str | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    progress: Callable[[str], None] | None = None,
) -> Model:
    """A model with graphs, weights, tokenizer and settings, from a name on the hub or a folder.

    It keeps the checkpoint's dtype, computes in float32, and is checked against PyTorch in float32. `dtype`
    and `quantize` go to `passes.cast` and `passes.quantize`, and the metadata "drift" says what they cost.
    `progress` is told of each step.
    """
    tell, asked = progress or (lambda step: None), None if task is None else as_task(task)
    if dtype not in (None, *CAST_DTYPES) or quantize not in (None, *QUANTIZED_BITS):
        raise ValidationError("dtype may be float32, float16 or bfloat16, and quantize may be int8 or int4")
    if (name := without_credentials(os.fspath(source))) != os.fspath(source):
        raise ValidationError(f"{name}: is neither a folder nor a name on the hub; put a token in HF_TOKEN")
    tell(f"Fetching {source}")
    checkpoint = Checkpoint.fetch(source, revision)
    with FilesInUse(trusting=False):
        model, reference, fused = _built(checkpoint, asked, tell)
        is_narrow = any(info_of(tensor).dtype in NARROW for _, tensor in model.tensors.entries())
        if quantize or dtype not in (None, "float32"):
            tell("Making it smaller")
            model = shrunk(model, None if dtype == "float32" else dtype, quantize, DEFAULT_LIMITS)
            model.metadata["drift"] = reference.drift(model, fused)
            _log.info("%s: the drift is %s", checkpoint.name, model.metadata["drift"])
        elif dtype and is_narrow:
            model = shrunk(model, dtype, None, DEFAULT_LIMITS)
    model._provenance = _provenance_of(checkpoint)
    return model


def _built(checkpoint: Checkpoint, asked: Task | None, tell: Callable[[str], None]) -> Any:
    config = load_config(checkpoint)
    task = asked or task_of(checkpoint, config)
    tell(f"Loading it for {task}")
    network, placeholders, weights, missing = loaded = load_network(checkpoint, config, task)
    metadata: dict[str, Any] = {"task": task.value, **checkpoint.provenance()}
    assets = checkpoint.papers() | {"config.json": network.config.to_json_string().encode()}
    with quiet():
        with checkpoint.failing_to(f"be built for {task}"):
            with placeholders.running(lambda count: None):
                recipe = _recipe(checkpoint, task, network, metadata, assets)
            total = len(recipe.trials) * sum(info_of(tensor).nbytes for tensor in weights.values())
            with placeholders.running(byte_counter(tell, "Running PyTorch on its weights", total)):
                reference = Reference(network, recipe)
        if lacking := missing.intersection(reference.used):
            raise ValidationError(f"{checkpoint.name}: lacks {some(lacking)}, which {task} needs")
        model, fused = _traced(checkpoint.name, loaded, recipe, reference, tell)
    if task is Task.GENERATION:
        metadata["text.cache_in_place"] = fused
    return model.replace(metadata=metadata, assets=assets), reference, fused


def _provenance_of(checkpoint: Checkpoint) -> Provenance:
    """The folder, and those of its files that a build reads."""
    folder = checkpoint.folder
    patterns = ("*.safetensors", "*model*.bin", "*config.json", "tokenizer*", "[0-9]*_*/*")
    files = [path for pattern in patterns for path in folder.glob(pattern)]
    return Provenance(
        None, statuses_of(map(str, [folder, *files, *map(checkpoint.path, checkpoint.papers())]))
    )


def _recipe(
    checkpoint: Checkpoint, task: Task, network: Any, metadata: dict[str, Any], assets: dict[str, bytes]
) -> Recipe:
    """This adds the task's own metadata and assets."""
    if task in (Task.CLASSIFICATION, Task.RANKING, Task.IMAGE_CLASSIFICATION):
        stages.refuse_stages(checkpoint)
        metadata["labels"] = describing.labels(network.config)
    if task is Task.RANKING and (count := network.config.num_labels) != 1:
        raise ValidationError(f"{checkpoint.name}: has {count} labels, and {task} needs one")
    if not task.is_of_text:
        return encoders.for_images(network, checkpoint)
    tokenizer = describing.load_tokenizer(checkpoint)
    metadata |= describing.text_settings(checkpoint, task, network, tokenizer)
    assets |= describing.text_assets(checkpoint, task, network, tokenizer)
    tokens = Tokens(network, tokenizer, describing.pad_id(network, tokenizer), metadata["text.max_length"])
    if task is Task.GENERATION:
        return Generation(network, tokens)
    if task is Task.EMBEDDING:
        return encoders.for_embedding(
            network, stages.load_stages(checkpoint), tokens, tokenizer.model_input_names
        )
    return encoders.for_classification(network, tokens, tokenizer.model_input_names)


def _traced(
    name: str, loaded: Loaded, recipe: Recipe, reference: Reference, tell: Callable[[str], None]
) -> tuple[Model, bool]:
    """The first way of tracing that passes the check, and whether that has fused attention."""
    network, placeholders, weights, _ = loaded
    for fused in (True, False):
        for repeats in (Repeats(network), None):
            try:
                tell("Tracing it" + ("" if fused and repeats else " again, in a plainer way"))
                model = with_stored_weights(_captured(network, recipe, fused, repeats), placeholders, weights)
                tell("Checking it against PyTorch")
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


def _captured(network: Any, recipe: Recipe, fused: bool, repeats: Repeats | None) -> Model:
    methods = recipe.methods(fused)
    with (
        contextlib.redirect_stderr(io.StringIO()),  # The exporter prints its whole graph when it fails.
        fused_attention(network) if fused else contextlib.nullcontext(),
        repeats.skipping() if repeats else contextlib.nullcontext(),
        replaced(network, **{name: method.function for name, method in methods.items()}),
    ):
        model = capture(network, methods={name: method.example for name, method in methods.items()})
    return with_length_check(tidied(repeats.completed(model) if repeats else model, fused))
