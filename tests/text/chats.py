"""The tiny generator with other tokenizers and templates, and a way to tell it what to wish for."""

import functools
import json

import fbmodel
from fbmodel.text import TextModel
from fbmodel.text.settings import Settings
from fbmodel.text.token_selector import TokenSelector
from tests.support import ROOT, optional

tokenizers = optional("tokenizers")
for package in ("onnxruntime", "jinja2", "llguidance"):
    optional(package)

CHAT = ROOT / "tests/golden/v1-built-chat.fbm"
MARKERS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<think>", "</think>", "<|python_tag|>"]
_WORDS = ['{"', '":', '",', '"}', " {", " ,", " .", " n't", ">\n", ">!", "true", "null", "}}", "  "]


def byte_level(markers=(), *, special=True):
    """Both have fewer tokens than the model, as where its vocabulary is padded."""
    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelled = [splitter.pre_tokenize_str(text)[0][0] for text in [*map(chr, range(128)), *_WORDS]]
    words = ["<pad>", "<s>", "</s>", *spelled, *splitter.pre_tokenize_str("é東")[0][0]]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({word: n for n, word in enumerate(words)}, []))
    backend.pre_tokenizer, backend.decoder = splitter, tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(words[:3])
    (backend.add_special_tokens if special else backend.add_tokens)(list(markers))
    return backend


def sentencepiece(markers=()):
    bytes_ = [f"<0x{byte:02X}>" for byte in [*range(128), *"é東".encode()]]
    words = ["<pad>", "<s>", "</s>", *bytes_, "▁", *(word.replace(" ", "▁") for word in _WORDS)]
    model = tokenizers.models.BPE({word: n for n, word in enumerate(words)}, [], byte_fallback=True)
    backend, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    backend.add_special_tokens([*words[:3], *markers])
    return backend


@functools.cache
def _decoder():
    return TextModel(CHAT, threads=1)._generator._decoder


def chat_with(backend, template=None, assets=(), **settings):
    model = fbmodel.load(CHAT).model
    model.metadata["text.max_length"] = 2000
    texts = {
        "tokenizer.json": backend.to_str(),
        "generation_config.json": json.dumps({"eos_token_id": 2} | settings),
        **({"chat_template.jinja": template} if template else {}),
        **dict(assets),
    }
    for name, text in texts.items():
        model.assets[name] = text.encode()
    return TextModel._compiled_by(Settings(model, "chat"), lambda method: _decoder())


def wish(monkeypatch, chat, *parts):
    """The model will want these tokens and texts, and then to end. One that it may not write is lost."""
    backend, adjust = chat._tokenizer.backend, TokenSelector.adjust
    adjust = getattr(adjust, "original", adjust)
    tokens = []
    for part in parts:
        after = len(backend.encode("\n").ids)
        tokens += [part] if isinstance(part, int) else backend.encode("\n" + part).ids[after:]

    def wishing(selector, logits, row):
        made = len(row) - selector.start
        logits[tokens[made] if made < len(tokens) else 2] += 1000
        adjust(selector, logits, row)

    wishing.original = adjust
    monkeypatch.setattr(TokenSelector, "adjust", wishing)


def brisk(chat):
    """Settings with which the random model soon closes what it opens."""
    closing = [n for n in range(259) if chat._generator.token_bytes(n)[:1] in (b'"', b"]", b"}", b",")]
    return {"temperature": 3, "top_k": 0, "sequence_bias": {(token,): 6.0 for token in [2, *closing]}}
