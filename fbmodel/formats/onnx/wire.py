"""Go over a serialized model before protobuf does: count its parts, and cut the main graph's weights out."""

from fbmodel.interop.onnx_fields import GRAPH, MODEL, NESTED, TENSOR, Message
from fbmodel.interop.protobuf import SIZED, fields, sized_field
from fbmodel.options import Limits

# For each field that a limit bounds: what it is counted as, and by which limit.
_COUNTED = {
    "node": ("nodes", "max_nodes"),
    "input": ("inputs and outputs", "max_nodes"),
    "output": ("inputs and outputs", "max_nodes"),
    "value_info": ("typed values", "max_nodes"),
    "initializer": ("tensors", "max_tensors"),
    "sparse_initializer": ("tensors", "max_tensors"),
    "tensors": ("tensors", "max_tensors"),
    "sparse_tensors": ("tensors", "max_tensors"),
    "graphs": ("graphs", "max_nodes"),
    "functions": ("functions", "max_modules"),
}
_SMALLEST_FIELD_BYTES = 2
_MAX_UNEXAMINED_BYTES = 4096
# Protobuf itself refuses a deeper message.
_MAX_NESTING = 100
_CUT = {MODEL: MODEL.numbers["graph"], GRAPH: GRAPH.numbers["initializer"]}
_RAW_DATA = TENSOR.numbers["raw_data"]


def without_weights(model: memoryview, limits: Limits) -> tuple[bytes, list[tuple[int, int] | None]]:
    """The model less each initializer's `raw_data`, and for each the offset and length that it had."""
    walk = _Walk(model, limits)
    return walk.cut(MODEL, 0, len(model)), walk.spans


class _Walk:
    """Protobuf takes a hundred times the size of a small field in memory, so limits have to come first."""

    def __init__(self, data: memoryview, limits: Limits) -> None:
        self.spans: list[tuple[int, int] | None] = []
        self._data, self._limits = data, limits
        self._counts = {what: 0 for what, _ in _COUNTED.values()}
        # Looking inside every node would triple the time. These bytes cannot hide much, whatever they hold.
        self._unexamined = _SMALLEST_FIELD_BYTES * limits.max_nodes

    def cut(self, message: Message, start: int, end: int) -> bytes:
        data, nested = self._data, NESTED[message]
        pieces: list[bytes | memoryview] = []
        kept_from = previous_end = start
        for number, wire_type, _, content, field_end in fields(data, start, end):
            if wire_type == SIZED and number in nested:
                name, inner = nested[number]
                if number == _CUT[message]:
                    self._count(name)
                    cut = self._tensor if inner is TENSOR else self.cut
                    pieces += [
                        data[kept_from:previous_end],
                        sized_field(number, cut(inner, content, field_end)),
                    ]
                    kept_from = field_end
                else:
                    self._pass(name, inner, content, field_end, 1)
            previous_end = field_end
        return b"".join([*pieces, data[kept_from:end]])

    def _tensor(self, _: Message, start: int, end: int) -> bytes:
        pieces, span = [], None
        kept_from = previous_end = start
        for number, wire_type, length, content, field_end in fields(self._data, start, end):
            if number == _RAW_DATA and wire_type == SIZED:
                pieces.append(self._data[kept_from:previous_end])
                kept_from, span = field_end, (content, length)
            previous_end = field_end
        self.spans.append(span)
        return b"".join([*pieces, self._data[kept_from:end]])

    def _pass(self, name: str, message: Message, start: int, end: int, depth: int) -> None:
        self._count(name)
        if end - start <= min(self._unexamined, _MAX_UNEXAMINED_BYTES):
            self._unexamined -= end - start
        elif (nested := NESTED.get(message)) and depth < _MAX_NESTING:
            for number, wire_type, _, content, field_end in fields(self._data, start, end):
                if wire_type == SIZED and number in nested:
                    name, inner = nested[number]
                    self._pass(name, inner, content, field_end, depth + 1)

    def _count(self, name: str) -> None:
        if name in _COUNTED:
            what, limit = _COUNTED[name]
            self._counts[what] += 1
            if self._counts[what] > getattr(self._limits, limit):
                self._limits.check(limit, self._counts[what], f"the number of {what} so far")
