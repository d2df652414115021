"""Turn a nested checkpoint into tensors and metadata with dotted names."""

from typing import Any

import numpy as np

from fbmodel.errors import CorruptFileError, ValidationError, warn
from fbmodel.formats.pytorch.objects import CLASS, Children, Unknown, pairs_of
from fbmodel.formats.pytorch.tensors import QUANTIZED, Tensors, from_numpy, unwrapped
from fbmodel.formats.pytorch.unpickling import Call, Members, Name, Pairs
from fbmodel.formats.pytorch.values import is_constant, plain
from fbmodel.formats.stored import Record
from fbmodel.ir.literals import encode_literal
from fbmodel.ir.module import join_path
from fbmodel.ir.names import NameSource
from fbmodel.options import Limits
from fbmodel.storage import InputFile

BYTES_PER_ITEM = 32

_UNNAMED = "value"
_SCALARS = {str, bytes, int, bool, float, type(None)}
_BYTES_PER_ENTRY = 256
# How far a checkpoint may grow by flattening. No real one comes near.
_FREE_BYTES = 8 << 20
_BYTES_PER_FILE_BYTE = 1024
_CLASSES_SHOWN = 8


def flatten(
    checkpoint: Any, source: InputFile, tensors: Tensors, limits: Limits
) -> tuple[dict[str, Record], dict[str, Any]]:
    """The tensors, and every other leaf."""
    walk = _Walk(source, tensors, limits)
    if type(top := plain(checkpoint, walk.spend)) is not Pairs or top:
        walk.visit("", checkpoint, 0)
    limits.check("max_tensors", len(walk.tensors), f"{source.name}: the number of tensors")
    if walk.unknown:
        shown = [
            f"{kind[:100]} at {places[0][:100]!r}" + f" and {len(places) - 1:,} more" * (len(places) > 1)
            for kind, places in list(walk.unknown.items())[:_CLASSES_SHOWN]
        ]
        others = len(walk.unknown) - len(shown)
        warn(
            "%s: read as plain data, with no code run: %s%s. The metadata has each class under %s",
            source.name,
            "; ".join(shown),
            f"; and {others:,} other classes" * bool(others),
            f"PLACE.{CLASS}",
        )
    return walk.tensors, walk.metadata


