"""Names, sizes and counts as text for people."""

import re
from collections.abc import Callable, Iterable, Sequence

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


def first_few(items: Sequence[str], most: int = _LISTED, show: Callable[[str], str] = str) -> str:
    """Such as "a, b and 3 more"."""
    return ", ".join(map(show, items[:most])) + f" and {len(items) - most:,} more" * (len(items) > most)


def listed(names: Iterable[str]) -> str:
    """The `first_few`. Each is given once, and is `inert`."""
    return first_few(list(dict.fromkeys(names)), show=lambda name: inert(name, _NAME_CHARACTERS))


def size(nbytes: int) -> str:
    """Such as "90.4 MB"."""
    return _scaled(nbytes, _BYTE_UNITS)


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.strip(), re.IGNORECASE)
    if not match:
        raise ValueError(f"{text!r} is not a size; write it like 500MB or 8GiB")
    number, prefix, binary = match.groups()
    power = " kmgt".index((prefix or " ").lower())
    return int(float(number) * (1024 if binary else 1000) ** power)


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
