"""The tokenizer that a GGUF file describes, made to give llama.cpp's tokens.

transformers' converter leaves out how SmolLM splits digits, that Llama 3 takes known words whole, and
where a space is put first.
"""

import enum
import logging
from typing import Any, NamedTuple

import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from fbmodel.errors import ValidationError
from fbmodel.transformers.gguf_header import GgufHeader

_KEY, _SPACE = "tokenizer.ggml.", "▁"


class _Kind(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


class _Splitting(NamedTuple):
    """Each pattern in turn cuts a text further. With `whole_words`, a piece that is a token is not merged."""

    patterns: tuple[str, ...]
    whole_words: bool = False
    adds_bos: bool = False


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
# The models' own patterns. llama.cpp's for the last two differ on combining marks and non-ASCII capitals.
_LLAMA3, _QWEN2, _TEKKEN, _GPT4O = (
    (GGUF_PRE_TOKENIZER_SPLITS[name],) for name in ("llama-bpe", "qwen2", "tekken", "gpt-4o")
)
_CJK = r"[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "llama-bpe llama3 llama-v3 falcon3": _Splitting(_LLAMA3, whole_words=True, adds_bos=True),
        "tekken pixtral": _Splitting(_TEKKEN, whole_words=True, adds_bos=True),
        "qwen2 deepseek-r1-qwen megrez": _Splitting(_QWEN2),
        "smollm starcoder refact command-r minerva-7b": _Splitting((r"\p{N}", _GPT2)),
        "gpt-2 phi-2 mpt olmo": _Splitting((_GPT2,)),
        "dbrx smaug-bpe": _Splitting(_LLAMA3),
        "gpt-4o": _Splitting(_GPT4O),
        "deepseek-coder": _Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
        "default": _Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    }.items()
    for name in names.split()
}
# A file names one end token, and a chat model often ends its turn with another. Older files do not even
# mark those as control tokens.
_TURN_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|EOT|>", "<EOT>")
_TEXT_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<\uff5cend▁of▁sentence\uff5c>")
# In some vocabularies these are mere tags of HTML.
_CONTROL_ENDS = ("</s>", "<eos>")
# Chats in the forms of Gemma, Llama 3, and Mistral or Llama 2 were always learned with a bos token first.
_TURNS_AFTER_BOS = ("<start_of_turn>", "<|start_header_id|>", "[INST]")
_UNUSED_ROLES = "seperator cls mask prefix suffix middle fim_pre fim_suf fim_mid fim_pad fim_rep fim_sep"