class _Walk:
    def __init__(self, source: InputFile, tensors: Tensors, limits: Limits) -> None:
        self.tensors: dict[str, Record] = {}
        self.metadata: dict[str, Any] = {}
        # The places of what could not be read as what it is, by its class.
        self.unknown: dict[str, list[str]] = {}
        self._source, self._tensors, self._limits = source, tensors, limits
        self._allowed = min(_FREE_BYTES + _BYTES_PER_FILE_BYTE * source.size, limits.max_index_bytes)
        self._names = NameSource()
        self._places: dict[Call, str] = {}
        # The places of the containers that the walk is inside, since one may hold itself.
        self._entered: dict[int, str] = {}
        self._spent = 0

    def visit(self, path: str, value: Any, depth: int) -> None:
        if depth > self._limits.max_depth:
            self._limits.check("max_depth", depth, f"{self._source.name}: the nesting of the checkpoint")
        self.spend(len(path) + _BYTES_PER_ENTRY)
        if type(value) is Call:
            if (record := self._tensors.record(path or _UNNAMED, inner := unwrapped(value))) is not None:
                self.tensors[name := self._name(path)] = record
                if inner.function == QUANTIZED:
                    self._visit_children(name, _quantization(inner), depth)
                return
            if (array := from_numpy(inner, self.spend)) is not None:
                value = array
            elif type(value := plain(value, self.spend)) is Call:
                self._visit_object(path, value, depth)
                return
        if type(value) is np.ndarray:
            self.tensors[self._name(path)] = self._own(value)
        elif type(value) is Pairs and value:
            self._visit_container(path, value, pairs_of(value), depth)
        elif not isinstance(value, list | tuple):
            self._keep(path, value)
        elif (items := self._scalars(value)) is not None:
            self._keep(path, type(value)(items))
        else:
            self._visit_container(path, value, enumerate(value), depth)

    def _visit_container(self, path: str, container: object, children: Children, depth: int) -> None:
        if id(container) in self._entered:
            self._refer(path, self._entered[id(container)])
            return
        self._entered[id(container)] = path or _UNNAMED
        self._visit_children(path, children, depth)
        del self._entered[id(container)]

    def _refer(self, path: str, place: str) -> None:
        self.spend(len(place))
        self.metadata[self._name(path)] = f"<the same as {place}>"

    def _keep(self, path: str, value: Any) -> None:
        name = self._name(path)
        self.metadata[name] = self._leaf(name, value)

    def _visit_children(self, path: str, children: Children, depth: int) -> None:
        for key, child in children:
            is_plain = type(key) is str and key.isascii()
            self.visit(join_path(path, key if is_plain else self._key(path, key, depth)), child, depth + 1)

    def _visit_object(self, path: str, call: Call, depth: int) -> None:
        """Objects often point back at their owner, so each is read once. A module may be tied to others."""
        if call in self._places:
            self._refer(path, self._places[call])
            return
        unknown, self._places[call] = Unknown(call, self.spend), path or _UNNAMED
        self.unknown.setdefault(unknown.class_name, []).append(path or _UNNAMED)
        self._visit_children(path, unknown.children(), depth)
        if unknown.is_module:
            del self._places[call]

    def _scalars(self, sequence: list[Any] | tuple[Any, ...]) -> list[Any] | None:
        """A sequence of nothing else is one value. Bytes are a call in the usual protocol."""
        items = []
        for item in sequence:
            if type(item) is Call and item.function == "builtins.bytearray":
                return None
            if type(item) is Call and not isinstance(item := plain(item, self.spend), bytes | np.generic):
                return None
            if type(item) not in _SCALARS and (
                not isinstance(item, np.generic) or type(item) is np.complex128
            ):
                return None
            items.append(item)
        return items

    def _own(self, array: Any) -> Any:
        array = array.copy() if self._source.mode == "cow" else array
        array.flags.writeable = self._source.mode == "cow"
        return array

    def _key(self, path: str, key: Any, depth: int) -> str:
        self._limits.check("max_depth", depth, f"{self._source.name}: the nesting of a key")
        self.spend(BYTES_PER_ITEM)
        if type(key := plain(key, self.spend)) is Call:
            # Such as a member of an enum.
            name = Unknown(key, self.spend).class_name
            self.spend(len(path) + len(name))
            self.unknown.setdefault(name, []).append(join_path(path, name))
            return f"{name}({self._key(path, key.arguments, depth + 1)})"
        if type(key) is tuple:
            return ".".join(self._part(path, part, depth) for part in key)
        return self._part(path, key, depth)

    def _part(self, path: str, part: Any, depth: int) -> str:
        self.spend(len(path))
        part = plain(part, self.spend)
        if isinstance(part, list | tuple) and (items := self._scalars(part)) is not None:
            part = type(part)(items)
        elif isinstance(part, list | tuple | Call):
            return self._key(path, tuple(part) if isinstance(part, list) else part, depth + 1)
        return str(self._leaf(join_path(path, "<key>"), part))

    def _name(self, path: str) -> str:
        name = self._names.fresh(path or _UNNAMED)
        if path and name != path:
            warn("%s: two entries flatten to %r; the later is named %r", self._source.name, path, name)
        return name

    def _leaf(self, name: str, value: Any) -> Any:
        if type(value) is Name:
            if not is_constant(value):
                self.unknown.setdefault(str(value), []).append(name)
            value = str(value)
        try:
            for item in value if isinstance(value, list | tuple) else [value]:
                self.spend(len(encode_literal(item)) + BYTES_PER_ITEM)
        except ValidationError:
            # A lone surrogate, or an integer of thousands of digits.
            self.spend(_FREE_BYTES // 64)
            self.unknown.setdefault("a value that cannot be stored", []).append(name)
            return "<cannot be stored>"
        if type(value) is Pairs:
            return {}
        return sorted(value, key=encode_literal) if type(value) is Members else value

    def spend(self, size: int) -> None:
        """A small pickle can refer to one object any number of times, so the flat form is what is bounded."""
        self._spent += size
        if self._spent > self._allowed:
            if self._allowed < self._limits.max_index_bytes:
                raise CorruptFileError(
                    f"{self._source.name}: repeats its own parts too often to be flattened"
                )
            self._limits.check("max_index_bytes", self._spent, f"{self._source.name}: the flattened size")


def _quantization(call: Call) -> Children:
    """A value is `(integer - zero_point) * scale`, with one of each or one for each step along `axis`."""
    match call.arguments[4:5]:
        case [[_, float(scale), int(zero_point)]] if abs(zero_point) < 1 << 63:
            yield from (("scale", np.array(scale)), ("zero_point", np.array(zero_point, np.int64)))
        case [[_, scales, zero_points, axis]]:
            yield from (("scale", scales), ("zero_point", zero_points), ("axis", axis))
        case [other]:
            yield "quantization", other
