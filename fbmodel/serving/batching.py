"""Dynamic batching: which requests may share a run, and how they are joined and split again.

Built embedders, classifiers and rankers are padded to one length. Other built encoders, and the models that
--batch names, are stacked where their shapes agree. Neither moves an answer by more than 1e-5.
"""

import fnmatch
import functools
import itertools
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import FbmodelError, ValidationError
from fbmodel.ir.model import top_graphs
from fbmodel.serving.limits import ServingLimits
from fbmodel.serving.model_queue import BATCH_TOKENS, Work
from fbmodel.serving.scheduler import AdmittedRequest
from fbmodel.serving.served import FORWARD, ServedModel
from fbmodel.serving.store import log
from fbmodel.text.encoding import Encoder, ModelInput
from fbmodel.text.model import Rows, TextModel
from fbmodel.text.preprocessing import Prompt
from fbmodel.text.settings import Settings, Task, built_task

T = TypeVar("T")
Inputs = Mapping[str, Any]
Outputs = dict[str, Any]

# Each finds one scale for all of its input, so a neighbour would change the answer.
_SHARING_A_SCALE = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}
_ONE_ROW_FOR_A_TEXT = (Task.EMBEDDING, Task.CLASSIFICATION, Task.RANKING)
# Texts are tokenized only when they run, so that one which is refused costs nothing.
_CHARACTERS_PER_TOKEN = 4
# So a batch has 16 MiB of pixels or features.
_BYTES_PER_TOKEN = 4096


class _BatchPolicy:
    """How one model is batched. It does not hold the model, which would then never go."""

    def __init__(self, model: ServedModel, patterns: Sequence[str]) -> None:
        address = model.name if model.method == FORWARD else f"{model.name}:{model.method}"
        task = built_task(model.loaded.model) if model.method == FORWARD else None
        is_named = any(address == pattern or fnmatch.fnmatchcase(address, pattern) for pattern in patterns)
        self.address, self.encoder = address, None
        self.stacks = is_named or task not in (None, Task.GENERATION, *_ONE_ROW_FOR_A_TEXT)
        self.was_searched, self.longest_text = False, 0
        if task and task.is_of_text and task is not Task.GENERATION:
            try:
                settings = Settings(model.loaded.model, address)
                self.longest_text = settings.max_length
                if task in _ONE_ROW_FOR_A_TEXT and len(model.outputs) == 1:
                    self.encoder = Encoder(model._executable, settings)
            except FbmodelError as error:
                self.give_up(str(error))
        shapes = [getattr(value.type, "shape", None) for value in model.inputs + model.outputs]
        if self.stacks and any(shape is not None and not (shape and _is_open(shape[0])) for shape in shapes):
            self.give_up("the first axis of an input or output is not open")

    def rows_and_tokens(self, inputs: Inputs) -> tuple[int, int]:
        """No rows unless all inputs have as many, and no tokens unless this model's may be batched."""
        counts = {
            len(value) if isinstance(value, np.ndarray) and value.ndim else 0 for value in inputs.values()
        }
        rows = counts.pop() if len(counts) == 1 else 0
        return rows, max(map(_tokens_in, inputs.values())) if rows and (self.stacks or self.encoder) else 0

    def has_independent_rows(self, model: ServedModel) -> bool:
        """The first call reads every node, which takes a while, so it is not for the event loop."""
        if not self.was_searched:
            graphs = (graph for top in top_graphs(model.loaded.model) for graph in top.walk())
            if found := _SHARING_A_SCALE.intersection(
                node.op_type for graph in graphs for node in graph.nodes
            ):
                self.give_up(f"its {min(found)} would give all the requests of a batch one scale")
            self.was_searched = True
        return bool(self.stacks or self.encoder)

    def give_up(self, reason: str) -> None:
        self.stacks, self.encoder = False, None
        log.warning("%s is not batched, because %s", self.address, reason)


_policies: weakref.WeakKeyDictionary[ServedModel, _BatchPolicy] = weakref.WeakKeyDictionary()


def policy_of(admitted: AdmittedRequest) -> _BatchPolicy:
    if (policy := _policies.get(model := admitted.model)) is None:
        policy = _policies[model] = _BatchPolicy(model, admitted.limits.batch)
    return policy


