"""Compare two generators, by the probabilities that they give each next token of the same text."""

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ExecutionError, ValidationError
from fbmodel.ir.tensors import identity_of, info_of
from fbmodel.text.compared_model import ComparedModel, ModelPair
from fbmodel.text.comparison import Comparison
from fbmodel.text.corpus import Item, batches, windows
from fbmodel.text.decoding import DecodingState, encoded
from fbmodel.text.every_position import with_every_position
from fbmodel.text.samples import OPENINGS, SENTENCES
from fbmodel.text.settings import GENERATION, Task
from fbmodel.wording import counted

Logits = NDArray[np.float32]

# By the number of weights: how many tokens the reference writes after each opening.
_STEPS = ((5e8, 128), (3e9, 64), (math.inf, 32))
_OPENING_TOKENS = 4
# Of a made-up spectrogram.
_PATCH, _LONGEST_AXIS = 8, 12_000
# These bound the keys and values, and the logits, that are held at a time.
_WINDOW, _TOKENS_AT_ONCE, _SOURCE_WINDOW, _ROWS = 512, 128, 128, 8


def divergence(pair: ModelPair, texts: Iterable[Item] | None) -> Comparison:
    """Both models get the tokens of the reference's tokenizer."""
    decoders = _DecoderPair(pair)
    if pair.reference.task is Task.SPEECH:
        return decoders.on_spectrogram()
    has_encoder, other_has = (side.settings.get("text.has_encoder", bool, False) for side in pair)
    if has_encoder != other_has:
        raise pair.incomparable("only one of them has an encoder")
    if has_encoder:
        return decoders.on_sources(texts)
    return decoders.on_openings() if texts is None else decoders.on_texts(texts)


