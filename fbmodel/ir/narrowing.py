"""Give Python numbers and lists a dtype, without turning any of them into another number."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fbmodel.errors import ValidationError
from fbmodel.ir.dtypes import DType

# Up to here a type has every integer. Of the types that numpy lacks, some do not even have 3.
_GAPLESS = {DType.FLOAT16: 2**11, DType.FLOAT32: 2**24, DType.BFLOAT16: 2**8, DType.COMPLEX64: 2**24}


def narrowed(given: Any, dtype: DType) -> NDArray[Any]:
    """A float may be rounded to a float type, within its range. Any other number must stay as it is."""
    if dtype is DType.STRING:
        objects = np.asarray(given, object)
        return np.array(list(map(_text, _items(objects))), dtype.numpy).reshape(objects.shape)
    found = np.asarray(given)
    if found.dtype.kind in "SUT" or (found.dtype.kind == "c" and dtype.numpy.kind != "c"):
        raise ValidationError(f"{found.dtype} values do not fit {dtype}")
    is_whole = dtype is DType.BOOL or "int" in str(dtype)
    # The types that numpy lacks do not convert to each other, or from large Python integers.
    is_plain = found.dtype.kind in "biuc" or found.dtype == np.float64 or (is_whole and dtype.is_native)
    wide = found if is_plain else found.astype(np.float64)
    with np.errstate(all="ignore"):
        result = wide.astype(dtype.numpy)
        back = result if dtype.is_native else result.astype(np.float64)
        if is_whole:
            changed = back != wide
        else:
            changed = (np.isinf(back) != np.isinf(wide)) | (np.isnan(back) != np.isnan(wide))
            if dtype.is_packed:  # These have no infinity, and stop at their largest number.
                changed |= np.abs(wide) > float(np.array(np.inf).astype(dtype.numpy))
        gapless = _GAPLESS.get(dtype, 2**53 if dtype.is_native else 0)
        is_large = (np.abs(wide.astype(np.complex128 if found.dtype.kind == "c" else float)) >= gapless).any()
    if is_large and not changed.any():
        # Only Python compares these exactly, and numpy may have made floats of them already.
        found = np.asarray(given, object)
        pairs = zip(_items(found), back.ravel().tolist(), strict=True)
        changed = np.reshape([isinstance(a, int) and int(a) != b for a, b in pairs], found.shape)
    if changed.any():
        raise ValidationError(f"{found[changed][0]} is out of range for {dtype}, or not one of its numbers")
    return result


def _items(objects: NDArray[Any]) -> list[Any]:
    """In a list, numpy leaves an array or a tensor that has no axes as it is."""
    return [item.item() if getattr(item, "ndim", None) == 0 else item for item in objects.flat]


def _text(item: Any) -> str:
    if not isinstance(item, str | bytes):
        raise ValidationError(f"{item!r} is not text; give a str")
    return item.decode() if isinstance(item, bytes) else item
