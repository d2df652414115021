"""Compare the finished file with transformers, which uses the checkpoint's own tokenizer."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from fbmodel.ir.model import Model
from fbmodel.runtime.executable import Executable
from fbmodel.text.model import TextModel
from fbmodel.text.settings import Settings
from fbmodel.torch.preparation import replaced
from fbmodel.transformers import text_metadata
from fbmodel.transformers.recipes import compiled_for_check
from fbmodel.transformers.tasks.draft import ModelDraft

Arrays = Mapping[str, NDArray[Any]]

TOLERANCE = 1e-4
# Both sides get this limit at most, so that a text of several windows is cheap for any model.
_SHORT_LIMIT = 64
_STORY = (
    "Marta Kowalczyk left Siemens in 2019, and opened a bakery near Lake Geneva with Ibrahim Diallo. "
    "The United Nations buys its bread there; so does Ajax, whose Dutch players stay in Lausanne. "
    "Why? Nobody in Ouagadougou or New York bakes a better loaf, says Dr. Chen of St Mary's Hospital. "
)
_SHORT = "Who met Zoë?", " naïve 東京,\n🙂  Mr O'Neil "


class _CachedGraph:
    """Runs each text alone, unpadded and once. Both sides get the very same numbers, so no tie parts them."""

    def __init__(self, executable: Executable) -> None:
        self._executable, self.inputs, self.outputs = executable, executable.inputs, executable.outputs
        self._known: dict[bytes, Arrays] = {}

    def run(self, feed: Arrays) -> Arrays:
        rows = [self._row(feed, row) for row in range(len(feed["input_ids"]))]
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}

    def _row(self, feed: Arrays, row: int) -> Arrays:
        is_read = feed["attention_mask"][row] == 1
        alone = {value.name: feed[value.name][row, is_read][None] for value in self.inputs}
        if (key := b"".join(array.tobytes() for array in alone.values())) not in self._known:
            self._known[key] = self._executable.run(alone)
        # A classifier's one row needs no padding. That of the others repeats a neighbour, and is never read.
        places = (np.cumsum(is_read) - 1).clip(0)
        return {
            name: output[0] if name == "logits" and output.ndim == 2 else output[0, places]
            for name, output in self._known[key].items()
        }


class Comparison:
    def __init__(self, draft: ModelDraft, model: Model) -> None:
        self._network, self._graph = draft.network, _CachedGraph(compiled_for_check(model))
        settings = Settings(model, draft.checkpoint.name)
        settings.max_length = min(settings.max_length, _SHORT_LIMIT)
        self.ours = TextModel._compiled_by(settings, lambda method: cast(Executable, self._graph))
        self.tokenizer = text_metadata.load_tokenizer(draft.checkpoint, draft.task)
        if self.tokenizer is draft.checkpoint.tokenizer:
            self.tokenizer = copy.deepcopy(self.tokenizer)
        self.limit = self.tokenizer.model_max_length = min(draft.metadata["text.max_length"], _SHORT_LIMIT)
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token_id = draft.metadata["text.pad_id"]

    def texts(self) -> list[str]:
        """Awkward ones, one that spells a special token, and one of a few windows."""
        spelled = f"Ann {self.tokenizer.sep_token or self.tokenizer.eos_token or ''} Lee"
        words = (_STORY * 4).split(" ")
        starts = (" ".join(words[:count]) for count in range(4, len(words), 4))
        long = next(
            (text for text in starts if len(self.tokenizer.tokenize(text)) > 1.6 * self.limit), _STORY
        )
        return [*_SHORT, spelled, long]

    def forward(self, **inputs: Any) -> dict[str, torch.Tensor]:
        """The network has been checked, so the graph may stand in for it."""
        feed = {name: np.asarray(value) for name, value in inputs.items()}
        feed.setdefault("attention_mask", np.ones_like(feed["input_ids"]))
        return {name: torch.from_numpy(output) for name, output in self._graph.run(feed).items()}

    @contextlib.contextmanager
    def pipeline(self, name: str) -> Iterator[Any]:
        """By its class's name, since importing one takes a second that other builds need not pay."""
        with replaced(self._network, forward=self.forward):
            yield getattr(transformers, name)(model=self._network, tokenizer=self.tokenizer, device=-1)

    def offsets_in_whole_text(self, text: str, offsets: Any) -> list[tuple[int, int]]:
        """RoBERTa's tokenizer leaves the space on a window's first token, which it takes off any other."""
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        whole = set(encoded.offset_mapping)
        choices = ([(a, b), (a + 1, b), (a + 1, b + 1)] for a, b in np.asarray(offsets).tolist())
        return [next((span for span in spans if span in whole), spans[0]) for spans in choices]
