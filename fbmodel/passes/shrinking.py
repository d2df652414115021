"""The options `dtype` and `quantize`, which a build and a conversion both take."""

from collections.abc import Sequence
from typing import Any

from fbmodel.errors import ValidationError
from fbmodel.ir.model import Model
from fbmodel.options import Limits
from fbmodel.passes import casting, quantizing
from fbmodel.passes.weights import NothingToChangeError


def shrunk(model: Model, dtype: Any, quantize: str | None, limits: Limits, keep: Sequence[str] = ()) -> Model:
    """With both, what is not quantized is cast. A cast to float32, which quantizing needs, comes first."""
    check_keep(keep, quantize)
    if quantize is None:
        return casting.cast(model, dtype, limits=limits)
    if dtype == "float32":
        model = _cast_if_any(model, dtype, limits)
    model = quantizing.quantize(model, quantize, keep=keep, limits=limits)
    return model if dtype in (None, "float32") else _cast_if_any(model, dtype, limits)


def check_keep(keep: Sequence[str], quantize: str | None) -> None:
    if keep and not quantize:
        raise ValidationError("keep names matrices that quantizing leaves, and nothing is quantized")


def _cast_if_any(model: Model, dtype: Any, limits: Limits) -> Model:
    try:
        return casting.cast(model, dtype, limits=limits)
    except NothingToChangeError:
        return model
