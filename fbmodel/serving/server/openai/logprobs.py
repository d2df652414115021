"""The log probabilities of tokens, as OpenAI's routes give them.

They are the model's own, from before any penalty, temperature or schema. Each token that `usage` counts has
an entry, also one that spells a stop string or a call.
"""

import codecs
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec

from fbmodel.text.token_selector import Logprobs

# JSON has no infinity, and OpenAI gives this in its place.
_IMPOSSIBLE = -9999.0


class Token(NamedTuple):
    """Its `spelling` may be a part of a character."""

    spelling: bytes
    logprob: float
    likeliest: Sequence["Token"] = ()

    @classmethod
    def of(cls, token: int, logprobs: Logprobs, token_bytes: Callable[[int], bytes]) -> "Token":
        others = [cls(token_bytes(n), max(value, _IMPOSSIBLE)) for n, value in logprobs.likeliest.items()]
        return cls(token_bytes(token), max(logprobs.chosen, _IMPOSSIBLE), others)

    @property
    def text(self) -> str:
        return self.spelling.decode(errors="backslashreplace")

    def encoded(self) -> msgspec.Raw:
        """For a chat or a response. As text it takes a tenth of the memory."""
        entry = self._entry() | {"top_logprobs": [other._entry() for other in self.likeliest]}
        return msgspec.Raw(msgspec.json.encode(entry))

    def _entry(self) -> dict[str, Any]:
        return {"token": self.text, "logprob": self.logprob, "bytes": list(self.spelling)}


class ChatLogprobs:
    """Those of one choice. `add` gives the bytes that a token takes, and `take` all since the last time."""

    def __init__(self) -> None:
        self._entries: list[msgspec.Raw] = []

    def add(self, token: Token) -> int:
        self._entries.append(entry := token.encoded())
        return len(entry)

    def take(self) -> dict[str, Any]:
        entries, self._entries = self._entries, []
        return {"content": entries, "refusal": None}


class TextLogprobs:
    """The same for a plain completion, whose offsets count characters from the start of its `prompt`."""

    def __init__(self, prompt: str) -> None:
        self._rows: list[tuple[str, float, msgspec.Raw, int]] = []
        self._offset, self._decoder = len(prompt), codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, token: Token) -> int:
        likeliest: dict[str, float] = {}
        for other in (*token.likeliest, token):
            likeliest.setdefault(other.text, other.logprob)
        row = token.text, token.logprob, msgspec.Raw(msgspec.json.encode(likeliest)), self._offset
        self._rows.append(row)
        self._offset += len(self._decoder.decode(token.spelling))
        return len(msgspec.json.encode(row))

    def take(self) -> dict[str, Any]:
        rows, self._rows = self._rows, []
        names = "tokens", "token_logprobs", "top_logprobs", "text_offset"
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}
