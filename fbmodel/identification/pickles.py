"""Pickles, recognised by stepping over their opcodes. Nothing is ever built from them."""

import pickletools
import re

from fbmodel.formats.codec import Finding
from fbmodel.storage import InputFile

_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_CONVINCING_OPCODES = 32
_USUAL_LINE_BYTES = 256
_MAX_LINE_BYTES = 1 << 20
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_LINES = {
    "decimalnl_short": re.compile(rb"-?\d+\n"),
    "decimalnl_long": re.compile(rb"-?\d+L?\n"),
    "floatnl": re.compile(rb"-?(?:[\d.e+-]+|inf|nan)\n"),
    "stringnl": re.compile(rb"""(['"]).*\1\n"""),
    "stringnl_noescape_pair": re.compile(rb"[\w.]+\n[\w.]+\n"),
}
_ANY_LINE = re.compile(rb".*\n")


def probe(source: InputFile) -> Finding | None:
    head = source.head
    if head[0] == 0x80 and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        return Finding("pickle", version=str(head[1])) if _protocol(source) is not None else None
    # Protocols 0 and 1 have no header, and prose can pass for a few of their opcodes.
    protocol = _protocol(source)
    if protocol in (0, 1) and source.peek(source.size - 1, 1) == b".":
        return Finding("pickle", version=str(protocol))
    return None


def _protocol(source: InputFile) -> int | None:
    """The newest protocol among the first opcodes, or None if they are not a program that could run."""
    position = protocol = 0
    # The number of objects on the stack above each mark.
    depths = [0]
    seen = set()
    for step in range(_CONVINCING_OPCODES):
        opcode = _OPCODES.get(source.peek(position, 1))
        if opcode is None or not _apply(opcode, depths):
            return None
        if opcode.name == "STOP":
            whole = protocol >= 2 or (step > 1 and position + 1 == source.size)
            return protocol if whole and depths == [0] else None
        length = _argument_bytes(source, position + 1, opcode.arg)
        if length is None:
            return None
        position += 1 + length
        seen.add(opcode.name)
        protocol = max(protocol, opcode.proto)
    # A text that repeats one letter is a valid program too.
    return protocol if len(seen) > 1 else None


def _apply(opcode: pickletools.OpcodeInfo, depths: list[int]) -> bool:
    """Change `depths` as the opcode would change the stack. False if the stack lacks its operands."""
    taken = len(opcode.stack_before)
    if pickletools.markobject in opcode.stack_before:
        if len(depths) == 1:
            return False
        depths.pop()
        taken = opcode.stack_before.index(pickletools.markobject)
    if depths[-1] < taken:
        return False
    if opcode.name == "MARK":
        depths.append(0)
    else:
        depths[-1] += len(opcode.stack_after) - taken
    return True


def _argument_bytes(
    source: InputFile, start: int, argument: pickletools.ArgumentDescriptor | None
) -> int | None:
    if argument is None:
        return 0
    if argument.n == pickletools.UP_TO_NEWLINE:
        text = source.peek(start, _USUAL_LINE_BYTES)
        if b"\n" not in text:
            text = source.peek(start, _MAX_LINE_BYTES)
        line = _LINES.get(argument.name, _ANY_LINE).match(text)
        return line.end() if line else None
    if width := _LENGTH_BYTES.get(argument.n):
        return width + int.from_bytes(source.peek(start, width), "little")
    return argument.n