class _DecoderPair:
    """The two go in step, so that no logits are kept."""

    def __init__(self, pair: ModelPair) -> None:
        self._pair, self._reference = pair, pair.reference
        self._longest = min(side.settings.max_length for side in self._pair)
        self._config = pair.reference.settings.json(GENERATION)
        self._random = np.random.default_rng(0)
        self._count, self._agreed, self._kl, self._log_loss = 0, 0, 0.0, np.zeros(2)

    def on_openings(self) -> Comparison:
        """A step costs little more for a batch than for one text, since memory sets its pace."""
        openings = [self._ids(text) for text in OPENINGS]
        specials = self._reference.tokenizer.backend.num_special_tokens_to_add(False)
        length = max(min(*map(len, openings), specials + _OPENING_TOKENS, self._longest - 1), 1)
        steps = min(self._steps(), self._longest - length)
        states = [side.decoding(side.compiled(), {}, length + steps) for side in self._pair]
        self._sample(states, np.array([ids[:length] for ids in openings]), steps, may_end=False)
        return self._result("that the reference wrote")

    def on_sources(self, texts: Iterable[Item] | None) -> Comparison:
        """Each text goes to the encoder, and the reference writes what the decoders are compared on."""
        config, most = self._config, min(_SOURCE_WINDOW, self._longest)
        start = [config.get("decoder_start_token_id", config.get("bos_token_id", 0))]
        start += [config["forced_bos_token_id"]] if "forced_bos_token_id" in config else []
        parts = [(side, side.compiled("encode"), side.compiled("decode")) for side in self._pair]
        given = "sample sentences" if texts is None else "the given texts"
        if texts is None:
            texts = SENTENCES[:: _STEPS[0][1] // self._steps()]
        for batch in batches(windows(texts, self._reference.tokenizer, most, by_line=True), _ROWS):
            sources = [self._ids(text)[: self._longest] or start for text in batch]
            lengths = np.array(list(map(len, sources)))
            mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
            ids = np.full_like(mask, config.get("pad_token_id", 0))
            ids[mask > 0] = np.concatenate(sources)
            steps = min(mask.shape[1], self._longest - len(start))
            states = [
                side.decoding(decoder, encoded(encoder, ids, mask), len(start) + steps)
                for side, encoder, decoder in parts
            ]
            self._sample(states, np.array([start] * len(ids)), steps, may_end=True)
        return self._result(f"that the reference wrote for {given}")

    def on_spectrogram(self) -> Comparison:
        """All rows share one window. It gives two or three times the KL divergence that real speech does."""
        encoders = [side.compiled("encode") for side in self._pair]
        shape, others = (list(getattr(encoder.inputs[0].type, "shape", None) or ()) for encoder in encoders)
        if shape != others:
            raise self._pair.incomparable(f"their spectrograms are {shape} and {others}")
        if len(shape) != 3 or not all(isinstance(size, int) and size <= _LONGEST_AXIS for size in shape[1:]):
            raise ValidationError(f"{self._reference.name}: its encoder takes no window of sound")
        # In patches, as the sounds of speech are.
        patches = self._random.uniform(-0.7, 1, [1, *(size // _PATCH + 1 for size in shape[1:])])
        features = patches.repeat(_PATCH, 1).repeat(_PATCH, 2)[:, : shape[1], : shape[2]].astype(np.float32)
        steps = min(self._steps() // 4, self._longest - 1)
        states = [
            side.decoding(side.compiled("decode"), encoder.run({"input_features": features}), steps)
            for side, encoder in zip(self._pair, encoders, strict=True)
        ]
        start = np.full((_ROWS, 1), self._config.get("decoder_start_token_id", 0))
        self._sample(states, start, steps, may_end=False)
        return self._result("that the reference wrote for a seeded random spectrogram")

    def on_texts(self, texts: Iterable[Item]) -> Comparison:
        """The first token of a window has nothing before it, and so is not scored."""
        scorers = [_scorer(side) for side in self._pair]
        for window in windows(texts, self._reference.tokenizer, min(_WINDOW, self._longest), by_line=False):
            ids = np.array(self._ids(window)[: self._longest], np.int64)
            feeds = [start(len(ids)) for start in scorers]
            for at in range(0, len(ids) - 1, _TOKENS_AT_ONCE):
                part = ids[at : at + _TOKENS_AT_ONCE + 1]
                first, second = (feed(part[:-1]) for feed in feeds)
                for row in range(0, len(first), _ROWS):
                    rows = slice(row, row + _ROWS)
                    self._add(first[rows], second[rows], part[1:][rows])
        return self._result("of the given texts")

    def _result(self, source: str) -> Comparison:
        if not self._count:
            raise ValidationError("the texts are too short: a generator needs one of two tokens or more")
        with np.errstate(over="ignore"):
            first, second = np.exp(self._log_loss / self._count).tolist()
        return Comparison(
            self._count,
            f"{counted(self._count, 'token')} {source}",
            kl=max(self._kl / self._count, 0.0),
            top1=self._agreed / self._count,
            perplexity=(first, second),
        )

    def _ids(self, text: str) -> list[int]:
        return self._reference.tokenizer.prompt(text, add_special_tokens=True)

    def _steps(self) -> int:
        shapes = {identity_of(t): info_of(t).shape for _, t in self._reference.model.tensors.entries()}
        weights = sum(map(math.prod, shapes.values()))
        return next(steps for most, steps in _STEPS if weights < most)

    def _sample(self, states: list[DecodingState], ids: NDArray[Any], steps: int, *, may_end: bool) -> None:
        """From the reference's own probabilities. A text that may not end never draws an end token."""
        ends, going = np.array(self._config.get("eos_token_id", []), int, ndmin=1), np.ones(len(ids), bool)
        for _ in range(steps):
            first, second = (state.step(ids.astype(np.int64)) for state in states)
            # The largest after Gumbel noise is a fair draw, which a processor's rounding seldom changes.
            noisy = first - np.log(self._random.standard_exponential(first.shape).astype(np.float32))
            if not may_end:
                noisy[:, [token for token in ends if 0 <= token < noisy.shape[1]]] = -np.inf
            ids = noisy.argmax(axis=1, keepdims=True)
            self._add(first[going], second[going], ids[going, 0])
            going &= ~np.isin(ids[:, 0], ends)
            if not going.any():
                return

    def _add(self, first: Logits, second: Logits, following: NDArray[Any]) -> None:
        if first.shape != second.shape:
            sizes = f"their vocabularies have {first.shape[1]:,} and {second.shape[1]:,} tokens"
            raise self._pair.incomparable(sizes)
        if following.max() >= first.shape[1]:
            raise ValidationError(f"{self._reference.name}: its tokenizer has tokens that the model lacks")
        ours, theirs = self._reference.finite(first), self._pair.other.finite(second)
        probs, _ = _normalize(ours), _normalize(theirs)
        self._count += len(following)
        self._agreed += int((first.argmax(axis=1) == second.argmax(axis=1)).sum())
        self._kl += float(np.einsum("ij,ij->", probs, ours - theirs))
        self._log_loss -= [side[np.arange(len(side)), following].sum() for side in (ours, theirs)]


def _normalize(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    """Makes them the logarithms of the probabilities, and gives those."""
    logits -= logits.max(axis=1, keepdims=True)
    probs = np.exp(logits)
    logits -= np.log(total := probs.sum(axis=1, keepdims=True))
    probs /= total
    return probs


def _scorer(side: ComparedModel) -> Callable[[int], Callable[[NDArray[np.int64]], Logits]]:
    """Begins a text of a length, and gives a function from its next tokens to the logits after each."""
    is_at_once = False
    with contextlib.suppress(ExecutionError):
        decoder = side.compiled(changed=with_every_position(side.model, side.limits))
        is_at_once = side.decoding(decoder, {}, 3).step(np.zeros((1, 3), np.int64)).shape[:-1] == (1, 3)
    if not is_at_once:
        decoder = side.compiled()

    def start(length: int) -> Callable[[NDArray[np.int64]], Logits]:
        step = side.decoding(decoder, {}, length).step
        if is_at_once:
            return lambda ids: step(ids[None])[0]
        return lambda ids: np.concatenate([step(token) for token in ids.reshape(-1, 1, 1)])

    return start
