"""Answer a request for tensors in bounded memory: a few rows at a time, where that changes no answer."""

import asyncio
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fbmodel.errors import LimitError
from fbmodel.serving.batching import Inputs, Outputs, has_rows, joining_of, tensor_work
from fbmodel.serving.lane import BATCH_TOKENS
from fbmodel.serving.scheduler import Ticket


async def answered(ticket: Ticket, inputs: Inputs) -> Outputs:
    """Raises `LimitError` if it asks for too much, and `MemoryError` if the worker has too little."""
    model, joining = ticket.model, joining_of(ticket)
    rows, tokens = joining.rows_and_tokens(inputs)
    if rows > 1 and tokens > BATCH_TOKENS and await asyncio.to_thread(joining.has_independent_rows, model):
        step = max(rows * BATCH_TOKENS // tokens, 1)
        if (outputs := await _in_parts(ticket, inputs, rows, step)) is not None:
            return outputs
    return await _in_one_run(ticket, inputs)


def size_of(values: Mapping[str, Any]) -> int:
    return sum(getattr(value, "nbytes", 0) for value in values.values())


async def _in_parts(ticket: Ticket, inputs: Inputs, rows: int, step: int) -> Outputs | None:
    """None if their outputs do not fit together. Each goes to the back of the queue, so others get a turn."""
    whole: Outputs = {}
    for start in range(0, rows, step):
        span, count = slice(start, start + step), min(step, rows - start)
        part = await _in_one_run(ticket, {name: array[span] for name, array in inputs.items()})
        if not all(
            has_rows(value, count) and _fits(value, whole.get(name, value)) for name, value in part.items()
        ):
            return None
        if not whole:
            ticket.limits.check_response(size_of(part) * rows // count)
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


async def _in_one_run(ticket: Ticket, inputs: Inputs) -> Outputs:
    most = max(ticket.limits.max_run_tokens, joining_of(ticket).longest_text)
    if (tokens := _tokens_in(inputs)) > most:
        raise LimitError(
            f"input_ids has {tokens:,} tokens that must run together, and the limit is {most:,}; send fewer "
            "or shorter rows, name the model with --batch if its rows are independent, "
            "or raise the server's --max-run-tokens"
        )
    work = tensor_work(ticket, inputs)
    try:
        outputs: Outputs = await ticket.run(work)
    except MemoryError:
        # What earlier runs left may have been in pieces too small for this one, and has now been freed.
        outputs = await ticket.run(work)
    return outputs
