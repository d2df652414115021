"""Names, sizes and counts as text for people."""

from collections.abc import Iterable

_LISTED, _NAME_CHARACTERS = 8, 80
_BYTE_UNITS = ("B", "kB", "MB", "GB", "TB", "PB")
_COUNT_UNITS = ("", "K", "M", "B", "T")


def inert(text: str, most: int | None = None) -> str:
    """Spell out whatever a terminal would act on rather than show, and keep to `most` characters."""
    if most is not None and len(text) > most:
        text = text[: most - 3] + "..."
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def listed(names: Iterable[str]) -> str:
    """Such as "a, b and 3 more". Each is given once, and is `inert`."""
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - _LISTED:,} more" if len(distinct) > _LISTED else ""
    return ", ".join(inert(name, _NAME_CHARACTERS) for name in distinct[:_LISTED]) + more


def size(nbytes: int) -> str:
    """Such as "90.4 MB"."""
    return _scaled(nbytes, _BYTE_UNITS)


def amount(count: int) -> str:
    """Such as "22.7 M"."""
    return _scaled(count, _COUNT_UNITS)


def counted(count: int, noun: str) -> str:
    """Such as "1 tensor" or "1,024 tensors"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _scaled(number: float, units: tuple[str, ...]) -> str:
    step = 0
    while number >= 999.95 and step < len(units) - 1:
        number, step = number / 1000, step + 1
    return f"{number:,.{1 if step else 0}f} {units[step]}".rstrip()
