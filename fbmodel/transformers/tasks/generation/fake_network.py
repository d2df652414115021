"""A made-up network, which costs next to nothing, for both the built file and transformers to run on."""

import contextlib
import copy
import functools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.modeling_outputs import CausalLMOutput

from fbmodel.ir.model import Model
from fbmodel.runtime.sequence import Sequence as Calls
from fbmodel.text.settings import Settings
from fbmodel.torch.preparation import replaced
from fbmodel.transformers.tasks.draft import ModelDraft
from fbmodel.transformers.tasks.generation.keys import OF_SPEED

_SHIFTS = 1 << 14
_UNSET = "cache_implementation", "num_return_sequences", "return_dict_in_generate", "max_time"


def uncached(draft: ModelDraft, model: Model) -> tuple[Settings, Any]:
    """The file's settings, and transformers' generation config, for a network that keeps no cache."""
    plain = model.replace(metadata={**model.metadata, "text.cache_in_place": False})
    config = copy.deepcopy(draft.network.generation_config)
    for key in (*OF_SPEED, *_UNSET):
        setattr(config, key, None)
    config.use_cache = config.output_attentions = config.output_hidden_states = False
    return Settings(plain, draft.checkpoint.name, draft.task.medium), config


class FakeNetwork:
    """Its logits depend on every token of the prompt and the text so far.

    The `likely` lead, so that they come again and again, as penalties need. `end_bias` is added for the
    `ends`. No token from `known` on is ever likely. `jitter` moves all logits a little, to undo a tie.
    """

    def __init__(
        self,
        size: int,
        known: int,
        likely: Sequence[int],
        ends: Sequence[int],
        end_bias: float,
        jitter: float,
    ) -> None:
        random = np.random.default_rng(0)
        self._noise = 2 * random.standard_normal(size + _SHIFTS, np.float32)
        self._noise += jitter * random.standard_normal(size + _SHIFTS, np.float32)
        # All others together then have about as much chance as a few favourites.
        self._bias = np.full(size, 4 - np.log(size), np.float32)
        self._bias[[token for token in likely if 0 <= token < size]] = 2
        self._bias[known:] = -1e3
        self._bias[[token for token in ends if 0 <= token < size]] = 2 + end_bias

    def logits(self, source: NDArray[Any], rows: NDArray[Any]) -> NDArray[np.float32]:
        start = zlib.crc32(source.astype(np.int64).tobytes())
        shifts = (zlib.crc32(row.astype(np.int64).tobytes(), start) % _SHIFTS for row in rows)
        return np.stack([self._noise[shift : shift + len(self._bias)] + self._bias for shift in shifts])

    def compiled(self, method: str) -> Any:
        """In place of a method's `Executable`. The cache is the tokens themselves."""
        if method == "encode":
            return SimpleNamespace(run=lambda inputs: {"source": inputs["input_ids"]})
        signature: Any = SimpleNamespace(inputs=(), optional=(), state=[("past", "present")])
        return SimpleNamespace(inputs=(), start=lambda: Calls(self._step, signature))

    def _step(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        rows = np.hstack([inputs[name] for name in ("past", "input_ids") if name in inputs])
        return {"logits": self.logits(inputs.get("source", rows[:, :0])[0], rows), "present": rows}

    @contextlib.contextmanager
    def replacing(self, network: Any, config: Any, prompt: Sequence[int], seed: int) -> Iterator[None]:
        """For `generate` without a cache. It then draws by the same random numbers as a file does."""
        has_encoder, random = network.config.is_encoder_decoder, np.random.default_rng(seed)
        source = np.array(prompt if has_encoder else [])

        @functools.wraps(network.forward)
        def forward(**inputs: Any) -> Any:
            rows = inputs["decoder_input_ids" if has_encoder else "input_ids"].numpy()
            logits: Any = torch.from_numpy(self.logits(source, rows))[:, None]
            return CausalLMOutput(logits=logits)

        def draw(chances: torch.Tensor, num_samples: int) -> torch.Tensor:
            [row] = chances.double().numpy()
            if num_samples == 1:
                return torch.tensor([[random.choice(len(row), p=row / row.sum())]])
            noise = torch.from_numpy(random.gumbel(size=len(row)))
            return (chances.double().log() + noise).topk(num_samples)[1]

        with replaced(network, forward=forward, generation_config=config), replaced(torch, multinomial=draw):
            yield
