"""Turn tokens into pieces of text as they come: whole characters, and nothing from a stop string on."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

# Enough of the prompt for a tokenizer to tell whether the first new word takes a space.
_CONTEXT_TOKENS = 8
_BROKEN = "\ufffd"


def decoded(backend: Any, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """Text is held back while it ends inside a character. A stream that ends there drops that part."""
    from tokenizers.decoders import DecodeStream

    context = list(prompt[-_CONTEXT_TOKENS:])
    while backend.decode(context).endswith(_BROKEN):
        context.pop()
    stream, held = DecodeStream(context, skip_special_tokens=True), list[int]()
    for token in tokens:
        held.append(token)
        try:
            piece = stream.step(backend, token)
        except Exception:  # The library raises a bare Exception.
            # With SentencePiece, a byte that makes no character also spoils those that were given before it.
            piece, stream = backend.decode(held), DecodeStream([token], skip_special_tokens=True)
        if piece:
            held.clear()
            yield piece


def until(pieces: Iterable[str], stops: Sequence[str]) -> Generator[str, None, bool]:
    """Text that could be the start of a stop string waits until it is known not to be.

    Returns whether there was one.
    """
    held, found = "", list[int]()
    for piece in pieces:
        held += piece
        if found := [position for stop in stops if (position := held.find(stop)) >= 0]:
            held = held[: min(found)]
            break
        starts = (n for n in range(len(held)) if any(stop.startswith(held[n:]) for stop in stops))
        if safe := next(starts, len(held)):
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held
    return bool(found)
