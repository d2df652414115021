"""Tiny random GGUF files, written by llama.cpp's own package, and what llama.cpp makes of them."""

import json
import subprocess
from pathlib import Path

import numpy as np

from tests.support import optional, program, unavailable

gguf, tokenizers = optional("gguf"), optional("tokenizers")
TYPES = gguf.GGMLQuantizationType

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PROSE = "The harbour's boats came in at 1234567, and they've sold the fish:\n\n    12 x 345 = 4140.  "
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6
# Where a block has its half-precision scales. The package cannot quantize to these, but any other bits do.
_SCALES_AT = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}


def _learned(pre_tokenizer, texts, alphabet=()):
    """Tokens and merges that run across words and digits, so that it shows where a text is split."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    options = {"max_token_length": 6, "initial_alphabet": list(alphabet), "show_progress": False}
    backend.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(vocab_size=1000, **options))
    model = json.loads(backend.to_str())["model"]
    return list(model["vocab"]), [" ".join(pair) for pair in model["merges"]]


def byte_level(texts=(PROSE,), **keys):
    kind = tokenizers.pre_tokenizers.ByteLevel
    tokens, merges = _learned(kind(add_prefix_space=False, use_regex=False), texts, kind.alphabet())
    # No merge makes the first.
    added = {"Ġzebra": NORMAL, "<s>": CONTROL, "<|endoftext|>": CONTROL}
    ids = {"bos_token_id": len(tokens) + 1, "eos_token_id": len(tokens) + 2}
    own = {"model": "gpt2", "pre": "gpt-2", "merges": merges, **ids}
    return _vocabulary(dict.fromkeys(tokens, NORMAL) | added, own | keys)


def sentencepiece(texts=(PROSE,), added=None, **keys):
    tokens, _ = _learned(tokenizers.pre_tokenizers.Metaspace(split=False), texts)
    kinds = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL} | {f"<0x{n:02X}>": BYTE for n in range(256)}
    kinds |= dict.fromkeys(tokens, NORMAL) | (added or {})
    own = {"model": "llama", "bos_token_id": 1, "eos_token_id": 2, "unknown_token_id": 0}
    return _vocabulary(kinds, own | {"scores": [-float(n) for n in range(len(kinds) + 3)]} | keys)


def _vocabulary(kinds, keys):
    kinds = kinds | {"<|im_start|>": CONTROL, "<|im_end|>": CONTROL, "<think>": USER_DEFINED}
    keys = {"tokens": list(kinds), "token_type": list(kinds.values())} | keys
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _shapes(architecture, width, inner, head, layers, tokens):
    queries, keys = 4 * head, (4 if architecture == "gpt2" else 2) * head
    layer = {"attn_norm": (width,), "ffn_norm": (width,), "attn_output": (width, queries)}
    layer |= {"ffn_up": (inner, width), "ffn_down": (width, inner)}
    if architecture in ("phi3", "gpt2"):
        layer["attn_qkv"] = queries + 2 * keys, width
    else:
        layer |= {"attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width)}
        layer["ffn_gate"] = inner, width
    if architecture == "phi3":
        layer["ffn_up"] = 2 * inner, width
    if architecture in ("qwen3", "gemma3"):
        layer |= {"attn_q_norm": (head,), "attn_k_norm": (head,)}
    if architecture in ("gemma2", "gemma3"):
        layer |= {"post_attention_norm": (width,), "post_ffw_norm": (width,)}
    shapes = {f"blk.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    return {"token_embd": (tokens, width), "output_norm": (width,)} | shapes


def write_gguf(
    path,
    architecture,
    keys=(),
    *,
    vocabulary=None,
    tensors=(),
    biased=(),
    types=("F32",),
    width=32,
    inner=None,
    head=None,
    layers=2,
    tied=False,
    **options,
):
    """A key that starts with "." is the architecture's. None leaves a key or a tensor out.

    The matrices take the `types` in turn, and the tensors whose names end as in `biased` get a bias.
    """
    is_gpt2, is_gemma = architecture == "gpt2", architecture.startswith("gemma")
    inner, length = (4 * width, 1024) if is_gpt2 else (inner or width, 64)
    metadata = {
        ".block_count": layers,
        ".context_length": length,
        ".embedding_length": width,
        ".feed_forward_length": inner,
        ".attention.head_count": 4,
        ".attention.head_count_kv": None if is_gpt2 else 2,
        ".attention.key_length": head,
        ".attention.value_length": head,
        ".attention.layer_norm_epsilon" if is_gpt2 else ".attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.chat_template": TEMPLATE,
    }
    metadata |= (vocabulary or sentencepiece()) | dict(keys)
    shapes = _shapes(
        architecture, width, inner, head or width // 4, layers, len(metadata["tokenizer.ggml.tokens"])
    )
    shapes |= {} if tied or is_gemma else {"output": shapes["token_embd"]}
    shapes |= {"position_embd": (length, width)} if is_gpt2 else {}
    random, stored, matrices = np.random.default_rng(0), {}, 0
    for name, shape in shapes.items():
        if len(shape) == 1:
            stored[f"{name}.weight"] = random.normal(1, 0.3, shape).astype("f4"), None
        else:
            # A large table that is also the head would only ever give the last token again.
            spread = (0.5 if name == "token_embd" and is_gemma else 1.5) / width**0.5
            stored[f"{name}.weight"] = _encoded(random, shape, spread, types[matrices % len(types)])
            matrices += 1
        if name.endswith(biased) or (is_gpt2 and name.endswith(("norm", "qkv", "_output", "up", "down"))):
            stored[f"{name}.bias"] = random.normal(0, 0.1, shape[0]).astype("f4"), None
    stored |= {name: (array, None) for name, array in dict(tensors).items()}
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        if value is not None:
            is_count = type(value) is int
            kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(architecture + key if key.startswith(".") else key, value, kind)
    for name, (array, kind) in stored.items():
        if array is not None:
            writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _encoded(random, shape, spread, name):
    kind = TYPES[name]
    if name not in _SCALES_AT:
        return gguf.quantize(random.normal(0, spread, shape).astype("f4"), kind), kind
    numbers, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (shape[0] * shape[1] // numbers, size), "u1")

    def values(*scales):
        for place, scale in zip(_SCALES_AT[name], scales, strict=False):
            blocks[:, place : place + 2] = np.array([scale], "<f2").view("u1")
        return gguf.dequantize(blocks, kind)

    # The second scale is that of what is subtracted.
    centring = values(1, 0).mean() / -values(0, 1).mean() if len(_SCALES_AT[name]) > 1 else 0
    scale = spread / values(1, centring).std()
    values(scale, scale * centring)
    return blocks.reshape(shape[0], -1), kind


def _run(name, *arguments, **options):
    """Its programs lie together."""
    if not (path := Path(program("llama-completion")).resolve().with_name(name)).exists():
        unavailable(f"{name} is not installed")
    done = subprocess.run([path, *arguments], capture_output=True, timeout=120, **options)
    assert done.returncode == 0, done.stderr[-2000:].decode(errors="replace")
    return done.stdout


def llama_cpp_tokens(path, text):
    return json.loads(
        _run("llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape", input=text.encode())
    )


def llama_cpp_logits(path, text):
    """Of the token after the text."""
    folder = path.with_suffix(".logits")
    exact = "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1", "-c", "256", "-fit", "off", "--no-warmup"
    saving = "--save-logits", "--logits-output-dir", folder
    _run("llama-debug", "-m", path, "-p", text, *exact, *saving, stdin=subprocess.DEVNULL)
    return np.fromfile(folder / f"llamacpp-{path.stem}.bin", "f4")
