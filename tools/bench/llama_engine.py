"""llama.cpp as a contender of generation, through llama-cpp-python's bare bindings."""

import ctypes
import importlib
import os
import sys
import types

from numpy.ctypeslib import as_array

from tools.bench.processors import AVX2, AVX512, OTHER

_FLOAT16_BYTES = 2


def bindings() -> types.ModuleType:
    """Without the package's own start, which needs libraries that the bindings do not."""
    package = sys.modules["llama_cpp"] = types.ModuleType("llama_cpp")
    package.__path__ = [os.environ["BENCH_LLAMA_BINDINGS"]]
    c = importlib.import_module("llama_cpp.llama_cpp")
    # A C function that does nothing, since it logs hundreds of lines and Python would slow it.
    c.llama_log_set(ctypes.cast(ctypes.CDLL(None).abs, c.llama_log_callback), None)
    c.llama_backend_init()
    return c


class Llama:
    def __init__(self, cpu: str, threads: int, repack: bool, flash: bool) -> None:
        self._threads, self._repack, self._flash = threads, repack, flash
        self._c = c = bindings()
        features = c.llama_print_system_info().decode()
        widest = AVX512 if "AVX512 = 1" in features else AVX2 if "AVX2 = 1" in features else OTHER
        assert widest == cpu, f"llama.cpp was not built for {cpu}: {features}"
        self._context, self._room = None, 0

    def start(self, path: str, prompt: str) -> str:
        c, piece = self._c, ctypes.create_string_buffer(256)
        options = c.llama_model_default_params()
        options.use_extra_bufts = self._repack
        self._model = c.llama_model_load_from_file(path.encode(), options)
        assert self._model, f"llama.cpp cannot load {path}"
        self._vocabulary = c.llama_model_get_vocab(self._model)
        self._choices = c.llama_vocab_n_tokens(self._vocabulary)
        ids = self.tokenize(prompt)
        self.restart(len(ids))
        size = c.llama_token_to_piece(self._vocabulary, self.feed(ids), piece, len(piece), 0, False)
        return piece.raw[:size].decode()

    def tokenize(self, prompt: str) -> list[int]:
        text = prompt.encode()
        ids = (self._c.llama_token * len(text))()
        return ids[: self._c.llama_tokenize(self._vocabulary, text, len(text), ids, len(ids), False, True)]

    def restart(self, length: int) -> None:
        """A context is no larger than the prompt needs, as that is the quickest to make."""
        c = self._c
        if length <= self._room:
            c.llama_memory_clear(c.llama_get_memory(self._context), False)
            return
        if self._context:
            c.llama_free(self._context)
        options = c.llama_context_default_params()
        # It rounds the context up to 256, which leaves room for the answer to a short prompt.
        options.n_ctx = options.n_batch = self._room = length
        options.n_threads = options.n_threads_batch = self._threads
        options.n_outputs_max, options.flash_attn_type = 1, int(self._flash)
        self._context = c.llama_init_from_model(self._model, options)
        assert self._context, "llama.cpp cannot make a context"

    def feed(self, ids: list[int]) -> int:
        c, tokens = self._c, (self._c.llama_token * len(ids))(*ids)
        status = c.llama_decode(self._context, c.llama_batch_get_one(tokens, len(ids)))
        assert status == 0, f"llama_decode returned {status}"
        # numpy is quicker at this than llama.cpp's own greedy sampler.
        logits = as_array(c.llama_get_logits_ith(self._context, -1), (self._choices,))
        return int(logits.argmax())

    def wipe_state(self) -> int:
        c, model = self._c, self._model
        c.llama_memory_clear(c.llama_get_memory(self._context), True)
        width = c.llama_model_n_embd(model) // c.llama_model_n_head(model) * c.llama_model_n_head_kv(model)
        return 2 * c.llama_model_n_layer(model) * c.llama_n_ctx(self._context) * width * _FLOAT16_BYTES
