"""Run a decoder on keys and values that the caller keeps."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ExecutionError
from fbmodel.interop.engine import PADDING, engine
from fbmodel.ir.dtypes import DType
from fbmodel.ir.tensor_type import TensorType
from fbmodel.runtime.executable import Executable
from fbmodel.runtime.stopping import run_options
from fbmodel.text.stepping.kv_cache import KVCache, Layout

Logits = NDArray[np.float32]

# Attention works through the masked half of a chunk too, and takes memory by its size. Smaller chunks would
# slow the products.
PREFILL_CHUNK = 256
# An input of those decoders whose rotary positions depend on how long the whole text is.
TEXT_LENGTH = "text_length"


class Decoder:
    """`layout` is empty if its state is of another kind. With `in_place`, it writes over its state."""

    def __init__(self, executable: Executable, *, in_place: bool) -> None:
        self._executable, self._in_place = executable, in_place
        types = {value.name: value.type for value in executable.inputs}
        self.takes_length = TEXT_LENGTH in types
        self._outputs = dict(executable._signature.state) if types else {}
        # A state of one axis counts the tokens so far.
        self._counts = [name for name in self._outputs if len(_shape(types.get(name))) == 1]
        heads = {name: _heads(types.get(name)) for name in self._outputs if name not in self._counts}
        self.layout: Layout = (
            {name: pair for name, pair in heads.items() if pair} if all(heads.values()) else {}
        )
        self._shares_steps: bool | None = None if in_place and self.layout else False

    @property
    def shares_steps(self) -> bool:
        """Whether texts of different lengths can be in one batch. The first time, this takes two steps."""
        if self._shares_steps is None:
            optional = self._executable._session.get_overridable_initializers()
            # The texts' own steps will meet the error, or else it has passed by the next time.
            with contextlib.suppress(ExecutionError):
                self._shares_steps = any(value.name == PADDING for value in optional) and all(
                    np.allclose(*pair, rtol=1e-4, atol=1e-5)
                    for pair in zip(self._padded_step(1), self._padded_step(2), strict=True)
                )
        return bool(self._shares_steps)

    def _padded_step(self, length: int) -> list[NDArray[np.float32]]:
        """All that a step gives a text of one token, when another has `length`.

        BART's decoder and its kin count positions from the start of the padding, and would answer wrongly.
        """
        kv = KVCache(self.layout, rows=2, capacity=3)
        logits = self.step(kv, np.ones((2, 1), np.int64), [1, length], length + 1)
        return [logits[0], *(array[0] for array in kv.arrays.values())]

    def step(self, kv: KVCache, ids: NDArray[np.int64], lengths: Sequence[int], whole: int) -> Logits:
        """Add `ids` to the first rows of `kv`, which have `lengths`, and give the logits that follow.

        `whole` is how long the longest will be once all the tokens that it has so far are read.
        """
        inputs = self.inputs(ids, past := max(lengths), whole)
        if len(lengths) > 1:
            inputs[PADDING] = padding = past - np.array(lengths, np.int64)
            inputs["attention_mask"] *= np.arange(past + ids.shape[1]) >= padding[:, None]
        return self.run(kv, inputs, past)

    def inputs(self, ids: NDArray[np.int64], past: int, whole: int) -> dict[str, Any]:
        """For rows that all have `past` tokens."""
        inputs = {"input_ids": ids, "attention_mask": np.ones((len(ids), past + ids.shape[1]), np.int64)}
        return inputs | {TEXT_LENGTH: np.array([whole], np.int64)} if self.takes_length else inputs

    def run(self, kv: KVCache, inputs: dict[str, Any], past: int) -> Logits:
        inputs = inputs | dict.fromkeys(self._counts, np.array([past], np.int64))
        if not self._in_place:
            return self._by_copy(kv, inputs, past)
        logits: Logits = self._executable._checked(self._run_in_place, kv, inputs)["logits"]
        return logits

    def _run_in_place(self, kv: KVCache, inputs: dict[str, Any]) -> dict[str, Any]:
        try:
            binding = self._binding(kv, len(inputs["input_ids"]))
            binding.bind_output("logits")
            for name, array in inputs.items():
                binding.bind_ortvalue_input(name, engine().OrtValue.ortvalue_from_numpy(array))
            self._executable._session.run_with_iobinding(binding, run_options.get())
        except Exception as error:  # The engine's errors share no base class.
            raise ExecutionError(f"the model failed on these inputs: {error}") from error
        # `get_outputs` would also make a Python object for each layer's keys and values.
        logits = binding.get_outputs_as_ortvaluevector()[0].numpy()
        # Or the binding would keep them, and with them a part of the engine's memory.
        binding.bind_output("logits")
        return {"logits": logits}

    def _binding(self, kv: KVCache, rows: int) -> Any:
        if kv.bound[0] != rows:
            binding = self._executable._session.io_binding()
            binding.bind_output("logits")
            for name, array in kv.arrays.items():
                value = engine().OrtValue.ortvalue_from_numpy(array[:rows])
                binding.bind_ortvalue_input(name, value)
                binding.bind_ortvalue_output(self._outputs[name], value)
            kv.bound = rows, binding
        return kv.bound[1]

    def _by_copy(self, kv: KVCache, inputs: dict[str, Any], past: int) -> Logits:
        outputs = self._executable.run(inputs | {name: a[:, :, :past] for name, a in kv.arrays.items()})
        for name, array in kv.arrays.items():
            present, whole = outputs[self._outputs[name]], array[:, :, : inputs["attention_mask"].shape[1]]
            if present.shape != whole.shape:
                raise ExecutionError(
                    f"the model's state {name!r} has the shape {present.shape}, and the keys or values of "
                    f"all tokens so far would have {whole.shape}; build it again with `fbmodel build`"
                )
            whole[:, :, past:] = present[:, :, past:]
        logits: Logits = outputs["logits"]
        return logits


def _shape(of: object) -> Sequence[Any]:
    return (of.shape or ()) if isinstance(of, TensorType) else ()


def _heads(of: Any) -> tuple[int, int] | None:
    match _shape(of):
        case [str(), int(heads), str(), int(width)] if of.dtype is DType.FLOAT32 and min(heads, width) > 0:
            return heads, width
    return None
