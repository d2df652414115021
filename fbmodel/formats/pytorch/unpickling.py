"""Read a pickle of any protocol into inert records. Nothing that it names is imported or called.

Python's own unpickler will not do, even with every name replaced. A few bytes can make it allocate gigabytes
for its memo, hash a tuple for years, or overflow the C stack. Here nothing is hashed or copied, and each
opcode adds at most a few small objects.
"""

import functools
import itertools
import pickle
import re
import struct
from collections.abc import Callable
from typing import Any

from fbmodel.ir.attributes import text_or_bytes


class Name(str):
    """A class or function, as "module.name"."""


class Pairs(list[Any]):
    """A dict: each key, and then its value."""


class Members(list[Any]):
    """A set."""


class Call:
    """What would have come of `function(*arguments)`, and all that the pickle then puts into it."""

    __slots__ = ("arguments", "function", "items", "pairs", "state")

    def __init__(self, function: Any, arguments: Any) -> None:
        self.function, self.arguments = function, arguments
        self.state: Any = None
        self.items: list[Any] | None = None
        self.pairs: Pairs | None = None


# The function of a call that stands for data outside the pickle. Its arguments are the id.
PERSISTENT = Name("persistent id")


class EndsEarly(ValueError):
    pass


class TooLong(ValueError):
    pass


def unpickled(
    data: bytes, start: int, most_opcodes: int, persistent: list[Call], names: list[Name]
) -> tuple[Any, int]:
    """The value of the pickle at `start`, and where it ends. `persistent` gains the calls of that kind.

    `names` gains all that Python would import, also what is no part of the value. Raises `ValueError` if the
    pickle is damaged.
    """
    stack: list[Any] = []
    marked: list[list[Any]] = []
    memo: dict[int, Any] = {}
    at, unpack, put = start, _UINT32.unpack_from, _PUT_AND_NEXT.unpack_from
    try:
        # What a tensor is made of comes first, the commonest at the top. The rest is in tables.
        for _ in itertools.repeat(None, most_opcodes):
            code = data[at]
            # A third of all opcodes are this one, so it shares a turn with the next.
            if code == 0x72:  # LONG_BINPUT
                place, code = put(data, at)
                memo[place] = stack[-1]
                at += 5
                if code == 0x72:
                    continue
            if code == 0x68:  # BINGET
                if data[at + 2] == 0x28 and (usual := _USUAL_TENSOR.match(data, at)):
                    stack.append(_usual_tensor(usual, memo, persistent))
                    at = usual.end()
                else:
                    stack.append(memo[data[at + 1]])
                    at += 2
            elif code == 0x4B:  # BININT1
                stack.append(data[at + 1])
                at += 2
            elif code == 0x28:  # MARK
                marked.append(stack)
                stack, at = [], at + 1
            elif code == 0x74:  # TUPLE
                items, stack, at = tuple(stack), marked.pop(), at + 1
                stack.append(items)
            elif code == 0x52 or code == 0x81:  # REDUCE, NEWOBJ
                arguments, at = stack.pop(), at + 1
                stack[-1] = Call(stack[-1], arguments)
            elif code == 0x58:  # BINUNICODE
                at = (first := at + 5) + unpack(data, at + 1)[0]
                if at > len(data):
                    raise EndsEarly
                stack.append(data[first:at].decode("utf-8", "surrogatepass"))
            elif code == 0x86:  # TUPLE2
                second, at = stack.pop(), at + 1
                stack[-1] = stack[-1], second
            elif code == 0x71:  # BINPUT
                memo[data[at + 1]] = stack[-1]
                at += 2
            elif code in _CONSTANTS:
                stack.append(_CONSTANTS[code])
                at += 1
            elif code == 0x51:  # BINPERSID
                persistent.append(call := Call(PERSISTENT, stack[-1]))
                stack[-1], at = call, at + 1
            elif code in _NUMBERS:
                stack.append(_NUMBERS[code].unpack_from(data, at + 1)[0])
                at += 1 + _NUMBERS[code].size
            elif code == 0x94:  # MEMOIZE
                memo[len(memo)], at = stack[-1], at + 1
            elif code in _ON_TOP:
                _ON_TOP[code](stack)
                at += 1
            elif code in _SINCE_MARK:
                since, stack, at = stack, marked.pop(), at + 1
                _SINCE_MARK[code](stack, since)
            elif code == 0x2E:  # STOP
                return stack[-1], at + 1
            elif code == 0x6A:  # LONG_BINGET
                stack.append(memo[unpack(data, at + 1)[0]])
                at += 5
            elif code in _SIZED:
                width, convert = _SIZED[code]
                at = (first := at + 1 + width) + int.from_bytes(data[at + 1 : at + 1 + width], "little")
                if at > len(data):
                    raise EndsEarly
                stack.append(convert(data[first:at]))
            elif code in _SKIPPED:
                at += 1 + _SKIPPED[code]
            elif code == 0x30:  # POP, of a mark too
                if stack:
                    stack.pop()
                else:
                    stack = marked.pop()
                at += 1
            elif code == 0x69:  # INST
                name, at = _global(data, at + 1)
                names.append(name)
                arguments, stack = tuple(stack), marked.pop()
                stack.append(Call(name, arguments))
            elif code == 0x63:  # GLOBAL
                name, at = _global(data, at + 1)
                names.append(name)
                stack.append(name)
            elif code == 0x93:  # STACK_GLOBAL
                names.append(name := _name(*_top(stack, 2)))
                stack.append(name)
                at += 1
            elif code in _LINES or code in b"gp":
                line, at = _line(data, at + 1)
                if code == 0x70:  # PUT
                    memo[int(line[:16])] = stack[-1]
                else:
                    stack.append(memo[int(line[:16])] if code == 0x67 else _LINES[code](line))
                if code == 0x50:  # PERSID
                    persistent.append(stack[-1])
            else:
                raise ValueError(f"byte {at:,} of its pickle is no opcode")
    except (IndexError, KeyError, TypeError, struct.error) as error:
        if isinstance(error, struct.error) or at >= len(data) - 2:
            raise EndsEarly from None
        raise ValueError(f"an opcode near byte {at:,} of its pickle lacks what it needs") from None
    raise TooLong


