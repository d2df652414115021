"""The outputs of a run: described in brief, or saved."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fbmodel.api import save
from fbmodel.errors import ValidationError
from fbmodel.inspection.values import plain
from fbmodel.ir.tensors import is_tensor, to_array
from fbmodel.storage import OutputFile

_FIRST_VALUES = 6


def flattened(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Arrays only. The parts of a sequence or map become "name.0" or "name.key", and None is left out."""
    arrays: dict[str, Any] = {}
    for name, value in outputs.items():
        if isinstance(value, list | dict):
            parts = value.items() if isinstance(value, dict) else enumerate(value)
            arrays |= flattened({f"{name}.{key}": part for key, part in parts})
        elif value is not None:
            array = to_array(value) if is_tensor(value) else np.asarray(value)
            arrays[name] = array.astype("T") if array.dtype == object else array
    return arrays


def describe(name: str, array: Any) -> dict[str, Any]:
    textual = array.dtype.kind in "OSUT"
    report = {"name": name, "dtype": "string" if textual else array.dtype.name, "shape": array.shape}
    figures = dict.fromkeys(("min", "max", "mean"))
    if array.size and not textual and array.dtype.kind != "c":
        numbers = array if array.dtype.kind in "iu" else array.astype(np.float64)
        with np.errstate(all="ignore"):
            figures = plain({"min": numbers.min(), "max": numbers.max(), "mean": numbers.mean()})
    return report | figures | {"first_values": plain(array.reshape(-1)[:_FIRST_VALUES])}


def save_arrays(arrays: Mapping[str, Any], path: str) -> None:
    if not path.lower().endswith(".npy"):
        save(arrays, path, durable=True)
        return
    if len(arrays) != 1:
        raise ValidationError(
            f"{path}: holds one array, not {len(arrays)}; save to .npz, or pick with --output"
        )
    (array,) = arrays.values()
    with OutputFile(path).seekable(durable=True) as stream:
        np.save(
            stream, np.array(array.tolist(), str) if array.dtype.kind == "T" else array, allow_pickle=False
        )
