"""Models built from GGUF files, held against transformers on the same files."""

import io
import json
import logging
import types

import numpy as np
import pytest
from click.testing import CliRunner

import fbmodel
from fbmodel.cli import main
from fbmodel.formats.gguf.built import in_checkpoint_layout
from fbmodel.ir.tensors import info_of, stored_bytes, to_array
from tests.support import optional

torch, transformers = optional("torch"), optional("transformers")
optional("accelerate")

from fbmodel.text import TextModel  # noqa: E402
from fbmodel.text.decoding import DecodingState  # noqa: E402
from fbmodel.transformers import build  # noqa: E402
from fbmodel.transformers.recipes import compiled_for_check  # noqa: E402
from tests.transformers.adapters import assert_close, our_logits, peft_logits, save_adapter  # noqa: E402
from tests.transformers.checkpoints import generated_ids  # noqa: E402
from tests.transformers.gguf_files import byte_level, llama_cpp_tokens, sentencepiece, write_gguf  # noqa: E402

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

PROMPT = "The boats came in"
GEMMA = {"head": 256, "vocabulary": sentencepiece(add_space_prefix=False)}
WINDOW = {".attention.sliding_window": 5}
# transformers does not read every size of a head, nor Gemma's scale, so these have the usual ones.
FILES = {
    "qwen2": {"vocabulary": byte_level(pre="qwen2"), "biased": ("_q", "_k", "_v"), "types": ("F16", "BF16")},
    "qwen3": {"vocabulary": byte_level(pre="qwen2"), "head": 128},
    "gemma2": GEMMA | {"keys": WINDOW},
    "gemma3": GEMMA | {"keys": WINDOW | {".rope.freq_base": 1e6}, "layers": 6},
    "phi3": {"vocabulary": sentencepiece(padding_token_id=0)},
    "gpt2": {"vocabulary": byte_level(), "types": ("Q8_0",)},
}
ENCODINGS = "Q6_K", "Q8_0", "Q4_1", "Q5_1", "Q4_K", "Q5_0", "Q4_0", "Q5_K"
LLAMA = {"width": 256, "types": (*ENCODINGS, "F16", "Q2_K", "Q3_K"), "keys": {".rope.dimension_count": 64}}
# The kernel rounds what it multiplies by blocks to 8 bits, as llama.cpp does.
ROUNDED = 0.05


def reference(path):
    """transformers' tokens for the prompt, and its network over the file's widened numbers."""
    source = {"pretrained_model_name_or_path": path.parent, "gguf_file": path.name}
    tokenizer = transformers.AutoTokenizer.from_pretrained(**source)
    network = transformers.AutoModelForCausalLM.from_pretrained(
        **source, dtype=torch.float32, attn_implementation="eager"
    )
    return tokenizer(PROMPT)["input_ids"], network


def assert_answers_as_transformers(file, path, tolerance):
    """Each token is transformers' likeliest, unless rounding could have put another first.

    With the products' inputs left unrounded, the greedy text is the very same.
    """
    (ids, network), text_model = reference(path), TextModel(file)
    new = generated_ids(text_model, PROMPT, 8)
    assert len(new) > 1
    whole = [*ids, *new]
    theirs = network(torch.tensor([whole])).logits[0, len(ids) - 1 :].detach().numpy()
    margin = tolerance * np.abs(theirs).max()
    assert (theirs[range(len(new)), new] >= theirs[:-1].max(axis=1) - margin).all()
    ours = DecodingState(text_model._generator._decoder, {}, in_place=True).feed(whole)
    assert np.abs(ours - theirs[-1]).max() < margin

    unrounded, fed = DecodingState(compiled_for_check(text_model._settings.model), {}, in_place=True), ids
    for _ in range(8):
        ours, theirs = unrounded.feed(fed), network(torch.tensor([ids])).logits[0, -1].detach().numpy()
        assert_close(ours, theirs)
        assert ours.argmax() == theirs.argmax()
        fed = [int(ours.argmax())]
        ids = [*ids, *fed]


