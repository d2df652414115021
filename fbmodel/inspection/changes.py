"""One difference, and how those of two mappings are found."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Change(NamedTuple):
    """Something that differs, as each model has it. None means that the model lacks it."""

    name: str
    first: str | None
    second: str | None


def changes_between(
    first: Mapping[str, T], second: Mapping[str, T], key: Callable[[T], object], show: Callable[[T], str]
) -> list[Change]:
    return [
        Change(name, *(show(side[name]) if name in side else None for side in (first, second)))
        for name in dict.fromkeys([*first, *second])
        if name not in first or name not in second or key(first[name]) != key(second[name])
    ]
