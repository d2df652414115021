"""Small tokenizers whose decoding of a token depends on its neighbours."""

from tests.support import optional

tokenizers = optional("tokenizers")
decoders, models, pre_tokenizers = tokenizers.decoders, tokenizers.models, tokenizers.pre_tokenizers

SPECIAL = ["<unk>", "<s>", "</s>"]
_PIECES = ["▁", *"abimnst.,'?<>/", "▁a", "▁b", "▁.", "▁,", "▁'", "▁n", "▁t"]


def byte_fallback():
    """As Llama's. Its end token also takes the spaces after it, as Phi-3's does."""
    tokens = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *_PIECES]
    merges = [tuple(piece) for piece in _PIECES if len(piece) == 2]
    backend = tokenizers.Tokenizer(
        models.BPE({t: n for n, t in enumerate(tokens)}, merges, byte_fallback=True)
    )
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)
    backend.decoder = decoders.Sequence(list(steps))
    backend.add_special_tokens([*SPECIAL[:2], tokenizers.AddedToken("</s>", rstrip=True, normalized=False)])
    return backend


def unigram():
    """As T5's."""
    backend = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in SPECIAL + _PIECES], 0))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.add_special_tokens(SPECIAL)
    return backend


def pieces_of(detokenizer, tokens):
    return list(filter(None, [*map(detokenizer.add, tokens), detokenizer.finish()]))
