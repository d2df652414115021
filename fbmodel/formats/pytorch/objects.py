"""An object of a class that we do not know, as the data that the pickle gives for it."""

import re
from collections.abc import Iterator
from typing import Any

from fbmodel.formats.pytorch.unpickling import Call, Members, Name, Pairs
from fbmodel.formats.pytorch.values import Spend, plain

Children = Iterator[tuple[Any, Any]]

CLASS = "__class__"

# Before protocol 2, an object's class is the first argument of one of these.
_CONSTRUCTORS = ("copyreg._reconstructor", "copyreg.__newobj__")
_BYTES_PER_ITEM, _LONGEST_NAME = 16, 1000
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
# What torch keeps on a module for itself. Other private attributes may hold weights, such as packed ones.
_BOOKKEEPING = re.compile(
    r"training|_(parameters|buffers|modules|non_persistent_buffers_set|compiled_call_impl|all_weights"
    r"|flat_weight\w{1,9}|\w{1,30}_hooks?(_\w{1,30})?)"
)


def pairs_of(pairs: Pairs) -> Children:
    halves = iter(pairs)
    return zip(halves, halves, strict=True)


class Unknown:
    def __init__(self, call: Call, spend: Spend) -> None:
        self._call, function, self._arguments = call, call.function, call.arguments
        self._content = None
        if function in _CONSTRUCTORS and type(call.arguments) is tuple and call.arguments:
            # The other arguments of the first are a built-in base, and its value.
            has_base = function == _CONSTRUCTORS[0] and len(call.arguments) == 3
            self._content = call.arguments[2] if has_base else None
            function, self._arguments = call.arguments[0], () if has_base else call.arguments[1:]
        self.class_name = str(name) if type(name := plain(function, spend)) is Name else "an unnamed class"
        state = plain(call.state, spend)
        spend(_BYTES_PER_ITEM * len(state) if type(state) is Pairs else 0)
        self._attributes = list(pairs_of(state)) if type(state) is Pairs else None
        by_name = {key: value for key, value in self._attributes or () if _is_name(key)}
        parts = [plain(by_name.get(part), spend) for part in _MODULE_PARTS]
        self._module_parts = parts if all(type(part) is Pairs for part in parts) else None
        self._transient = plain(by_name.get("_non_persistent_buffers_set"), spend)
        held = (*parts, self._transient, self._arguments)
        spend(_BYTES_PER_ITEM * sum(len(part) for part in held if isinstance(part, list | tuple)))

    @property
    def is_module(self) -> bool:
        return self._module_parts is not None

    def children(self) -> Children:
        call = self._call
        yield CLASS, self.class_name
        if self._module_parts is not None:
            yield from self._of_module(self._module_parts)
            return
        if self._arguments != ():
            yield "__args__", self._arguments
        for content in (self._content, call.items, call.pairs):
            if type(content) is Pairs:
                yield from pairs_of(content)
            elif type(content) is list:
                yield from enumerate(content)
            elif content is not None:
                yield "__args__", (content,)
        if self._attributes is not None:
            yield from self._attributes
        elif call.state is not None:
            yield "__state__", call.state

    def _of_module(self, parts: list[Pairs]) -> Children:
        """A whole `nn.Module` has the names of its `state_dict`, and its settings beside them."""
        listed = self._transient if type(self._transient) is Members else ()
        transient = {name for name in listed if _is_name(name)}
        for part in parts:
            for name, value in pairs_of(part):
                if value is not None and not (_is_name(name) and name in transient):
                    yield name, value
        for name, value in self._attributes or ():
            if type(name) is str and not _BOOKKEEPING.fullmatch(name):
                yield name, value


def _is_name(key: Any) -> bool:
    return type(key) is str and len(key) < _LONGEST_NAME
