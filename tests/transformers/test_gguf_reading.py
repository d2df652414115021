"""What is made of a GGUF file before any tracing, held against llama.cpp itself."""

import json

import numpy as np
import pytest

from fbmodel.errors import TruncatedFileError, UnsupportedFormatError, ValidationError
from tests.support import optional

torch, transformers = optional("torch"), optional("transformers")

from fbmodel.text.settings import Task  # noqa: E402
from fbmodel.transformers import build, text_metadata  # noqa: E402
from fbmodel.transformers.gguf_source import gguf_checkpoint  # noqa: E402
from fbmodel.transformers.loading import load_config, load_network  # noqa: E402
from fbmodel.transformers.sources import file_kind  # noqa: E402
from tests.transformers import gguf_files  # noqa: E402
from tests.transformers.gguf_files import PROSE, USER_DEFINED, byte_level, sentencepiece, write_gguf  # noqa: E402

pytestmark = pytest.mark.heavy

AWKWARD = (
    " two  spaces,   three\t\ttabs \n\n\n  I'VE they're don't\r\n",
    "1 12 123 1234 12345678 3.14159 x1y22  42 $+<=>5 (a/b)/\n",
    "naïve café 東京タワー 한국어 привет ٣٤٥ 🙂🙂 camelCaseWord",
)
TEXT = "<|im_start|> a zebra<think>\n b <|im_end|>\n<s>c" + "<|im_end|>".join(AWKWARD) + " é ❄ <|im_"
DIVISORS = np.array([1, 1.5, 4, 8], "f4")
LONG = {"rope_factors_short.weight": DIVISORS[:3], "rope_factors_long.weight": DIVISORS[1:]}
YARN = {
    ".rope.scaling.type": "yarn",
    ".rope.scaling.factor": 4.0,
    ".rope.scaling.original_context_length": 32,
}
LINEAR = {".rope.scaling.type": "linear", ".rope.scaling.factor": 8.0}
WINDOW = {".attention.sliding_window": 5}
LONGROPE = {
    ".context_length": 1024,
    ".rope.dimension_count": 6,
    ".rope.scaling.original_context_length": 256,
    ".rope.scaling.attn_factor": 1.2,
}
NETWORKS = {
    "llama": ("llama", {".rope.freq_base": 100.0}, {"head": 16}),
    "llama 3": ("llama", {}, {"tensors": {"rope_freqs.weight": DIVISORS}, "tied": True}),
    "llama with some biases": ("llama", LINEAR, {"biased": ("attn_q", "attn_k", "ffn_up")}),
    "qwen2 with yarn": ("qwen2", YARN, {"biased": ("attn_q", "attn_k", "attn_v")}),
    "qwen3": ("qwen3", {}, {"head": 16}),
    "gemma": ("gemma", {}, {"head": 16}),
    "gemma2": ("gemma2", WINDOW | {".attn_logit_softcapping": 2.0, ".final_logit_softcapping": 3.0}, {}),
    "gemma2 of 27B": ("gemma2", {}, {"head": 16, "layers": 46}),
    "gemma3": ("gemma3", WINDOW | LINEAR | {".rope.freq_base": 1e6}, {"head": 16, "layers": 7}),
    "gemma3 without a window": ("gemma3", {".final_logit_softcapping": 3.0}, {}),
    "phi3 with longrope": ("phi3", LONGROPE, {"tensors": LONG}),
    "gpt2": ("gpt2", {}, {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", NETWORKS)
def test_the_network_gives_the_logits_of_llama_cpp(case, tmp_path):
    """A build then checks its graph against this network."""
    architecture, keys, options = NETWORKS[case]
    path = write_gguf(tmp_path / "m.gguf", architecture, keys, **options)
    with gguf_checkpoint(path) as checkpoint:
        loaded = load_network(checkpoint, load_config(checkpoint), Task.GENERATION)
    with torch.no_grad(), loaded.placeholders.running(lambda count: None):
        ours = loaded.network(**checkpoint.tokenizer(PROSE, return_tensors="pt")).logits[0, -1].numpy()
    theirs = gguf_files.llama_cpp_logits(path, PROSE)
    # Its GELU is a table of half-precision numbers.
    assert np.abs(ours - theirs).max() < 1e-2 * np.abs(theirs).max()


SPLITTINGS = "llama-bpe", "tekken", "qwen2", "smollm", "gpt-2", "dbrx", "gpt-4o", "deepseek-coder", None
VOCABULARIES = {str(pre): lambda pre=pre: byte_level(AWKWARD, pre=pre) for pre in SPLITTINGS} | {
    "framed": lambda: byte_level(AWKWARD, add_bos_token=True, add_eos_token=True),
    "unframed": lambda: byte_level(AWKWARD, pre="llama-bpe", add_bos_token=False, padding_token_id=70),
    "sentencepiece": lambda: sentencepiece(AWKWARD),
    "gemma": lambda: sentencepiece(
        AWKWARD, {"  ": USER_DEFINED, "   ": USER_DEFINED}, add_space_prefix=False, add_bos_token=False
    ),
    "phi-3": lambda: sentencepiece(AWKWARD, {"<|endoftext|>": 3}) | {"general.name": "Phi3"},
}


@pytest.mark.slow
@pytest.mark.parametrize("case", VOCABULARIES)
def test_the_stored_tokenizer_gives_the_tokens_of_llama_cpp(case, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", "qwen2", vocabulary=VOCABULARIES[case](), layers=1)
    with gguf_checkpoint(path) as checkpoint:
        network = load_network(checkpoint, load_config(checkpoint), Task.GENERATION).network
        loaded = text_metadata.load_tokenizer(checkpoint)
        assets = text_metadata.text_assets(checkpoint, Task.GENERATION, network, loaded)
    tokenizer = gguf_files.tokenizers.Tokenizer.from_buffer(assets["tokenizer.json"])
    assert tokenizer.encode(TEXT).ids == gguf_files.llama_cpp_tokens(path, TEXT)
    assert [tokenizer.decode(tokenizer.encode(text).ids) for text in AWKWARD] == list(AWKWARD)


def test_the_end_of_a_turn_ends_an_answer_and_a_tag_of_html_does_not(tmp_path):
    vocabulary = sentencepiece(added={"<end_of_turn>": 1, "<eos>": USER_DEFINED}, eot_token_id=7)
    keys = {"general.sampling.top_k": 20, "general.sampling.top_p": 0.8, "general.license": "mit"}
    with gguf_checkpoint(write_gguf(tmp_path / "m.gguf", "llama", keys, vocabulary=vocabulary)) as checkpoint:
        settings = json.loads(checkpoint.path("generation_config.json").read_text())
    ends = checkpoint.tokenizer.convert_ids_to_tokens(settings["eos_token_id"])
    assert ends == ["</s>", "<0x04>", "<|im_end|>", "<end_of_turn>"]
    assert (settings["top_k"], settings["top_p"]) == (20, 0.8)
    assert checkpoint.provenance() == {"source": "m.gguf", "license": "mit", "source_format": "gguf"}


def test_sampling_from_all_tokens_is_not_taken_for_no_setting(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", "llama", {"general.sampling.top_k": 0})
    with gguf_checkpoint(path) as checkpoint:
        assert json.loads(checkpoint.path("generation_config.json").read_text())["top_k"] == 0


def test_texts_stay_as_short_as_the_first_rope_factors_hold_for(tmp_path, caplog):
    with gguf_checkpoint(write_gguf(tmp_path / "m.gguf", "phi3", LONGROPE, tensors=LONG)) as checkpoint:
        assert load_config(checkpoint).max_position_embeddings == 256
    assert "will take 256 tokens and not 1,024" in caplog.text


VECTOR = np.ones(32, "f4")
REFUSED = [
    ("mamba", {}, {}, "general.architecture is 'mamba'"),
    ("llama", {"general.type": "adapter", "adapter.type": "lora"}, {}, "is a LoRA adapter"),
    ("clip", {}, {}, "is a projector"),
    ("llama", {"general.type": "imatrix"}, {}, "general.type is 'imatrix'"),
    ("llama", {".expert_count": 8}, {}, "llama.expert_count is 8"),
    ("qwen3", {".pooling_type": 3}, {}, "qwen3.pooling_type is 3"),
    ("llama", {".attention.causal": False}, {}, "llama.attention.causal is False"),
    ("llama", WINDOW, {}, "llama.attention.sliding_window is 5"),
    ("llama", {".logit_scale": 0.5}, {}, "has the metadata llama.logit_scale"),
    ("llama", {"prism.hadamard.version": 1}, {}, "has the metadata prism.hadamard.version"),
    ("llama", {".rope.scaling.type": "dynamic"}, {}, "rope.scaling.type is 'dynamic'"),
    ("phi3", YARN, {}, "rope.scaling.type is 'yarn'"),
    ("qwen2", {".rope.dimension_count": 4}, {}, "rope.dimension_count is 4"),
    ("llama", {".attention.head_count_kv": [2, 1]}, {}, r"head_count_kv is \[2, 1\]"),
    ("llama", {".embedding_length": None}, {}, "lacks the metadata llama.embedding_length"),
    ("llama", {".block_count": 1 << 30}, {}, "lacks the tensor blk"),
    ("llama", {".feed_forward_length": 1 << 30}, {}, r"ffn_up.weight is float32\[32, 32\]"),
    ("llama", {"tokenizer.ggml.model": "t5"}, {}, "tokenizer.ggml.model is 't5'"),
    ("llama", {"tokenizer.ggml.normalizer.lowercase": True}, {}, "normalizer.lowercase"),
    ("llama", {"tokenizer.ggml.scores": [1.0]}, {}, "tokenizer.ggml.scores is"),
    ("llama", {"tokenizer.ggml.tokens": ["a", "b", "a"]}, {}, "has the token 'a' twice"),
    ("llama", byte_level(pre="chameleon"), {}, "tokenizer.ggml.pre is 'chameleon'"),
    ("llama", byte_level(merges=["no such"]), {}, "merges do not fit"),
    ("llama", {}, {"blk.1.attn_q_norm.weight": VECTOR}, "has the tensors blk.1.attn_q_norm.weight"),
    ("qwen2", {}, {"blk.0.attn_output.bias": VECTOR}, "has the tensors blk.0.attn_output.bias"),
    ("llama", {".block_count": 1}, {}, "has the tensors blk.1."),
    ("llama", YARN, {"rope_freqs.weight": DIVISORS}, "has the tensors rope_freqs.weight"),
    ("llama", {}, {"rope_freqs.weight": VECTOR}, "rope_freqs.weight must hold 4 positive"),
    ("llama", {}, {"blk.0.ffn_up.weight": None}, "lacks the tensors blk.0.ffn_up.weight"),
    ("llama", {}, {"output_norm.weight": VECTOR.astype("i4")}, "output_norm.weight is int32"),
]


@pytest.mark.parametrize(("architecture", "keys", "tensors", "cause"), REFUSED, ids=[c[3] for c in REFUSED])
def test_what_cannot_be_followed_is_refused_by_name(architecture, keys, tensors, cause, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", architecture, keys, tensors=tensors)
    with pytest.raises((UnsupportedFormatError, ValidationError), match=f"^m.gguf: .*{cause}"):
        build(path)


def test_a_file_is_known_by_its_content_and_must_be_whole(tmp_path):
    path = write_gguf(tmp_path / "sha256-0123", "llama")
    (other := tmp_path / "other.gguf").write_text("version https://git-lfs.github.com/spec/v1")
    assert [file_kind(source) == "gguf" for source in (path, other, tmp_path, "org/net", "hf://org/net")] == [
        1,
        0,
        0,
        0,
        0,
    ]
    with pytest.raises(ValidationError, match="only a file on the hub has revisions"):
        build(path, revision="main")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(TruncatedFileError):
        build(path)
    write_gguf(tmp_path / "m.gguf", "llama", split_max_tensors=12)
    with pytest.raises(UnsupportedFormatError, match="is a later part of a split file"):
        build(tmp_path / "m-00002-of-00002.gguf")


@pytest.mark.parametrize(
    ("start", "adds_bos", "count"),
    [("[INST]", True, 1), ("{{ bos_token }}[INST]", True, 1), ("<s>[INST]", True, 1), ("[INST]", False, 0)],
)
def test_a_template_from_which_the_bos_token_was_cut_gets_it_back(start, adds_bos, count, tmp_path):
    keys = {"tokenizer.chat_template": start + "{{ messages[0].content }}"}
    path = write_gguf(tmp_path / "m.gguf", "llama", keys, vocabulary=sentencepiece(add_bos_token=adds_bos))
    with gguf_checkpoint(path) as checkpoint:
        prompt = checkpoint.tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    assert prompt == "<s>" * count + "[INST]a"