def _usual_tensor(found: re.Match[bytes], memo: dict[int, Any], persistent: list[Call]) -> Call:
    """The thirty opcodes by which torch writes a tensor, with the same effect in half the time."""
    rebuild, word, kind, key, device, count, offset, shape, strides, trains, hooks = found.group(
        *_VALUE_GROUPS
    )
    key, shape, strides = key[4:].decode(), _plain_value(shape), _plain_value(strides)
    fields = memo[word[0]], memo[kind[0]], key, memo[device[0]], _plain_value(count)
    persistent.append(storage := Call(PERSISTENT, fields))
    hooks = Call(memo[hooks[0]], ())
    arguments = storage, _plain_value(offset), shape, strides, trains == pickle.NEWTRUE, hooks
    tensor = Call(memo[rebuild[0]], arguments)
    places = _PLACES.unpack(b"".join(found.group(*_PLACE_GROUPS)))
    memo.update(zip(places, (key, fields, shape, strides, hooks, arguments, tensor), strict=True))
    return tensor


@functools.lru_cache(maxsize=1024)
def _plain_value(opcodes: bytes) -> Any:
    """A number or a tuple of them."""
    return unpickled(opcodes + pickle.STOP, 0, len(opcodes) + 1, [], [])[0]


def _line(data: bytes, start: int) -> tuple[bytes, int]:
    if (end := data.find(b"\n", start)) < 0:
        raise EndsEarly
    return data[start:end], end + 1


def _global(data: bytes, start: int) -> tuple[Name, int]:
    module, start = _line(data, start)
    name, end = _line(data, start)
    return _name(module.decode(), name.decode()), end


def _name(module: Any, name: Any) -> Name:
    if type(module) is not str or type(name) is not str or len(module) + len(name) > _LONGEST_NAME:
        raise TypeError
    return Name(f"{_RENAMED.get(module, module)}.{name}")


