"""A binary file that was read and written as text, by an editor, a script or a shell's redirection."""

import re

from fbmodel.errors import CorruptFileError
from fbmodel.formats.codec import Fault
from fbmodel.storage import InputFile

_SAMPLE_BYTES = 4096
# What a byte above 127 becomes: the replacement character, or itself as a letter of Latin-1.
_WIDENED = re.compile(rb"\xef\xbf\xbd|[\xc2\xc3][\x80-\xbf]")
_CONTROL = re.compile(rb"[\x01-\x08\x0e-\x1f]")
_AS_UTF16 = tuple(b"\xff\xfe" + magic.encode("utf-16-le") for magic in ("GGUF", "PK\3\4"))
_FAULT = Fault(
    CorruptFileError,
    "this binary file was re-encoded as text, which destroyed its data; copy it again in binary mode",
)


def reencoding_fault(source: InputFile) -> Fault | None:
    """For a faulty file. Half the bytes of weights are above 127, and they are never valid UTF-8."""
    if source.head.startswith(_AS_UTF16):
        return _FAULT
    if b"\0" not in source.head:
        return None
    tail = source.peek(max(source.size - _SAMPLE_BYTES, 0), _SAMPLE_BYTES)
    is_text = len(tail.decode(errors="ignore").encode()) >= len(tail) - 3
    # A vocabulary is valid UTF-8 too, but half of it is zeros.
    is_weights = len(_WIDENED.findall(tail)) > len(tail) / 8 and tail.count(0) < len(tail) / 3
    return _FAULT if is_text and is_weights and _CONTROL.search(tail) else None