def tensor_work(admitted: AdmittedRequest, inputs: Inputs) -> Work:
    model, policy = admitted.model, policy_of(admitted)
    rows, tokens = policy.rows_and_tokens(inputs)
    size = sum(value.size for value in inputs.values() if isinstance(value, np.ndarray) and value.ndim)
    alone = Work(functools.partial(_one_by_one, model), inputs, model.method, size)
    if not rows:
        return alone
    if policy.encoder and _is_padded_text(model, inputs, policy.encoder.pad_id):
        tokens = int(inputs["attention_mask"].sum())
        run = functools.partial(_together, model, policy, functools.partial(_padded, policy.encoder))
        batch_key = model if tokens <= BATCH_TOKENS else None
        return Work(run, inputs, model.method, tokens, batch_key, rows, tokens)
    if policy.stacks:
        batch_key = model, {name: (array.dtype, array.shape[1:]) for name, array in inputs.items()}
        run = functools.partial(_together, model, policy, functools.partial(_stacked, policy))
        return alone._replace(run=run, batch_key=batch_key, rows=rows, tokens=tokens)
    return alone._replace(rows=rows)


async def embedded(
    admitted: AdmittedRequest, texts: Sequence[str], prompt: Prompt, *, truncate: bool = True
) -> Rows:
    model: TextModel = admitted.model
    admitted.limits.check_response(len(texts) * model._encoder.width * 4)
    answer = functools.partial(model._embedded, prompt=prompt, truncate=truncate)
    return await _in_slices(admitted, texts, len, answer, (model, prompt, truncate), sorts=truncate)


async def ranked(
    admitted: AdmittedRequest, pairs: Sequence[tuple[str, str]], *, truncate: bool = True
) -> Rows:
    model: TextModel = admitted.model
    answer, batch_key = functools.partial(model._ranked, truncate=truncate), (model, truncate)
    return await _in_slices(
        admitted, pairs, lambda pair: sum(map(len, pair)), answer, batch_key, sorts=truncate
    )


async def _in_slices(
    admitted: AdmittedRequest,
    texts: Sequence[Any],
    characters: Callable[[Any], int],
    answer: Callable[[list[Any]], Rows],
    batch_key: object,
    *,
    sorts: bool,
) -> Rows:
    """Only if it never `sorts` the texts can a refusal say which one it means."""

    def with_tokens(part: list[Any]) -> list[tuple[NDArray[np.float32], int]]:
        return list(zip(*answer(part), strict=True))

    sizes = [likely_tokens(n, admitted.model._settings.max_length) for n in map(characters, texts)]
    # Texts of like length need the least padding.
    order = sorted(range(len(texts)), key=sizes.__getitem__ if sorts else None)
    texts, sizes = [texts[n] for n in order], [sizes[n] for n in order]
    parts = in_order(admitted, texts, sizes, with_tokens, batch_key, as_sent=not sorts)
    rows = dict(zip(order, [row async for part in parts for row in part], strict=True))
    values, tokens = zip(*map(rows.__getitem__, range(len(rows))), strict=True)
    return Rows(np.array(values), list(tokens))


async def in_order(
    admitted: AdmittedRequest,
    items: Sequence[Any],
    sizes: Sequence[int],
    answer: Callable[[list[Any]], list[T]],
    batch_key: object,
    *,
    as_sent: bool = True,
) -> AsyncIterator[list[T]]:
    """The answers of one slice after another. Each goes to the back of the queue, so that others get a turn.

    `sizes` are in tokens, and `batch_key` is as for `Work`. `as_sent` says that the client chose the order.
    """

    def run(slices: list[list[Any]]) -> list[list[T]]:
        answers = answer([item for part in slices for item in part])
        return [answers[span] for span in _spans(list(map(len, slices)))]

    for span, size in _slices(sizes, admitted.limits):
        try:
            answers = await admitted.run(
                Work(run, part := items[span], FORWARD, size, batch_key, len(part), size)
            )
        except ValidationError as error:
            if not (as_sent and span.start):
                raise
            # A model's refusal names a position in the slice that it was given.
            raise ValidationError(f"counting from input {span.start}: {error}") from None
        yield answers


