"""What a compiled method takes and gives, and the check of a call against it."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fbmodel.errors import ExecutionError, ValidationError
from fbmodel.ir.dtypes import DType
from fbmodel.ir.graph import Value
from fbmodel.ir.narrowing import narrowed
from fbmodel.ir.tensor_type import TensorType
from fbmodel.ir.tensors import PackedTensor, constant_tensor, dtype_of

if TYPE_CHECKING:
    from fbmodel.ir.types import ValueType

_GUARD = "the graph was traced for sizes where "


def guard_name(rule: str) -> str:
    """For a node that fails when the rule is broken. Any engine's error quotes it."""
    return f"{_GUARD}({rule})"


def failure(error: Exception, inputs: Mapping[str, Any]) -> ExecutionError:
    """What to raise for the engine's error in a run."""
    if not (guard := re.search(rf"Name:'{_GUARD}\((.*)\)[^']*' Status", str(error))):
        return ExecutionError(f"the model failed on these inputs: {error}")
    shapes = [f"{name} {list(x.shape)}" for name, x in inputs.items() if hasattr(x, "shape")]
    return ExecutionError(
        f"the graph was traced for sizes where {guard[1]}, which does not hold for these inputs "
        f"({', '.join(shapes[:8])}); give sizes that fit, or capture it again for these"
    )


class Signature(NamedTuple):
    """`optional` inputs may be left out. `ignored` names those that the selected outputs do not need.

    `state` pairs an input with the output that feeds it in a sequence.
    """

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    optional: tuple[Value, ...] = ()
    ignored: frozenset[str] = frozenset()
    state: tuple[tuple[str, str], ...] = ()

    def checked_inputs(self, given: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(given, Mapping):
            raise ExecutionError(f"inputs must be a dict by name; expected {self._expected()}")
        checked = {
            v.name: _checked(v.name, v.type, given[v.name])
            for v in self.inputs + self.optional
            if v.name in given
        }
        unknown = [name for name in given if name not in checked and name not in self.ignored]
        missing = [value.name for value in self.inputs if value.name not in checked]
        if unknown or missing:
            faults = [
                f"{fault} inputs {names}"
                for fault, names in (("unknown", unknown), ("missing", missing))
                if names
            ]
            raise ExecutionError(f"{' and '.join(faults)}; expected {self._expected()}")
        return checked

    def check_buffers(self, out: Mapping[str, Any]) -> None:
        outputs = {value.name: value for value in self.outputs}
        for name, buffer in out.items():
            if name not in outputs:
                raise ExecutionError(f"`out` names {name!r}, and the outputs are {list(outputs)}")
            if not (isinstance(buffer, np.ndarray) and buffer.flags.writeable and buffer.flags.c_contiguous):
                raise ExecutionError(f"out[{name!r}] must be a writable, C-contiguous numpy array")
            if not isinstance(expected := outputs[name].type, TensorType):
                raise ExecutionError(f"output {name!r} is no tensor, so it cannot go to a buffer")
            if buffer.dtype.kind in "SU":
                raise ExecutionError(f"out[{name!r}] would cut text short; give it the dtype object or 'T'")
            _check_tensor(f"out[{name!r}]", expected, buffer)

    def _expected(self) -> str:
        required = [f"{value.name}: {value.type}" for value in self.inputs]
        optional = [f"optionally {value.name}: {value.type}" for value in self.optional[:8]]
        return ", ".join(required + optional) or "none"


def _checked(name: str, expected: "ValueType | None", given: Any) -> Any:
    if not isinstance(expected, TensorType):
        return _checked_container(name, expected, given)
    if expected.sparse:
        return given
    if not isinstance(given, np.ndarray | PackedTensor):
        given = _as_array(name, expected, given)
    _check_tensor(f"input {name!r}", expected, given)
    if expected.dtype is DType.STRING:
        texts = (given.unpack() if isinstance(given, PackedTensor) else given).astype(object)
        if set(map(type, texts.flat)) <= {str}:
            return texts
        try:  # The engine would call str() on anything else.
            return narrowed(texts, DType.STRING).astype(object)
        except (ValueError, ValidationError) as error:
            raise ExecutionError(f"input {name!r} must be {expected}: {error}") from error
    if isinstance(given, np.ndarray) and not given.dtype.isnative:
        return given.astype(given.dtype.newbyteorder("="))
    return given


def _checked_container(name: str, expected: "ValueType | None", given: Any) -> Any:
    """The engine would convert what is in one by itself, whether or not it fits."""
    from fbmodel.ir.types import MapType, OptionalType, SequenceType  # Rare, and slow to import.

    if isinstance(expected, OptionalType) and given is not None:
        return _checked(name, expected.element, given)
    if isinstance(expected, SequenceType) and isinstance(given, list | tuple):
        return [_checked(f"{name}[{n}]", expected.element, item) for n, item in enumerate(given)]
    if isinstance(expected, MapType) and isinstance(given, Mapping):
        for dtype, part in (
            (expected.key, given),
            (getattr(expected.element, "dtype", None), given.values()),
        ):
            try:
                if dtype is not None and dtype is not DType.STRING:
                    narrowed(list(part), dtype)
            except (TypeError, ValueError, OverflowError, ValidationError) as error:
                raise ExecutionError(f"input {name!r} must be {expected}: {error}") from error
    return given


def _as_array(name: str, expected: TensorType, given: Any) -> Any:
    """Python numbers and lists take the expected dtype if they fit it. Anything else keeps its own."""
    try:
        array = np.asarray(given)
        if hasattr(given, "dtype") or expected.dtype is None:
            return array
        wanted = expected.dtype.numpy
        fits = np.can_cast(array.dtype, wanted, "same_kind") or array.dtype.kind + wanted.kind in ("iu", "fV")
        return constant_tensor(given, expected.dtype) if fits or not array.size else array
    except (TypeError, ValueError, RuntimeError, ValidationError) as error:
        raise ExecutionError(f"input {name!r} must be {expected}: {error}") from error


def _check_tensor(what: str, expected: TensorType, given: Any) -> None:
    try:
        is_text = given.dtype == np.object_ and expected.dtype is DType.STRING
        dtype = (
            DType.STRING if is_text else given.dtype if isinstance(given, PackedTensor) else dtype_of(given)
        )
    except ValidationError:
        dtype = given.dtype
    if (expected.dtype is not None and dtype is not expected.dtype) or not _fits(given.shape, expected.shape):
        raise ExecutionError(f"{what} must be {expected}, not {dtype}[{', '.join(map(str, given.shape))}]")


def _fits(sizes: tuple[int, ...], shape: tuple[object, ...] | None) -> bool:
    if shape is None or len(shape) != len(sizes):
        return shape is None
    return all(not isinstance(dim, int) or dim < 0 or dim == n for dim, n in zip(shape, sizes, strict=True))
