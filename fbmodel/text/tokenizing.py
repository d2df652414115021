"""Text to token ids, within a model's length limit."""

import codecs
import functools
import hashlib
import re
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from fbmodel.errors import ValidationError, require
from fbmodel.text.settings import TOKENIZER, Settings

if TYPE_CHECKING:
    from tokenizers import Encoding

Text = str | tuple[str, str]

# Hardly a text has this many characters to a token. One that does is merely tokenized twice.
_CHARACTERS_PER_TOKEN = 32
# Some tokenizers give one token for a word of any length, and take a second for each megabyte of it.
_MOST_CHARACTERS_PER_TOKEN, _ALWAYS_READ = 512, 1 << 17
_SHORT_CHARACTERS = 4096
# A character can be four tokens, and a token takes hundreds of bytes while it is made.
_COUNTED_AT_ONCE = 1 << 15
# So many characters after a cut, a text has the tokens that it would have without the cut.
_OVERLAP = 512


class _Shared:
    """One of the library's tokenizers, for all models with its text and settings. It is never changed."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend


_backends: "weakref.WeakValueDictionary[object, _Shared]" = weakref.WeakValueDictionary()


class Tokenizer:
    """Safe to use from many threads. With `truncates`, an over-long text is cut, and otherwise refused.

    `most` is a limit in place of the model's.
    """

    def __init__(self, settings: Settings, *, truncates: bool, most: int | None = None) -> None:
        self._settings, self._most, self._truncates = settings, most or settings.max_length, truncates
        self._held: list[_Shared] = []
        self.keeps_the_end = settings.get("text.truncation_side", str, "") == "left"
        self._side = "left" if self.keeps_the_end else "right"
        self.backend = self._backend(cut_at=self._most if truncates else None)

    def batch(self, texts: Sequence[Text], *, add_special_tokens: bool = True) -> list["Encoding"]:
        long = {
            n: self._long_pair(*text, add_special_tokens)
            for n, text in enumerate(texts)
            if isinstance(text, tuple) and min(map(len, text)) > self._most // 2 and self._truncates
        }
        others = [self.shortened(text) for n, text in enumerate(texts) if n not in long]
        encodings = iter(_encoded(self.backend, others, add_special_tokens))
        return [long[n] if n in long else next(encodings) for n in range(len(texts))]

    def cuts(self, text: Text, kept: int, *, add_special_tokens: bool = True) -> bool:
        """Whether `batch`, which gave `kept` tokens for it, left a part of it out."""
        if self.shortened(text) != text:
            return True
        return kept >= self._most and len(self.whole(text, add_special_tokens=add_special_tokens)) > kept

    def shortened(self, text: Text) -> Text:
        """Without the far end of a huge text, which would be cut in any case."""
        if isinstance(text, tuple):
            return self._shortened(text[0]), self._shortened(text[1])
        return self._shortened(text)

    def whole(self, text: Text, *, add_special_tokens: bool) -> list[int]:
        """However many tokens it has, so it is not for a huge text."""
        return list(_encoded(self._uncut_backend, [text], add_special_tokens)[0].ids)

    def prompt(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return list(_encoded(self.backend, [self._shortened(text)], add_special_tokens)[0].ids)

    @functools.cached_property
    def special(self) -> dict[int, str]:
        """The special tokens by id."""
        return {n: t.content for n, t in self.backend.get_added_tokens_decoder().items() if t.special}

    def _shortened(self, text: str) -> str:
        """Enough of a huge text to be well over the limit, so that the rest is never tokenized."""
        step, tokens = min(_CHARACTERS_PER_TOKEN * self._most, _COUNTED_AT_ONCE), 0
        for size in range(step, len(text), step):
            kept = slice(-size, None) if self.keeps_the_end else slice(size)
            new = slice(-size, step - size or None) if self.keeps_the_end else slice(size - step, size)
            [encoding] = _encoded(self.backend, [checked_text(text[new])], False)
            tokens += len(encoding) + sum(map(len, encoding.overflowing))
            if tokens > 2 * self._most:
                return text[kept]
            if size >= max(_MOST_CHARACTERS_PER_TOKEN * self._most, _ALWAYS_READ):
                if self._truncates:
                    return text[kept]
                raise ValidationError(f"the prompt has {len(text):,} characters, and hardly a token in them")
        return checked_text(text)

    def _long_pair(self, first: str, second: str, add_special_tokens: bool) -> "Encoding":
        """Cut by the library's rule. Left to itself, it keeps every pair of the chunks that it cuts off."""
        parts = [_encoded(self.backend, [self._shortened(text)], False)[0] for text in (first, second)]
        room = max(self._most - add_special_tokens * self.backend.num_special_tokens_to_add(True), 0)
        # Two long texts share the room, and an odd token goes to the one that has more in all.
        is_open = room % 2 and min(map(len, parts)) >= self._most
        first_has_more = self._has_more_tokens(first, second) if is_open else len(parts[0]) > len(parts[1])
        longer, shorter = parts if first_has_more else reversed(parts)
        shorter.truncate(room // 2, direction=self._side)
        longer.truncate(room - len(shorter), direction=self._side)
        return self.backend.post_process(*parts, add_special_tokens=add_special_tokens)

    def _has_more_tokens(self, first: str, second: str) -> bool:
        """It reads little more of either than the shorter has."""
        counts, totals = (self._counts_by_chunk(first), self._counts_by_chunk(second)), [0, 0]
        while first != second:
            behind = 0 if totals[0] <= totals[1] else 1
            if (count := next(counts[behind], None)) is None:
                return behind == 1
            totals[behind] += count
        return False

    def _counts_by_chunk(self, text: str) -> Iterator[int]:
        """What a cut does to the tokens around it is counted in two chunks, once with each sign."""
        for start in range(0, len(text), _COUNTED_AT_ONCE):
            chunk = checked_text(text[start : start + _COUNTED_AT_ONCE + _OVERLAP])
            whole, overlap = (
                self.whole(t, add_special_tokens=False) for t in (chunk, chunk[_COUNTED_AT_ONCE:])
            )
            yield len(whole) - len(overlap)

    @functools.cached_property
    def _uncut_backend(self) -> Any:
        return self._backend()

    def _backend(self, *, cut_at: int | None = None) -> Any:
        stored = self._settings.model.assets.get(TOKENIZER, b"")
        # A stranger's file could forge a quicker hash, and so give another model its tokenizer.
        key = hashlib.sha256(stored).digest(), cut_at and (cut_at, self._side)
        if (shared := _backends.get(key)) is None:
            backend = self._new_backend(bytes(stored))
            if cut_at:
                backend.enable_truncation(cut_at, direction=self._side)
            # Another thread may have made one meanwhile.
            shared = _backends.setdefault(key, _Shared(backend))
        self._held.append(shared)
        return shared.backend

    def _new_backend(self, stored: bytes) -> Any:
        library = require("tokenizers", "text")
        try:
            backend = library.Tokenizer.from_buffer(stored.removeprefix(codecs.BOM_UTF8))
        except Exception as error:  # The library raises a bare Exception.
            problem = "is missing" if self._settings.text(TOKENIZER) is None else f"is no tokenizer ({error})"
            raise ValidationError(f"{self._settings.name}: the asset {TOKENIZER!r} {problem}") from None
        backend.no_padding()
        backend.no_truncation()
        return backend


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Finds them in a text, as its one group. Of two at one place, it takes the longer."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")


def _encoded(backend: Any, texts: Sequence[Any], add_special_tokens: bool = True) -> list["Encoding"]:
    """For one short text the library's thread pool costs more than it saves. But only that frees the GIL."""
    if len(texts) == 1:
        parts = texts[0] if isinstance(texts[0], tuple) else texts
        if sum(map(len, parts)) <= _SHORT_CHARACTERS:
            return [backend.encode(*parts, add_special_tokens=add_special_tokens)]
    return list(backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens))


def checked_text(text: str, offset: int = 0) -> str:
    """`offset` is where it begins in the user's text."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValidationError(
                f"a text is not valid Unicode at character {offset + error.start:,}"
            ) from None
    return text
