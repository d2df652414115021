"""The start of a text file, however an editor saved it."""

import codecs

# UTF-32's little-endian mark begins with UTF-16's.
_WIDE_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_MARKS = (codecs.BOM_UTF8, *(mark for marks in _WIDE_ENCODINGS.values() for mark in marks))


def as_utf8(text: bytes) -> bytes:
    if not text.startswith(_MARKS):
        return text
    for encoding, marks in _WIDE_ENCODINGS.items():
        if text.startswith(marks):
            return text.decode(encoding, "replace").encode()
    return text.removeprefix(codecs.BOM_UTF8)
