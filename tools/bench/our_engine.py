"""fbmodel as a contender of generation. Importing this loads its libraries, as llama.cpp's are loaded."""

import ml_dtypes  # noqa: F401
import onnxruntime  # noqa: F401
import tokenizers.decoders  # noqa: F401

import fbmodel.formats.fbm.plan_reader
import fbmodel.runtime.compiling
import fbmodel.text.generator  # noqa: F401
from fbmodel.text import TextModel
from tools.bench.processors import check_kernel

# More than any row takes.
_MOST_TOKENS = 1000


class Ours:
    def __init__(self, cpu: str, threads: int) -> None:
        check_kernel(cpu)
        self._threads = threads

    def start(self, path: str, prompt: str) -> str:
        # Prompts are repeated, and each has to be read.
        self._model = TextModel(path, self._threads, prompt_cache=0)
        self._pieces = self._model.stream(prompt)
        return next(self._pieces)

    def tokenize(self, prompt: str) -> list[int]:
        return self._model._generator.prompt_ids(prompt)

    def restart(self, length: int) -> None:
        """As for each prompt of a TextModel, the first `feed` pays for new keys and values."""
        self._pieces = self._tokens = None

    def feed(self, ids: list[int]) -> int:
        """By the steps that a TextModel takes. After the prompt, `ids` is the token that it chose itself."""
        if self._tokens is None:
            self._tokens = self._model._generator.tokens(ids, _MOST_TOKENS, eos_token_id=[])
        return next(self._tokens)

    def wipe_state(self) -> int:
        [text] = self._model._generator.steps._running
        state = text.slot.kv.arrays.values()
        for array in state:
            array.fill(0)
        return sum(array.nbytes for array in state)