class GgufVocabulary:
    """`ids` has those of "bos", "eos", "unk" and "pad" that there are."""

    def __init__(self, header: GgufHeader) -> None:
        self._header, self._tokens = header, header.items(f"{_KEY}tokens", str)
        if (model := header.text(f"{_KEY}model")) not in ("llama", "gpt2"):
            header.refuse(f"{_KEY}model", "llama, which is SentencePiece, or gpt2, which is byte-level")
        self._is_byte_level = model == "gpt2"
        self._numbers = {token or f"[EMPTY_{n}]": n for n, token in enumerate(self._tokens)}
        if len(self._numbers) < len(self._tokens):
            twice = next(token for n, token in enumerate(self._tokens) if self._numbers.get(token, n) != n)
            raise ValidationError(f"{header.name}: has the token {twice[:80]!r} twice in {_KEY}tokens")
        self._kinds = self._for_each_token("token_type", _Kind.NORMAL.value, int)
        usual = {} if self._is_byte_level else {"unk": 0, "bos": 1, "eos": 2}
        keys = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "eot": "eot", "eom": "eom"}
        ids = {role: self._id(key, usual.get(role)) for role, key in keys.items()}
        ends = [ids["eos"], ids.pop("eot"), ids.pop("eom"), *map(self._numbers.get, _TURN_ENDS + _TEXT_ENDS)]
        ends += header.items(f"{_KEY}eos_token_ids", int, default=[])
        ends += [n for n in map(self._numbers.get, _CONTROL_ENDS) if n and self._kinds[n] == _Kind.CONTROL]
        self.end_ids = [n for n in dict.fromkeys(ends) if n is not None and 0 <= n < len(self)]
        self.ids = {role: n for role, n in ids.items() if n is not None}
        for n in (*self.end_ids, ids["bos"]):
            if n is not None:
                self._kinds[n] = _Kind.CONTROL

    def __len__(self) -> int:
        return len(self._tokens)

    def tokenizer(self) -> Any:
        header = self._header
        backend, adds_bos = self._byte_level() if self._is_byte_level else self._sentencepiece()
        backend.add_tokens(self._matched_whole())
        before, after = self._added("bos", adds_bos), self._added("eos", False)
        backend.post_processor = processors.TemplateProcessing(
            [*before, "$A", *after],
            [*before, "$A", *after, *before, "$B", *after],
            [
                {"id": role, "ids": [self.ids[role]], "tokens": [self._tokens[self.ids[role]]]}
                for role in before + after
            ],
        )
        for key in ("add_sep_token", "add_padding_token", "add_unknown_token", "remove_extra_whitespaces"):
            header.expect(_KEY + key, False)
        header.ignore(*(f"{_KEY}{role}_token_id" for role in _UNUSED_ROLES.split()))
        header.ignore(
            *(_KEY + key for key in ("pre", "scores", "merges", "token_type_count", "clean_spaces"))
        )
        # transformers would match any token that has a role whole, and some files pad with a letter.
        roles = {
            f"{role}_token": self._tokens[n]
            for role, n in self.ids.items()
            if self._kinds[n] in (_Kind.CONTROL, _Kind.UNKNOWN)
        }
        return transformers.TokenizersBackend(
            tokenizer_object=backend,
            chat_template=self._template(adds_bos=bool(before)) or None,
            model_input_names=["input_ids", "attention_mask"],
            **roles,
        )

    def _template(self, *, adds_bos: bool) -> str:
        """Since llama.cpp adds the bos token to a chat too, some exporters cut it out of the template."""
        text = self._header.text
        template = text("tokenizer.chat_template", text("tokenizer.chat_template.default", ""))
        needs_bos = adds_bos and any(turn in template for turn in _TURNS_AFTER_BOS)
        if needs_bos and "bos_token" not in template and self._tokens[self.ids["bos"]] not in template:
            return "{{ bos_token }}" + template
        return template

    def _byte_level(self) -> tuple[Tokenizer, bool]:
        header = self._header
        if not (name := header.text(f"{_KEY}pre", "")):
            logging.getLogger("fbmodel").warning(
                "%s: is too old to say how it splits words (%spre). llama.cpp's default is used, which may "
                "not be what the model learned with; a newer file would answer better",
                header.name,
                _KEY,
            )
        if (splitting := _SPLITTINGS.get(name or "default")) is None:
            header.refuse(f"{_KEY}pre", ", ".join(_SPLITTINGS))
        # llama.cpp adds none to such a vocabulary, whatever the file says.
        header.ignore(f"{_KEY}add_space_prefix")
        merges = [tuple(merge.rsplit(" ", 1)) for merge in header.items(f"{_KEY}merges", str)]
        try:
            backend = Tokenizer(models.BPE(self._numbers, merges, ignore_merges=splitting.whole_words))
        except Exception as error:  # The library raises a bare Exception.
            raise ValidationError(f"{header.name}: its {_KEY}merges do not fit its tokens: {error}") from None
        if header.flag(f"{_KEY}normalizer.nfc", False):
            backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        backend.decoder = decoders.ByteLevel()
        return backend, splitting.adds_bos

    def _sentencepiece(self) -> tuple[Tokenizer, bool]:
        unknown = self._tokens[self.ids["unk"]] if "unk" in self.ids else None
        backend = Tokenizer(models.BPE(self._numbers, self._merges(), unk_token=unknown, byte_fallback=True))
        has_prefix = self._header.flag(f"{_KEY}add_space_prefix", True)
        # A normalizer, since it runs again after each special token, as llama.cpp puts a space there too.
        backend.normalizer = normalizers.Sequence(
            [*[normalizers.Prepend(_SPACE)] * has_prefix, normalizers.Replace(" ", _SPACE)]
        )
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", left=1)] * has_prefix])
        return backend, True

    def _merges(self) -> list[tuple[str, str]]:
        """SentencePiece joins the pair whose result scores best, and of equals the leftmost."""
        scores = self._for_each_token("scores", 0.0, float, int)
        mergeable = _Kind.NORMAL, _Kind.USER_DEFINED
        pieces = {token: scores[n] for token, n in self._numbers.items() if self._kinds[n] in mergeable}
        # No plain space is left in a text by then.
        pieces = {token: score for token, score in pieces.items() if " " not in token}
        if len(set(pieces.values())) == 1:
            # The converter had no scores. A vocabulary lists its tokens in the order of their merges.
            pieces = {token: -self._numbers[token] for token in pieces}
        lengths = sorted({*map(len, pieces)})
        pairs = [
            (token[:cut], token[cut:])
            for token in pieces
            for cut in lengths[: lengths.index(len(token))]
            if token[:cut] in pieces and token[cut:] in pieces
        ]
        # The leftmost has grown the longest.
        return sorted(pairs, key=lambda pair: (-pieces[pair[0] + pair[1]], -len(pair[0])))

    def _matched_whole(self) -> list[AddedToken]:
        # Only its name tells Phi-3, whose added tokens take the white space after them.
        name = self._header.text("general.name", "").lower()
        strips = "phi-3" in name or "phi3" in name
        return [
            AddedToken(
                token,
                special=kind != _Kind.USER_DEFINED,
                normalized=False,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, kind in zip(self._numbers, self._kinds, strict=True)
            if kind in (_Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED)
        ]

    def _added(self, role: str, usually: bool) -> list[str]:
        """The role, if every text gets its token."""
        if not self._header.flag(f"{_KEY}add_{role}_token", usually):
            return []
        if role not in self.ids:
            raise ValidationError(
                f"{self._header.name}: adds a token to each text, and lacks {_KEY}{role}_token_id"
            )
        return [role]

    def _id(self, role: str, usual: int | None) -> int | None:
        """Some files have -1 for none, as an unsigned number too."""
        key = f"{_KEY}{role}_token_id"
        number = self._header.count(key, least=-1) if key in self._header else usual
        return number if number is not None and 0 <= number < len(self) else None

    def _for_each_token(self, key: str, default: float, *kinds: type) -> list[Any]:
        if len(values := self._header.items(_KEY + key, *kinds, default=[default] * len(self))) < len(self):
            self._header.refuse(_KEY + key, "a number for each token")
        return values
