"""The user's texts, from strings and files, in windows that a model can take. None is ever held whole."""

import io
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from fbmodel.errors import ValidationError
from fbmodel.text.tokenizing import Tokenizer, checked_text

T = TypeVar("T")
Item = str | os.PathLike[str]
Texts = Item | Iterable[Item]

_CHUNK_CHARACTERS = 1 << 14
# Nearly always enough to fill a window. If not, the window is merely shorter.
_CHARACTERS_PER_TOKEN = 12


def as_items(texts: Any) -> Iterable[Item]:
    """A list is checked at once, and so are its files, since the work on it may be long."""
    if isinstance(texts, str | os.PathLike):
        texts = [texts]
    if isinstance(texts, bytes | Mapping) or not isinstance(texts, Iterable):
        raise ValidationError(f"texts must be strings or paths, not {type(texts).__name__}")
    items = map(_checked, texts)
    return list(items) if isinstance(texts, list | tuple) else items


def _checked(item: Any) -> Item:
    if not isinstance(item, str | os.PathLike):
        raise ValidationError(f"texts must be strings or paths, not {type(item).__name__}")
    # A pipe can be read only once.
    is_file = not isinstance(item, str) and (os.path.isfile(item) or not os.path.exists(item))
    if is_file and not sum(not chunk.isspace() for chunk in _chunks(item)):
        raise ValidationError(f"{os.fspath(item)}: has no text in it")
    return item


def _chunks(item: Item) -> Iterator[str]:
    """Those of a file end where its lines do, or sooner."""
    if isinstance(item, str):
        yield from (item[at : at + _CHUNK_CHARACTERS] for at in range(0, len(item), _CHUNK_CHARACTERS))
        return
    with open(item, "rb") as file, io.TextIOWrapper(file, json.detect_encoding(file.peek(4))) as text:
        try:
            while chunk := text.readline(_CHUNK_CHARACTERS):
                if "\0" in chunk:
                    raise UnicodeError
                yield chunk
        except UnicodeError:
            raise ValidationError(f"{os.fspath(item)}: is not Unicode text; save it as UTF-8") from None


def _lines(chunks: Iterator[str]) -> Iterator[Iterator[str]]:
    """Each must be used up before the next is taken."""

    def line(chunk: str) -> Iterator[str]:
        while chunk and not chunk.endswith("\n"):
            yield chunk
            chunk = next(chunks, "")
        yield chunk.removesuffix("\n")

    return map(line, chunks)


def windows(items: Iterable[Item], tokenizer: Tokenizer, most: int, *, by_line: bool) -> Iterator[str]:
    """Texts of at most `most` tokens, the special ones included, which together cover all that is not blank.

    With `by_line`, each line of a file is a text of its own. `tokenizer` must not truncate.
    """
    room, is_empty = max(most - tokenizer.backend.num_special_tokens_to_add(False), 1), True
    for item in items:
        chunks = _chunks(item)
        for text in _lines(chunks) if by_line and not isinstance(item, str) else [chunks]:
            for window in filter(str.strip, _cut(text, tokenizer, room)):
                is_empty = False
                yield window
    if is_empty:
        raise ValidationError("the texts are empty; give some, or none for the default")


def _cut(chunks: Iterator[str], tokenizer: Tokenizer, room: int) -> Iterator[str]:
    rest, done, enough = "", 0, room * _CHARACTERS_PER_TOKEN
    while True:
        while len(rest) < enough and (chunk := next(chunks, None)) is not None:
            rest += chunk
        if not rest:
            return
        head = checked_text(rest[:enough], done)
        offsets = tokenizer.backend.encode(head, add_special_tokens=False).offsets
        # From the end of a token, since the start of the next may leave out its space.
        end = max(min(offsets[room - 1][1], offsets[room][0]), 1) if len(offsets) > room else len(head)
        yield rest[:end]
        rest, done = rest[end:], done + end


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while batch := list(itertools.islice(rest, size)):
        yield batch