def changed_tensors(model, path):
    """The names of the file's tensors that the model does not have with their type, shape and bytes."""

    def facts(tensor):
        return info_of(tensor), stored_bytes(tensor).tobytes()

    held = {facts(tensor) for _, tensor in model.tensors.entries()}
    return {name for name, tensor in fbmodel.load(path).tensors.entries() if facts(tensor) not in held}


@pytest.mark.parametrize("architecture", FILES)
def test_the_greedy_text_is_that_of_transformers(architecture, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", architecture, **FILES[architecture])
    model = build(path)
    assert_answers_as_transformers(model, path, ROUNDED if architecture == "gpt2" else 1e-4)
    assert all(
        name.endswith("norm.weight") and "gemma" in architecture for name in changed_tensors(model, path)
    )
    assert_gives_the_checkpoint_back(model, path)


def assert_gives_the_checkpoint_back(model, path):
    theirs = reference(path)[1].state_dict()
    slots = {name: model.tensors.entry(name) for name in theirs}
    for name, tensor in in_checkpoint_layout(slots, json.loads(model.assets["config.json"])).items():
        np.testing.assert_array_equal(to_array(tensor).astype("f4"), theirs[name].numpy(), name)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Built by the command from a private file in parts, over which it lies. `whole` is the same in one."""
    folder = tmp_path_factory.mktemp("llama")
    whole = write_gguf(folder / "whole.gguf", "llama", **LLAMA)
    write_gguf(folder / "m.gguf", "llama", **LLAMA, split_max_tensors=12)
    first, built = folder / "m-00001-of-00002.gguf", folder / "chat.fbm"
    (folder / "m-00002-of-00002.gguf").chmod(0o640)
    logging.getLogger("fbmodel").addHandler(handler := logging.StreamHandler(logged := io.StringIO()))
    result = CliRunner().invoke(main, ["build", str(first), str(built), "--base", str(first)])
    logging.getLogger("fbmodel").removeHandler(handler)
    assert result.exit_code == 0, result.output
    return types.SimpleNamespace(whole=whole, built=built, logged=logged.getvalue())


def test_a_llama_in_every_encoding_answers_as_transformers(llama):
    assert_answers_as_transformers(llama.built, llama.whole, ROUNDED)
    assert_gives_the_checkpoint_back(fbmodel.load(llama.built).model, llama.whole)


def test_its_chat_prompt_is_the_files_template_in_the_tokens_of_llama_cpp(llama):
    ids = TextModel(llama.built)._generator.prompt_ids([{"role": "user", "content": "12 fish"}])
    text = "<|im_start|>user\n12 fish<|im_end|><|im_start|>assistant\n"
    assert [1, *ids] == llama_cpp_tokens(llama.whole, text)


def test_only_what_the_kernel_lacks_is_widened_and_the_rest_is_borrowed(llama):
    widened = {"blk.1.ffn_up.weight", "blk.1.ffn_down.weight"}
    assert changed_tensors(fbmodel.load(llama.built), llama.whole) == widened
    assert "widening 2 tensors of the types Q2_K, Q3_K to float32" in llama.logged
    assert "Their 49.7 kB become 524.3 kB" in llama.logged
    assert llama.built.stat().st_size < 524_288 + 100_000


def test_an_adapter_of_the_checkpoint_fits_its_reordered_rows(llama, tmp_path):
    tuned = save_adapter(tmp_path, reference(llama.whole)[1], target_modules=["q_proj", "k_proj"])
    assert_close(our_logits(build(tmp_path, base=llama.built)), peft_logits(tuned), ROUNDED)


def test_a_saved_matrix_of_gpt2_is_turned_whatever_fan_in_fan_out_says(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", "gpt2", vocabulary=byte_level(), layers=1)
    options = {"target_modules": ["wpe"], "modules_to_save": ["attn.c_proj"]}
    tuned = save_adapter(tmp_path / "lora", reference(path)[1], **options)
    assert_close(our_logits(build(tmp_path / "lora", base=path)), peft_logits(tuned))


def test_the_built_file_is_as_private_as_each_part(llama):
    assert llama.built.stat().st_mode & 0o077 == 0o040
