"""One difference, and how those of two mappings are found."""

import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Change(NamedTuple):
    """Something that differs, as each model has it. None means that the model lacks it."""

    name: str
    first: str | None
    second: str | None


def excerpts(change: Change, most: int) -> Change:
    """With each text cut to about `most` characters, from shortly before the two first differ."""
    first, second = change.first or "", change.second or ""
    pairs = zip(first, second, strict=False) if max(len(first), len(second)) > most else ()
    start = max(sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)) - most // 4, 0)
    cut = [
        text and "..." * (start > 0) + text[start : start + most] + "..." * (len(text) > start + most)
        for text in (change.first, change.second)
    ]
    return Change(change.name, *cut)


def changes_between(
    first: Mapping[str, T], second: Mapping[str, T], key: Callable[[T], object], show: Callable[[T], str]
) -> list[Change]:
    return [
        Change(name, *(show(side[name]) if name in side else None for side in (first, second)))
        for name in dict.fromkeys([*first, *second])
        if name not in first or name not in second or key(first[name]) != key(second[name])
    ]
