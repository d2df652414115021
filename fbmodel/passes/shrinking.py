"""The options `dtype` and `quantize`, which a build and a conversion both take."""

from typing import Any

from fbmodel.ir.model import Model
from fbmodel.options import Limits
from fbmodel.passes import casting, quantizing


def shrunk(model: Model, dtype: Any, quantize: str | None, limits: Limits) -> Model:
    """With both, what is not quantized is cast. A cast to float32, which quantizing needs, comes first."""
    if quantize is not None and dtype == "float32":
        model, dtype = casting.cast(model, dtype, limits=limits), None
    if quantize is not None:
        model = quantizing.quantize(model, quantize, limits=limits)
    return model if dtype is None else casting.cast(model, dtype, limits=limits)
