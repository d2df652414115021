"""Real llama.cpp reads what we write. Its model is tiny and random, which shows any change all the same."""

import subprocess

import numpy as np
import pytest

import fbmodel
from tests.support import optional, program

pytestmark = pytest.mark.heavy

WIDTH, TOKENS = 64, ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
TOKENS += [f"▁{a}{b}" for a in "bdgklmnprst" for b in "aeiou"]
SIZES = {"context_length": 64, "embedding_length": WIDTH, "block_count": 1, "feed_forward_length": WIDTH}


def weights():
    random = np.random.default_rng(0)
    square = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {"token_embd": (len(TOKENS), WIDTH), "output": (len(TOKENS), WIDTH), "output_norm": (WIDTH,)}
    shapes |= {f"blk.0.{name}": (WIDTH, WIDTH) for name in square}
    shapes |= {f"blk.0.{name}_norm": (WIDTH,) for name in ("attn", "ffn")}
    tensors = {f"{name}.weight": random.normal(size=shape).astype("f4") for name, shape in shapes.items()}
    tensors["output.weight"][:259] = 0  # Only words are ever likeliest.
    return tensors


def plain_metadata():
    """In Python's own types, as a user would give it."""
    return {
        "general.architecture": "llama",
        **{f"llama.{key}": value for key, value in SIZES.items()},
        "llama.attention.head_count": 2,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.scores": [-0.1 * n for n in range(len(TOKENS))],
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * (len(TOKENS) - 259),
    }


def greedy_text(path):
    options = "-p", "ba do", "-n", "16", "--temp", "0", "-t", "1", "--no-warmup", "-no-cnv"
    command = [program("llama-completion"), "-m", path, *options]
    # It prints from a thread that it does not wait for, so on a busy machine the end can be missing.
    for _ in range(30):
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr[-2000:]
        if done.stdout.endswith("\n\n"):
            return done.stdout
    pytest.fail(f"llama.cpp never printed all of its text: {done.stdout!r}")


@pytest.fixture
def original(tmp_path):
    """By llama.cpp's own writer."""
    gguf, values = optional("gguf"), plain_metadata()
    writer = gguf.GGUFWriter(tmp_path / "original.gguf", "llama")
    for key, size in SIZES.items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_scores(values["tokenizer.ggml.scores"])
    writer.add_token_types(values["tokenizer.ggml.token_type"])
    for name, tensor in weights().items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tmp_path / "original.gguf"


def test_the_same_text_after_a_trip_through_fbm_and_edits(original, tmp_path):
    expected, epsilon = greedy_text(original), "llama.attention.layer_norm_rms_epsilon"
    assert len(expected.split()) == 17
    fbmodel.convert(original, tmp_path / "m.fbm")
    fbmodel.edit(tmp_path / "m.fbm", metadata={epsilon: 1e-6, "llama.context_length": "48"})
    fbmodel.convert(tmp_path / "m.fbm", back := tmp_path / "back.gguf")
    assert greedy_text(back) == expected
    fbmodel.edit(back, metadata={"llama.context_length": "32", epsilon: "1e-5"})
    assert greedy_text(back) == expected
    fbmodel.edit(back, metadata={epsilon: 1000})
    assert greedy_text(back) != expected


def test_python_numbers_and_lists_get_the_types_that_it_needs(original, tmp_path):
    fbmodel.save(weights(), tmp_path / "m.gguf", metadata=plain_metadata())
    assert greedy_text(tmp_path / "m.gguf") == greedy_text(original)
