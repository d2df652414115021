"""The bytes that each token stands for."""

import json
import threading
from collections.abc import Sequence
from typing import Any

from fbmodel.errors import ValidationError, require
from fbmodel.text.detokenizer import BYTE_TOKEN
from fbmodel.text.tokenizing import Tokenizer, any_of

# A byte-level vocabulary writes these bytes as themselves, and the others as the characters from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_AS_LATIN = dict(enumerate(sorted({*range(256)} - {*_VISIBLE}), 0x100))
_BYTE_LEVEL = frozenset(map(chr, [*_VISIBLE, *_AS_LATIN]))
# With only these steps of decoding, a token's text does not depend on its neighbours, but for a first space.
_EXACT = {"ByteLevel", "ByteFallback", "Metaspace", "Replace", "Fuse", "Strip"}


class Vocabulary:
    """It can stand in for its tokenizer in a `Detokenizer`, and then gives the very text that a grammar saw.

    `markers` are the tokens that were added to it to give a text structure, by their text.
    """

    def __init__(self, tokenizer: Tokenizer, name: str) -> None:
        backend = tokenizer.backend
        self._backend, self._name, self.special = backend, name, tokenizer.special
        self.id_to_token, self.get_vocab_size = backend.id_to_token, backend.get_vocab_size
        decoder = json.loads(backend.decoder.__getstate__()) if backend.decoder else {"type": None}
        steps = decoder.get("decoders", [decoder])
        self._steps = {step["type"] for step in steps}
        self._replaced = [(s["replacement"], " ") for s in steps if s["type"] == "Metaspace"]
        self._replaced += [(s["pattern"].get("String"), s["content"]) for s in steps if "pattern" in s]
        self._is_exact = self._steps <= _EXACT and all(old for old, _ in self._replaced)
        self._drops_first_space = any(
            step.get("start") or step.get("prepend_scheme", "never") != "never" for step in steps
        )
        self.markers = {
            token.content: n
            for n, token in backend.get_added_tokens_decoder().items()
            if token.content.strip() and (token.special or token.content[0] in "<[")
        }
        self._marker = any_of(self.markers)
        self._lock, self._for_grammars = threading.Lock(), None

    def bytes_of(self, token: int) -> bytes:
        """Empty for a token that only the model has."""
        if (text := self.id_to_token(token)) is None or token in self.special:
            return str(self.special.get(token, "")).encode()
        if not self._is_exact:
            decode = self._backend.decode
            return str(decode([token, token])[len(decode([token])) :]).encode()
        if "ByteLevel" in self._steps and _BYTE_LEVEL.issuperset(text):
            return bytes(text.translate(_AS_LATIN), "latin-1")
        if "ByteFallback" in self._steps and (byte := BYTE_TOKEN.fullmatch(text)):
            return bytes.fromhex(byte[1])
        for old, new in self._replaced:
            text = text.replace(old, new)
        return str(text).encode()

    def decode(self, tokens: Sequence[int]) -> str:
        text = b"".join(map(self.bytes_of, tokens)).decode(errors="replace")
        return text.removeprefix(" ") if self._drops_first_space else text

    def parts(self, text: str) -> list[str]:
        """Every second one is a marker."""
        return self._marker.split(text)

    def for_grammars(self) -> Any:
        """llguidance's tokenizer, which is made once. Its end token is one more, which no model has."""
        if not self._is_exact:
            raise ValidationError(
                f"{self._name}: its tokenizer cannot spell a text exactly, so it can follow no schema and "
                "call no tool"
            )
        with self._lock:
            if self._for_grammars is None:
                library = require("llguidance", "text")
                # To list the tokens instead would hold the interpreter's lock for long. Ids may have gaps.
                count = max(self.get_vocab_size() - 1, *self.markers.values(), *self.special, 0) + 1
                tokens = _Tokens([*map(self.bytes_of, range(count)), b"end"], [*self.special, count])
                self._for_grammars = library.LLTokenizer(library.TokenizerWrapper(tokens))
            return self._for_grammars


class _Tokens:
    """What llguidance asks of a tokenizer."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], special: list[int]) -> None:
        self.tokens, self.special_token_ids, self.eos_token_id = tokens, special, special[-1]

    def __call__(self, text: str) -> list[int]:
        """Our grammars force no tokens, so it has no text to tokenize."""
        return []
