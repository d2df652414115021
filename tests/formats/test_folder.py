import pickle
import shutil

import numpy as np
import pytest

import fbmodel
from fbmodel.errors import SerializationError, UnsupportedFormatError
from tests.support import hub_folder, optional

ARRAYS = {"w": np.arange(3, dtype=np.float32)}


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def test_assets_are_what_is_neither_weights_nor_litter(tmp_path):
    kept = ["1_Pooling/config.json", "2_Dense/model.safetensors", "README.md", "config.json", "spiece.model"]
    weights = [
        "pytorch_model.bin",
        "tf_model.h5",
        "flax_model.msgpack",
        "onnx/model.onnx",
        "onnx/config.json",
    ]
    litter = [
        ".gitattributes",
        ".git/HEAD",
        ".cache/x.lock",
        "__pycache__/a.pyc",
        "runs/events.out.tfevents.1",
    ]
    fill(tmp_path, kept + weights + litter)
    (tmp_path / "loop").symlink_to(tmp_path)
    fbmodel.save(ARRAYS, tmp_path / "model.safetensors")
    assert dict(fbmodel.load(tmp_path).assets) == {name: name.encode() for name in kept}


def test_assets_are_read_late_and_never_from_a_changed_file(tmp_path, monkeypatch):
    fill(tmp_path, ["a.json", "b.json"])
    fbmodel.save(ARRAYS, tmp_path / "model.safetensors")
    monkeypatch.chdir(tmp_path)
    loaded = fbmodel.load(".")
    monkeypatch.chdir("/")
    (tmp_path / "b.json").write_text("")
    assert (loaded.assets["a.json"], loaded.assets.nbytes("b.json")) == (b"a.json", 6)
    with pytest.raises(SerializationError, match=r"b\.json: changed"):
        loaded.assets["b.json"]


@pytest.mark.parametrize("name", ["net.fbm", "net.Q8_0.gguf", "adapter_model.safetensors"])
def test_a_single_model_of_any_name(tmp_path, name):
    fill(tmp_path, ["config.json", "training_args.bin"])
    fbmodel.save(ARRAYS, tmp_path / name)
    loaded = pickle.loads(pickle.dumps(fbmodel.load(tmp_path)))
    assert (loaded.tensors["w"].tolist(), list(loaded.assets)) == ([0, 1, 2], ["config.json"])


def test_onnx_external_data_is_no_asset(tmp_path):
    onnx = optional("onnx")
    weight = onnx.numpy_helper.from_array(ARRAYS["w"], "w")
    output = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [3])
    graph = onnx.helper.make_graph([onnx.helper.make_node("Neg", ["w"], ["y"])], "g", [], [output], [weight])
    external = {"save_as_external_data": True, "location": "blob", "size_threshold": 0}
    onnx.save(onnx.helper.make_model(graph), tmp_path / "model.onnx", **external)
    fill(tmp_path, ["config.json"])
    loaded = fbmodel.load(tmp_path)
    assert (loaded.tensors["w"].tolist(), list(loaded.assets)) == ([0, 1, 2], ["config.json"])


def test_a_files_own_assets_win(tmp_path):
    fill(tmp_path, ["a", "b"])
    fbmodel.save(ARRAYS, tmp_path / "m.fbm", assets={"b": b"own"})
    assert dict(fbmodel.load(tmp_path).assets) == {"a": b"a", "b": b"own"}


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        (["a.gguf", "b.onnx"], SerializationError, r"several models \('a.gguf', 'b.onnx'\)"),
        (["model-00001-of-00002.safetensors"], SerializationError, "not their index"),
        (["config.json", "unet/model.safetensors"], UnsupportedFormatError, "top level"),
    ],
)
def test_an_unclear_folder_is_refused(tmp_path, names, error, message):
    fill(tmp_path, names)
    with pytest.raises(error, match=message):
        fbmodel.load(tmp_path)


def test_a_language_model_goes_through_fbm_with_identical_logits(tmp_path):
    torch, transformers = optional("torch"), optional("transformers")
    original = hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors", "*.json", "*.txt")
    restored = tmp_path / "restored"
    restored.mkdir()
    fbmodel.convert(original, tmp_path / "m.fbm")
    packed = fbmodel.load(tmp_path / "m.fbm")
    assert str(packed.tensors.info("model.norm.weight")) == "bfloat16[576]"
    fbmodel.save(packed.model.replace(assets={}), restored / "model.safetensors")
    for name, content in packed.assets.items():
        (restored / name).parent.mkdir(parents=True, exist_ok=True)
        (restored / name).write_bytes(content)

    def logits(folder):
        tokens = transformers.AutoTokenizer.from_pretrained(folder)("The sky is", return_tensors="pt")
        with torch.no_grad():
            return transformers.AutoModelForCausalLM.from_pretrained(folder)(**tokens).logits

    assert torch.equal(logits(restored), logits(original))
    shutil.rmtree(tmp_path)
