"""Make a model smaller and say what that costs, for a build and for a conversion."""

import logging
from collections.abc import Callable, Iterable, Sequence

from fbmodel.errors import ExecutionError, MissingDependencyError, UnsupportedFormatError, ValidationError
from fbmodel.ir.model import Model
from fbmodel.ir.tensors import info_of
from fbmodel.options import DEFAULT_LIMITS, Limits, Progress
from fbmodel.passes.shrinking import shrunk
from fbmodel.passes.spilling import spilled
from fbmodel.text.compared_model import ComparedModel, ModelPair
from fbmodel.text.comparing import compared, require_text_model
from fbmodel.text.corpus import Item, Texts, as_items
from fbmodel.wording import inert

_CANNOT_RUN = (ExecutionError, MissingDependencyError, UnsupportedFormatError, ValidationError)
_REASON_CHARACTERS = 240


def shrunk_with_drift(
    model: Model,
    dtype: str | None,
    quantize: str | None,
    *,
    keep: Sequence[str] = (),
    texts: Texts | None = None,
    measure: bool = True,
    progress: Progress | None = None,
    tell: Callable[[str], None] = lambda step: None,
    limits: Limits = DEFAULT_LIMITS,
) -> Model:
    """If weights were rounded, the metadata "drift" says how its answers differ, or why that is not known.

    Raises if `model` answers and the smaller one does not, or not with finite numbers. `tell` is told of each
    step, and `progress` of the bytes of the new weights.
    """
    items = None if texts is None else as_items(texts)
    if items is not None:
        require_text_model(ComparedModel(model, "the model", limits))
    tell("Making it smaller")
    will_run = measure and model.module is not None and (quantize is not None or dtype != "float32")
    # The engine would keep a private copy of each weight that has to be fetched or computed.
    model = spilled(model, progress) if will_run else model
    small = shrunk(model, dtype, quantize, limits, keep)
    if not measure or not (quantize or _was_rounded(model, small, dtype)):
        return small
    if will_run:
        small = spilled(small, progress)
        tell("Measuring what that costs")
    small.metadata["drift"] = drift = _drift(model, small, items, limits)
    logging.getLogger("fbmodel").info("the drift is %s", drift)
    return small


def _was_rounded(model: Model, small: Model, dtype: str | None) -> bool:
    return dtype != "float32" and any(
        info_of(tensor).dtype is not small.tensors.info(name).dtype
        for name, tensor in model.tensors.entries()
    )


def _drift(model: Model, small: Model, texts: Iterable[Item] | None, limits: Limits) -> str:
    before = ComparedModel(model, "the model", limits)
    try:
        after = ComparedModel(small, "the model with smaller weights", limits)
        return str(compared(ModelPair(before, after), texts))
    except _CANNOT_RUN as error:
        if texts is not None:
            raise
        fault = error.with_traceback(None)  # Its frames hold both engines.
    try:
        compared(ModelPair(before, before), None)
    except _CANNOT_RUN as error:
        return f"not measured: {inert(str(error).splitlines()[0], _REASON_CHARACTERS)}"
    raise type(fault)(f"{fault}; choose a wider type") from fault
