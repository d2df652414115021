"""The examples of the pages on building, adapters and PyTorch."""

import shutil

import numpy as np
import pytest

import fbmodel
from tests.docs.following import follow
from tests.support import ROOT, optional

pytestmark = [pytest.mark.heavy, pytest.mark.slow]


def test_building(tmp_path):
    checkpoints, gguf_files = map(
        optional, ("tests.transformers.checkpoints", "tests.transformers.gguf_files")
    )
    folder = tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct"
    checkpoints.save_checkpoint(folder, "llama", "ForCausalLM", num_hidden_layers=1)
    source = gguf_files.write_gguf(
        tmp_path / "model-Q4_K_M.gguf", "llama", layers=1, width=256, types=("Q4_K",)
    )
    follow("docs/building.md", tmp_path)

    assert fbmodel.load(tmp_path / "chat.fbm").metadata["task"] == "text-generation"
    assert fbmodel.load(small := tmp_path / "small.fbm").metadata["source_format"] == "gguf"
    assert small.stat().st_size < source.stat().st_size / 2


def test_adapters(tmp_path):
    adapters = optional("tests.transformers.adapters")
    base = shutil.copy(ROOT / "tests/golden/v1-built-chat.fbm", tmp_path / "chat.fbm")
    tuned = adapters.save_adapter(tmp_path / "adapters/legal", fbmodel.transformers.from_pretrained(base))
    follow("docs/adapters.md", tmp_path)

    model = fbmodel.load(tmp_path / "legal.fbm").model
    adapters.assert_close(adapters.our_logits(model), adapters.peft_logits(tuned))
    assert any(name.endswith("q_proj.lora_down") for name in model.tensors)


def test_pytorch(tmp_path):
    optional("onnxscript")
    follow("docs/pytorch.md", tmp_path)

    weights, x = fbmodel.load(tmp_path / "weights.fbm").tensors, np.eye(8, dtype=np.float32)
    assert weights["linear.weight"].all()
    found = fbmodel.compile(tmp_path / "net.fbm", method="linear.forward").run({"input": x})["output"]
    np.testing.assert_allclose(found, weights["linear.weight"].T + weights["linear.bias"], atol=1e-6)
