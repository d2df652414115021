"""What an adapter that was trained on `from_pretrained(file)` records as its base."""

import json
import shutil

import pytest

import fbmodel
from tests.support import ROOT, optional

pytestmark = [pytest.mark.heavy, pytest.mark.slow]


@pytest.mark.filterwarnings("ignore:Could not find a config file")
def test_an_adapter_names_the_file_and_goes_onto_it_only_when_asked(tmp_path, caplog):
    peft = optional("peft")
    base = shutil.copy(ROOT / "tests/golden/v1-built-chat.fbm", tmp_path / "chat.fbm")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM", init_lora_weights=False)
    peft.get_peft_model(fbmodel.transformers.from_pretrained(base), config).save_pretrained(tmp_path / "lora")
    recorded = json.loads((tmp_path / "lora/adapter_config.json").read_text())
    assert recorded["base_model_name_or_path"] == str(base)
    # A stranger's adapter could name any private file in the same way.
    with pytest.raises(fbmodel.ValidationError, match=r"chat\.fbm cannot be had .* give it with base="):
        fbmodel.transformers.build(tmp_path / "lora")
    built = fbmodel.transformers.build(tmp_path / "lora", base=base)
    assert len(built.tensors) > len(fbmodel.load(base).tensors)
    assert "was trained on" not in caplog.text


def test_a_model_without_a_file_has_no_name():
    optional("transformers")
    content = (ROOT / "tests/golden/v1-built-chat.fbm").read_bytes()
    for source in (content, fbmodel.load(content).model):
        assert fbmodel.transformers.from_pretrained(source).name_or_path == ""
