"""fbmodel as a contender of generation. Importing this loads its libraries, as llama.cpp's are loaded."""

import ml_dtypes  # noqa: F401
import onnxruntime  # noqa: F401
import tokenizers.decoders  # noqa: F401

import fbmodel.formats.fbm.plan_reader
import fbmodel.runtime.compiling
import fbmodel.text.generating  # noqa: F401
from fbmodel.text import TextModel
from fbmodel.text.decoding import Decoding
from tools.bench.processors import check_kernel


class Ours:
    def __init__(self, cpu: str, threads: int) -> None:
        check_kernel(cpu)
        self._threads = threads

    def start(self, path: str, prompt: str) -> str:
        self._model = TextModel(path, self._threads)
        self._pieces = self._model.stream(prompt)
        return next(self._pieces)

    def tokenize(self, prompt: str) -> list[int]:
        return self._model._generator.prompt_ids(prompt)

    def restart(self, length: int) -> None:
        """As for each prompt of a TextModel, the first `feed` pays for new keys and values."""
        self._pieces, self._decoding = None, Decoding(self._model._generator._decoder, {}, in_place=True)

    def feed(self, ids: list[int]) -> int:
        return int(self._decoding.feed(ids).argmax())

    def wipe_state(self) -> int:
        state = self._decoding._sequence._state.values()
        for array in state:
            array.fill(0)
        return sum(array.nbytes for array in state)
