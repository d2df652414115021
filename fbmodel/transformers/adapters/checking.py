"""Give raw inputs to a tuned model and to its reference, whose network is the tuned graph itself."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

from fbmodel.errors import ExecutionError, ValidationError
from fbmodel.formats.safetensors.built.weights import stages_of
from fbmodel.ir.model import Model
from fbmodel.speech import SpeechModel
from fbmodel.text.model import TextModel
from fbmodel.text.settings import Task
from fbmodel.torch.preparation import replaced
from fbmodel.transformers import sentence_stages
from fbmodel.transformers.adapters.applying import Applied
from fbmodel.transformers.adapters.folders import with_float_stages
from fbmodel.transformers.adapters.methods import ends_of, shape_of
from fbmodel.transformers.adapters.reading import Adapter
from fbmodel.transformers.recipes import compiled_for_check
from fbmodel.transformers.sentence_files import SentenceFiles, config_arguments, listed_stages
from fbmodel.transformers.tasks.draft import ModelDraft
from fbmodel.transformers.tasks.families import check_answers
from fbmodel.vision.preprocessing import PREPROCESSING, Preprocessing

_ANOTHER_BASE = "give the base's checkpoint folder as the base, and not a built file"


def check_stages(adapter: Adapter, model: Model, config: Any) -> None:
    """sentence-transformers saves its stages beside an adapter. Their numbers show in `check`."""
    if not listed_stages(checkpoint := adapter.checkpoint):
        return
    assert model.graph is not None
    theirs = sentence_stages.load_stages(checkpoint, Task(model.metadata["task"]))
    kinds = [stage.class_name for stage in stages_of(model).values()]
    skips_prompt = not all(getattr(stage, "includes_prompt", True) for stage in theirs.values())
    takes_mask = any(value.name == "pooling_mask" for value in model.graph.inputs)
    if kinds != [type(stage).__name__ for stage in theirs.values()] or skips_prompt != takes_mask:
        raise ValidationError(
            f"{adapter.name}: its pooling or later stages ({', '.join(theirs)}) are not those of its base; "
            f"{_ANOTHER_BASE}"
        )
    for key, value in config_arguments(checkpoint).items():
        # transformers passes over an argument that a config has no field for.
        if getattr(config, key, value) != value:
            raise ValidationError(
                f"{adapter.name}: loads its network with another {key!r:.80} than its base has; "
                f"{_ANOTHER_BASE}"
            )


def check(adapter: Adapter, applied: Applied, draft: ModelDraft, report: Callable[[str], None]) -> None:
    """The base's network was checked by its build, and each kind of edit against numpy."""
    _check_size(adapter, model := with_float_stages(applied.model))
    try:
        if applied.resized:
            _run(draft.task, model)
        with replaced(draft.network, forward=_forward_by_graph(draft, model)):
            check_answers(draft, model, report)
    except ExecutionError as error:
        if not applied.resized:
            raise
        raise ValidationError(
            f"{adapter.name}: has another number of tokens or labels than its base, whose graph cannot "
            f"follow that ({error}); resize the base's checkpoint, and build that first"
        ) from error
    except ValidationError as error:
        cause = "its base was edited, or built by an earlier release"
        if listed_stages(adapter.checkpoint)[1:]:
            cause = "its pooling or later stages are not those of its base"
        raise ValidationError(f"{error}; if {cause}, {_ANOTHER_BASE}") from error


def _check_size(adapter: Adapter, model: Model) -> None:
    if (steps := model.metadata.get(PREPROCESSING)) is None or model.graph is None:
        return
    given, taken = Preprocessing(**steps).final_size, list(shape_of(model.graph.inputs[0])[2:])
    if given != taken:
        raise ValidationError(
            f"{adapter.name}: its image processor gives the size {given}, and its base's graph "
            f"takes {taken}; copy that processor's settings into the base's checkpoint, and build that first"
        )


def _run(task: Task, model: Model) -> None:
    """The old number of tokens may be written into a graph, and the checks of these tasks run none."""
    if task is Task.GENERATION:
        TextModel(model).generate("a", 1)
    elif task is Task.SPEECH:
        SpeechModel(model).transcribe((np.zeros(1600, np.float32), 16_000))


def _forward_by_graph(draft: ModelDraft, model: Model) -> Callable[..., Any]:
    """The graph up to its first stage. Only the families that have no stand-in of their own call it."""

    @functools.wraps(draft.network.forward)
    def forward(**inputs: Any) -> Any:
        output = _before_stages(model)
        graph, ids = compiled_for_check(model, outputs=[output]), inputs["input_ids"]
        given = {"attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)} | inputs
        result = torch.tensor(graph.run({v.name: given[v.name].numpy() for v in graph.inputs})[output])
        files = SentenceFiles(draft.checkpoint, draft.task)
        name = files.output if files.are_read or draft.task is Task.EMBEDDING else "logits"
        # The graph has only the last token's logits.
        is_of_last = files.are_read and files.handed_on == "causal_logits"
        return transformers.utils.ModelOutput({name: result[:, None] if is_of_last else result})

    return forward


def _before_stages(model: Model) -> str:
    """The name of what the network gives in the model's graph."""
    assert model.graph is not None
    modules = stages_of(model)
    for node in model.graph.nodes:
        if "module" in node.attributes and (name := node.attributes["module"].value) in modules:
            method = modules[name].methods[node.attributes["method"].value]
            return str(node.inputs[method.graph.inputs.index(ends_of(method)[0])])
    return model.graph.outputs[0].name
