"""Run a model that gives numbers for each token."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ValidationError
from fbmodel.runtime.executable import Executable
from fbmodel.text.encoding import ModelInput, batched_rows

Scores = NDArray[np.float32]

# So many are made ready and answered at a time, which bounds the memory for any text.
WINDOWS_AT_ONCE = 256


class TokenScorer:
    """Only inputs of one length share a run, since some of these models, such as ConvBERT, see padding."""

    def __init__(self, executable: Executable, name: str, outputs: Sequence[str]) -> None:
        self._executable, self._name, self._outputs = executable, name, outputs
        self._has_types = any(value.name == "token_type_ids" for value in executable.inputs)
        if lacking := set(outputs) - {value.name for value in executable.outputs}:
            raise ValidationError(f"{name}: has no output {min(lacking)!r}; build it again for its task")

    def run(self, inputs: Sequence[ModelInput]) -> list[Scores]:
        """For each input, a row for each token, with the outputs side by side."""
        lengths, scores = [len(each.ids) for each in inputs], dict[int, Scores]()
        for batch in batched_rows(lengths, kinds=lengths):
            scores.update(zip(batch, self._batch([inputs[position] for position in batch]), strict=True))
        return [scores[position] for position in range(len(inputs))]

    def _batch(self, inputs: Sequence[ModelInput]) -> Scores:
        ids = np.array([each.ids for each in inputs], np.int64)
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        if self._has_types:
            feed["token_type_ids"] = np.array([each.type_ids for each in inputs], np.int64)
        outputs = self._executable.run(feed)
        if any(outputs[name].shape[:2] != ids.shape for name in self._outputs):
            raise ValidationError(f"{self._name}: gives no row for each token; build it again for its task")
        scores = np.dstack([outputs[name] for name in self._outputs])
        if not np.isfinite(scores).all():
            raise ValidationError(f"{self._name}: gives numbers that are not finite")
        return scores.astype(np.float32, copy=False)
