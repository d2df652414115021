"""What to trace of a model that gives numbers for each token, and what its file must say."""

import inspect
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fbmodel.errors import UnsupportedFormatError
from fbmodel.ir.model import Model
from fbmodel.text.questions import OUTPUTS
from fbmodel.text.settings import Task
from fbmodel.transformers import describing, encoders, stages
from fbmodel.transformers.recipes import Recipe, compiled_for_check
from fbmodel.transformers.tasks.draft import Draft


class _ForEachToken(encoders.OneRun):
    """What a model gives for padding is never read, and depends on how its attention is computed."""

    def expected(self, trial: encoders.Inputs) -> Tensor:
        return torch.dstack(list(self.function(**trial).values()))[trial["attention_mask"] == 1]

    def answers(self, model: Model, fused: bool) -> list[NDArray[Any]]:
        run = compiled_for_check(model).run
        feeds = ({name: tensor.numpy() for name, tensor in trial.items()} for trial in self.trials)
        return [np.dstack(list(run(feed).values()))[feed["attention_mask"] == 1] for feed in feeds]


def recipe(draft: Draft) -> Recipe:
    checkpoint, network = draft.checkpoint, draft.network
    stages.refuse_stages(checkpoint)
    if draft.task in (getattr(network.config, "custom_pipelines", None) or ()):
        raise UnsupportedFormatError(
            f"{checkpoint.name}: config.json has 'custom_pipelines' for {draft.task}, and no code of a "
            "checkpoint is ever run; to answer as transformers' own pipeline, remove it from a copy"
        )
    tokenizer, tokens = draft.describe_text()
    if not tokenizer.is_fast:
        raise UnsupportedFormatError(
            f"{checkpoint.name}: its {type(tokenizer).__name__} cannot tell where in a text a token is, which "
            f"{draft.task} needs; save a tokenizer.json into its folder"
        )
    if draft.task is Task.ENTITIES:
        draft.metadata["labels"] = describing.labels(network.config)
    else:
        draft.metadata["text.context_first"] = tokenizer.padding_side == "left"
        if tokenizer.cls_token_id is not None:
            draft.metadata["text.no_answer_id"] = tokenizer.cls_token_id
    forward, names = network.forward, ("logits",) if draft.task is Task.ENTITIES else OUTPUTS
    no_cache = {"use_cache": False} if "use_cache" in inspect.signature(forward).parameters else {}

    def score(**inputs: Tensor) -> dict[str, Tensor]:
        outputs = forward(**inputs, **no_cache, return_dict=True)
        return {name: outputs[name] for name in names}

    # It takes the same inputs as a classifier.
    plain = encoders.for_classification(network, tokens, tokenizer.model_input_names)
    return _ForEachToken(*plain._replace(function=score))
