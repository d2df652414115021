"""A GGUF file's metadata, checked as it is read. What could bear on the answer may not stay unread."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from fbmodel.errors import UnsupportedFormatError, ValidationError
from fbmodel.wording import inert, listed

_SHOWN_CHARACTERS = 60


class GgufHeader:
    """A key that starts with "." is under the architecture's name. One that has no default is required."""

    def __init__(self, name: str, metadata: Mapping[str, Any]) -> None:
        self.name, self._metadata, self._unread = name, metadata, set(metadata)
        self.architecture = self.text("general.architecture")

    def __contains__(self, key: str) -> bool:
        return self._full(key) in self._metadata

    def get(self, key: str, default: Any = None) -> Any:
        """Numbers as Python's, and arrays as lists."""
        self._unread.discard(key := self._full(key))
        if (value := self._metadata.get(key, default)) is None:
            raise ValidationError(
                f"{self.name}: lacks the metadata {inert(key)}, without which it cannot run"
            )
        if isinstance(value, np.floating):
            return float(str(value))  # The decimal number that was rounded to it.
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else value

    def text(self, key: str, default: str | None = None) -> str:
        return value if isinstance(value := self.get(key, default), str) else self.refuse(key, "text")

    def flag(self, key: str, default: bool) -> bool:
        return value if isinstance(value := self.get(key, default), bool) else self.refuse(key, "a bool")

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        if type(value := self.get(key, default)) is not int or not least <= value < 1 << 32:
            self.refuse(key, f"one whole number from {least}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        if type(value := self.get(key, default)) not in (int, float) or not 0 <= value < math.inf:
            self.refuse(key, "a number from 0")
        return float(value)

    def items(self, key: str, *kinds: type, default: list[Any] | None = None) -> list[Any]:
        if not isinstance(values := self.get(key, default), list) or not {*map(type, values)} <= {*kinds}:
            self.refuse(key, f"a list of {kinds[0].__name__}")
        return values

    def expect(self, key: str, neutral: Any) -> None:
        """For a key that cannot be followed, and that changes nothing if it has this value."""
        if self.get(key, neutral) != neutral:
            self.refuse(key, repr(neutral))

    def ignore(self, *keys: str) -> None:
        self._unread -= {*map(self._full, keys)}

    def refuse(self, key: str, followed: str) -> NoReturn:
        value = inert(repr(self.get(key, "")), _SHOWN_CHARACTERS)
        raise UnsupportedFormatError(
            f"{self.name}: its metadata {inert(self._full(key))} is {value}, and a build can follow only "
            f"{followed}; build from the checkpoint that it was made from"
        )

    def refuse_unread(self) -> None:
        """Other keys say who made the file, and how. Those of prism rotate the inputs of its matrices."""
        bearing = self._full("."), "tokenizer.ggml.", "prism."
        if keys := sorted(key for key in self._unread if key.startswith(bearing)):
            raise UnsupportedFormatError(
                f"{self.name}: has the metadata {listed(keys)}, which may change its answers and which a "
                "build cannot follow; build from the checkpoint that it was made from"
            )

    def _full(self, key: str) -> str:
        return self.architecture + key if key.startswith(".") else key
