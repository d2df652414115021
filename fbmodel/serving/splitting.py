"""Answer a request for tensors in bounded memory: a few rows at a time, where that changes no answer."""

import asyncio
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fbmodel.errors import LimitError
from fbmodel.serving.batching import Inputs, Outputs, has_rows, policy_of, tensor_work
from fbmodel.serving.model_queue import BATCH_TOKENS
from fbmodel.serving.scheduler import AdmittedRequest


async def run_tensors(admitted: AdmittedRequest, inputs: Inputs) -> Outputs:
    """Raises `LimitError` if it asks for too much, and `MemoryError` if the worker has too little."""
    model, policy = admitted.model, policy_of(admitted)
    rows, tokens = policy.rows_and_tokens(inputs)
    if rows > 1 and tokens > BATCH_TOKENS and await asyncio.to_thread(policy.has_independent_rows, model):
        step = max(rows * BATCH_TOKENS // tokens, 1)
        if (outputs := await _in_parts(admitted, inputs, rows, step)) is not None:
            return outputs
    return await _in_one_run(admitted, inputs)


def size_of(values: Mapping[str, Any]) -> int:
    return sum(getattr(value, "nbytes", 0) for value in values.values())


async def _in_parts(admitted: AdmittedRequest, inputs: Inputs, rows: int, step: int) -> Outputs | None:
    """None if their outputs do not fit together. Each goes to the back of the queue, so others get a turn."""
    whole: Outputs = {}
    for start in range(0, rows, step):
        span, count = slice(start, start + step), min(step, rows - start)
        part = await _in_one_run(admitted, {name: array[span] for name, array in inputs.items()})
        if not all(
            has_rows(value, count) and _fits(value, whole.get(name, value)) for name, value in part.items()
        ):
            return None
        if not whole:
            admitted.limits.check_response(size_of(part) * rows // count)
            whole = {name: _room_for(value, rows) for name, value in part.items()}
        for name, value in part.items():
            whole[name][span] = value
    return whole


def _fits(part: Any, whole: Any) -> bool:
    return isinstance(part, list) or part.shape[1:] == whole.shape[1:]


def _room_for(part: Any, rows: int) -> Any:
    return [None] * rows if isinstance(part, list) else np.empty((rows, *part.shape[1:]), part.dtype)


def _tokens_in(inputs: Inputs) -> int:
    """A graph may broadcast `input_ids` over another input's rows."""
    if len(shape := getattr(inputs.get("input_ids"), "shape", ())) < 2:
        return math.prod(shape)
    rows = max(len(other) for other in inputs.values() if getattr(other, "ndim", 0) >= len(shape))
    return rows * math.prod(shape[1:])


async def _in_one_run(admitted: AdmittedRequest, inputs: Inputs) -> Outputs:
    most = max(admitted.limits.max_run_tokens, policy_of(admitted).longest_text)
    if (tokens := _tokens_in(inputs)) > most:
        raise LimitError(
            f"input_ids has {tokens:,} tokens that must run together, and the limit is {most:,}; send fewer "
            "or shorter rows, name the model with --batch if its rows are independent, "
            "or raise the server's --max-run-tokens"
        )
    work = tensor_work(admitted, inputs)
    try:
        outputs: Outputs = await admitted.run(work)
    except MemoryError:
        # What earlier runs left may have been in pieces too small for this one, and has now been freed.
        outputs = await admitted.run(work)
    return outputs