def likely_tokens(characters: int, most: int | None = None) -> int:
    """Past the `most` that a model reads, only the tokenizer has more to do."""
    tokens = characters // _CHARACTERS_PER_TOKEN + 2
    return tokens if most is None else min(tokens, most + characters // 64)


def _slices(sizes: Sequence[int], limits: ServingLimits) -> Iterator[tuple[slice, int]]:
    """Each fills a batch, and comes with its size."""
    start, longest = 0, limits.max_batch if limits.max_batch > 1 else ServingLimits().max_batch
    while start < len(sizes):
        totals = list(itertools.accumulate(sizes[start : start + longest]))
        count = max(sum(total <= BATCH_TOKENS for total in totals), 1)
        yield slice(start, start + count), totals[count - 1]
        start += count


def _one_by_one(model: ServedModel, requests: list[Inputs]) -> list[Outputs]:
    return list(map(model.run, requests))


def _together(
    model: ServedModel,
    policy: _BatchPolicy,
    run: Callable[[ServedModel, list[Inputs]], list[Outputs]],
    requests: list[Inputs],
) -> list[Outputs]:
    may_join = len(requests) > 1 and policy.has_independent_rows(model)
    return run(model, requests) if may_join else _one_by_one(model, requests)


def _stacked(policy: _BatchPolicy, model: ServedModel, requests: list[Inputs]) -> list[Outputs]:
    rows = [len(next(iter(inputs.values()))) for inputs in requests]
    outputs = model.run({name: np.concatenate([inputs[name] for inputs in requests]) for name in requests[0]})
    for name, value in outputs.items():
        if not has_rows(value, sum(rows)):
            policy.give_up(f"its output {name!r} does not have a row for each row of its inputs")
            return _one_by_one(model, requests)
    return [{name: value[span] for name, value in outputs.items()} for span in _spans(rows)]


def _padded(encoder: Encoder, model: ServedModel, requests: list[Inputs]) -> list[Outputs]:
    texts = [
        ModelInput(ids[:length].tolist(), types[:length].tolist())
        for inputs in requests
        for ids, types, length in zip(
            inputs["input_ids"],
            inputs.get("token_type_ids", inputs["input_ids"]),
            inputs["attention_mask"].sum(axis=1),
            strict=True,
        )
    ]
    rows, name = encoder.run(texts), model.outputs[0].name
    return [{name: rows[span]} for span in _spans([len(inputs["input_ids"]) for inputs in requests])]


def _is_padded_text(model: ServedModel, arrays: Mapping[str, NDArray[Any]], pad_id: int) -> bool:
    """Whether it is as the file's own tokenizer would make it. Only then can its padding be changed."""
    names = {value.name for value in model.inputs}
    if arrays.keys() != names or not names >= {"input_ids", "attention_mask"}:
        return False
    ids, mask = arrays["input_ids"], arrays["attention_mask"]
    if ids.ndim != 2 or ids.size > 16 * BATCH_TOKENS:
        return False
    if any(array.shape != ids.shape or array.dtype != np.int64 for array in arrays.values()):
        return False
    lengths = mask.sum(axis=1, keepdims=True)
    return bool(
        lengths.all()
        and np.array_equal(mask, np.arange(mask.shape[1]) < lengths)
        and (ids[mask == 0] == pad_id).all()
        and np.array_equal(arrays.get("pooling_mask", mask), mask)
    )


def _tokens_in(array: NDArray[Any]) -> int:
    """A wide integer is most likely an id, which becomes a whole vector."""
    return array.size if array.dtype in (np.int32, np.int64) else array.nbytes // _BYTES_PER_TOKEN


def has_rows(value: Any, rows: int) -> bool:
    return (
        bool(value.ndim if isinstance(value, np.ndarray) else is_list_of_maps(value)) and len(value) == rows
    )


def is_list_of_maps(value: object) -> bool:
    """As `ZipMap` gives: for each row, the score of every label."""
    return isinstance(value, list) and all(isinstance(row, dict) for row in value)


def _is_open(dim: object) -> bool:
    return not isinstance(dim, int) or dim < 0


def _spans(lengths: Sequence[int]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(lengths)])))