def _unicode(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogatepass")


def _integer(raw: bytes) -> int:
    return int.from_bytes(raw, "little", signed=True)


def _persistent_line(line: bytes) -> Call:
    """In protocol 0 an id is its `str`."""
    if found := _STORAGE_LINE.fullmatch(line.decode()):
        return Call(PERSISTENT, ("storage", Name(found[1]), found[2], "", int(found[3])))
    return Call(PERSISTENT, ("module", Name(line.decode().partition("<class '")[2].partition("'")[0])))


def _append(target: Any, items: list[Any]) -> None:
    if type(target) is Call:
        target.items = target.items or []
        target = target.items
    if type(target) not in (list, Members):
        raise TypeError
    target.extend(items)


def _set_items(target: Any, items: list[Any]) -> None:
    if type(target) is Call:
        target.pairs = target.pairs or Pairs()
        target = target.pairs
    if type(target) is not Pairs or len(items) % 2:
        raise TypeError
    target.extend(items)


def _filled(items: list[Any]) -> Pairs:
    _set_items(pairs := Pairs(), items)
    return pairs


def _build(target: Any, state: Any) -> None:
    if type(target) is not Call:
        raise TypeError
    target.state = state


def _top(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]


def _with_keywords(function: Any, arguments: Any, keywords: Any) -> Call:
    return Call(function, (arguments, keywords) if keywords else arguments)


_UINT32, _PUT_AND_NEXT = struct.Struct("<I"), struct.Struct("<xIB")
_LONGEST_NAME = 1000
_RENAMED = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_STORAGE_LINE = re.compile(r"\('storage', <class '([\w.]+)'>, '(\w+)', '[^']*', (\d+)(?:, None)?\)")

_NUMBER = rb"(?:K.|M..|J....)"
_SIZES = rb"(%b\x85|%b{2}\x86|%b{3}\x87|\(%b{4,8}t)" % ((_NUMBER,) * 4)
_KEY = b"|".join(rb"\x%02x\0\0\0\d{%d}" % (digits, digits) for digits in range(1, 9))
# `h` gets from the memo, and `r` puts there.
_USUAL_TENSOR = re.compile(
    rb"h(.)\(\(h(.)h(.)X(%b)r(....)h(.)(%b)tr(....)Q" % (_KEY, _NUMBER)
    + rb"(%b)%br(....)%br(....)([\x88\x89])h(.)\)Rr(....)tr(....)Rr(....)" % (_NUMBER, _SIZES, _SIZES),
    re.DOTALL,
)
_VALUE_GROUPS, _PLACE_GROUPS = (1, 2, 3, 4, 6, 7, 9, 10, 12, 14, 15), (5, 8, 11, 13, 16, 17, 18)
_PLACES = struct.Struct("<7I")

_CONSTANTS = {
    ord(pickle.NONE): None,
    ord(pickle.NEWTRUE): True,
    ord(pickle.NEWFALSE): False,
    ord(pickle.EMPTY_TUPLE): (),
}
_NUMBERS = {
    ord(pickle.BININT2): struct.Struct("<H"),
    ord(pickle.BININT): struct.Struct("<i"),
    ord(pickle.BINFLOAT): struct.Struct(">d"),
}
_SKIPPED = {ord(pickle.PROTO): 1, ord(pickle.FRAME): 8}
# The width of the length that comes first, and what to make of the bytes.
_SIZED: dict[int, tuple[int, Callable[[bytes], Any]]] = {
    ord(pickle.SHORT_BINUNICODE): (1, _unicode),
    ord(pickle.BINUNICODE8): (8, _unicode),
    ord(pickle.SHORT_BINSTRING): (1, text_or_bytes),  # Python 2 had one type for text and data.
    ord(pickle.BINSTRING): (4, text_or_bytes),
    ord(pickle.SHORT_BINBYTES): (1, bytes),
    ord(pickle.BINBYTES): (4, bytes),
    ord(pickle.BINBYTES8): (8, bytes),
    ord(pickle.BYTEARRAY8): (8, bytes),
    ord(pickle.LONG1): (1, _integer),
    ord(pickle.LONG4): (4, _integer),
}
_LINES: dict[int, Callable[[bytes], Any]] = {
    ord(pickle.INT): lambda line: line == b"01" if line in (b"00", b"01") else int(line),
    ord(pickle.LONG): lambda line: int(line.removesuffix(b"L")),
    ord(pickle.FLOAT): float,
    ord(pickle.UNICODE): lambda line: line.decode("raw-unicode-escape"),
    ord(pickle.STRING): lambda line: text_or_bytes(line[1:-1].decode("unicode-escape").encode("latin-1")),
    ord(pickle.PERSID): _persistent_line,
}
_ON_TOP: dict[int, Callable[[list[Any]], None]] = {
    ord(pickle.TUPLE1): lambda stack: stack.append((stack.pop(),)),
    ord(pickle.TUPLE3): lambda stack: stack.append(tuple(_top(stack, 3))),
    ord(pickle.EMPTY_LIST): lambda stack: stack.append([]),
    ord(pickle.EMPTY_DICT): lambda stack: stack.append(Pairs()),
    ord(pickle.EMPTY_SET): lambda stack: stack.append(Members()),
    ord(pickle.DUP): lambda stack: stack.append(stack[-1]),
    ord(pickle.APPEND): lambda stack: _append(stack[-2], [stack.pop()]),
    ord(pickle.SETITEM): lambda stack: _set_items(stack[-3], _top(stack, 2)),
    ord(pickle.BUILD): lambda stack: _build(stack[-2], stack.pop()),
    ord(pickle.NEWOBJ_EX): lambda stack: stack.append(_with_keywords(*_top(stack, 3))),
}
# Each is given the stack below the mark, and what was above it.
_SINCE_MARK: dict[int, Callable[[list[Any], list[Any]], None]] = {
    ord(pickle.SETITEMS): lambda stack, items: _set_items(stack[-1], items),
    ord(pickle.APPENDS): lambda stack, items: _append(stack[-1], items),
    ord(pickle.ADDITEMS): lambda stack, items: _append(stack[-1], items),
    ord(pickle.LIST): lambda stack, items: stack.append(items),
    ord(pickle.DICT): lambda stack, items: stack.append(_filled(items)),
    ord(pickle.FROZENSET): lambda stack, items: stack.append(Members(items)),
    ord(pickle.OBJ): lambda stack, items: stack.append(Call(items[0], tuple(items[1:]))),
    ord(pickle.POP_MARK): lambda stack, items: None,
}
