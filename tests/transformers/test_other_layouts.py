"""Adapted, quantized and GGUF weights are not a checkpoint's, and give one back or are refused."""

import numpy as np
import pytest

import fbmodel
from tests.transformers.adapters import assert_close, network_of, our_logits, peft_logits, save_adapter
from tests.transformers.checkpoints import save_checkpoint
from tests.transformers.gguf_files import write_gguf
from tests.transformers.test_only_copy import GOLDEN, build, built, folder_of

pytestmark = [pytest.mark.heavy, pytest.mark.slow]
from_pretrained = fbmodel.transformers.from_pretrained


def test_an_adapter_is_merged_or_refused(tmp_path, caplog):
    network = network_of(folder_of(GOLDEN["chat"], tmp_path / "chat"))
    tuned = save_adapter(tmp_path / "lora", network, target_modules=["q_proj", "down_proj", "embed_tokens"])
    fbmodel.save(model := build(tmp_path / "lora", base=GOLDEN["chat"]), file := tmp_path / "tuned.fbm")
    for merged in (network_of(folder_of(file, tmp_path / "out")), from_pretrained(file)):
        assert_close(peft_logits(merged), peft_logits(tuned))
    assert "merging the adapter lora" in caplog.text
    assert_close(our_logits(again := build(file)), peft_logits(tuned))
    assert (again.metadata["merged_adapter"], "adapter" in again.metadata) == ("lora", False)
    with pytest.raises(fbmodel.SerializationError, match="would lose the adapter lora"):
        fbmodel.save(again, file)
    model.metadata["source_format"] = "gguf"
    with pytest.raises(fbmodel.SerializationError, match=r"without its adapter, and .* cannot be merged"):
        fbmodel.save(model, f"{tmp_path}/none/", allow_loss=True)


def test_int4_is_built_again_as_it_is_and_int8_is_refused(tmp_path):
    sizes = {"num_hidden_layers": 1, "intermediate_size": 64}
    model = build(save_checkpoint(tmp_path / "llama", "llama", "ForCausalLM", **sizes))
    for dtype in ("int4", "int8"):
        fbmodel.save(fbmodel.passes.quantize(model, dtype), tmp_path / f"{dtype}.fbm")
    with pytest.raises(fbmodel.ValidationError, match=r"int8\.fbm: is quantized.*quantized from"):
        build(tmp_path / "int8.fbm")
    before = fbmodel.load(file := tmp_path / "int4.fbm", mode="read").model
    after = fbmodel.load(built(file, file)).model
    np.testing.assert_allclose(our_logits(after), our_logits(before), atol=1e-4)
    assert {n: after.tensors.info(n) for n in after.tensors} == {
        n: before.tensors.info(n) for n in before.tensors
    }
    with pytest.raises(fbmodel.SerializationError, match="is quantized"):
        folder_of(file, tmp_path / "out")


def test_a_build_of_a_gguf_file_gives_its_own_answers(tmp_path, caplog):
    source = write_gguf(tmp_path / "m.gguf", "llama", types=("Q8_0", "F16"), biased=("attn_q",), layers=1)
    expected = our_logits(fbmodel.load(file := built(source, tmp_path / "m.fbm")).model)
    # The kernel rounds its activations for blocks, and PyTorch does not.
    for network in (network_of(folder_of(file, tmp_path / "out")), from_pretrained(file)):
        assert_close(peft_logits(network), expected, 0.05)
    assert "of quantized blocks become" in caplog.text
    np.testing.assert_allclose(our_logits(again := build(file)), expected, atol=1e-4)
    assert str(again.tensors.info("model.embed_tokens.weight").dtype).upper() == "Q8_0"
