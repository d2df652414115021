import json
import os
import pickle
import shutil

import numpy as np
import pytest

import fbmodel
from fbmodel.errors import SerializationError, UnsupportedFormatError, ValidationError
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
    fill(tmp_path, ["config.json", "vocab.json"])
    fbmodel.save(ARRAYS, tmp_path / "model.safetensors")
    monkeypatch.chdir(tmp_path)
    loaded = fbmodel.load(".")
    monkeypatch.chdir("/")
    (tmp_path / "vocab.json").write_text("")
    assert (loaded.assets["config.json"], loaded.assets.nbytes("vocab.json")) == (b"config.json", 10)
    with pytest.raises(SerializationError, match=r"vocab\.json: changed"):
        loaded.assets["vocab.json"]


@pytest.mark.parametrize("name", ["net.fbm", "net.Q8_0.gguf", "adapter_model.safetensors", "a.npz"])
def test_a_single_model_of_any_name(tmp_path, name):
    fill(tmp_path, ["config.json", "training_args.bin"])
    fbmodel.save(ARRAYS, tmp_path / name)
    loaded = pickle.loads(pickle.dumps(fbmodel.load(tmp_path)))
    assert (loaded.tensors["w"].tolist(), list(loaded.assets)) == ([0, 1, 2], ["config.json"])


@pytest.mark.parametrize(
    ("name", "others"),
    [
        ("adapter_model.safetensors", "optimizer.pt scheduler.pt rng_state.pth adapter_model.bin"),
        ("tuned.safetensors", "optimizer.pt rng_state_1.pth scaler.pt"),
        ("open_clip_model.safetensors", "open_clip_pytorch_model.bin"),
        ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.fp16.safetensors old.ckpt"),
        (
            "diffusion_pytorch_model.safetensors.index.json",
            "diffusion_pytorch_model.safetensors.index.fp16.json",
        ),
        ("model.fp16.safetensors", "pytorch_model.fp16.bin"),
        ("net.safetensors", "net.ckpt net.ema.safetensors"),
    ],
)
def test_weights_beside_their_copies_variants_and_training_state(tmp_path, name, others):
    fill(tmp_path, others.split())
    fbmodel.save(ARRAYS, tmp_path / name)
    loaded = fbmodel.load(tmp_path)
    assert (loaded.tensors["w"].tolist(), list(loaded.assets)) == ([0, 1, 2], [])


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")}


def test_a_pipeline_is_one_model_and_goes_back_to_its_components(tmp_path):
    folder = tmp_path / "pipeline"
    fill(folder, ["text_encoder/config.json", "tokenizer/vocab.json", "unet/config.json"])
    (folder / "unet/config.json").write_text('{"_diffusers_version": "0.30.0"}')
    listed = dict.fromkeys(("text_encoder", "tokenizer", "unet"), ("library", "Class"))
    (folder / "model_index.json").write_text(
        json.dumps(listed | {"_class_name": "P", "checker": [None, None]})
    )
    for factor, name in enumerate(("text_encoder/model", "unet/diffusion_pytorch_model"), start=1):
        fbmodel.save({"w": factor * ARRAYS["w"]}, folder / f"{name}.safetensors", metadata={"format": "pt"})
    before = contents(folder)
    fill(
        folder,
        ["unet/diffusion_pytorch_model.fp16.safetensors", "checker/model.safetensors", "a.ckpt", "b.ckpt"],
    )
    loaded = pickle.loads(pickle.dumps(fbmodel.load(folder)))
    assert {name: tensor[1] for name, tensor in loaded.tensors.items()} == {"text_encoder.w": 1, "unet.w": 2}
    with pytest.raises(SerializationError, match="would destroy"):
        fbmodel.convert(folder, folder / "text_encoder/model.safetensors", allow_loss=True)
    fbmodel.convert(folder, tmp_path / "m.fbm")
    fbmodel.convert(tmp_path / "m.fbm", f"{tmp_path}/back/")
    assert contents(tmp_path / "back") == before


def test_an_adapter_keeps_its_name_and_a_folder_with_files_is_never_written_to(tmp_path):
    fbmodel.save(ARRAYS, f"{tmp_path}/out/", assets={"adapter_config.json": b"{}"})
    before = contents(tmp_path)
    assert sorted(before) == ["out/adapter_config.json", "out/adapter_model.safetensors"]
    with pytest.raises(IsADirectoryError, match="new or empty"):
        fbmodel.save(ARRAYS, f"{tmp_path}/out/")
    for name, error, message in (
        ("../outside.json", ValidationError, "not a plain path"),
        ("model.safetensors", SerializationError, "would be there twice"),
    ):
        with pytest.raises(error, match=message):
            fbmodel.save(ARRAYS, f"{tmp_path}/other/", assets={name: b""})
    assert (contents(tmp_path), [path.name for path in tmp_path.iterdir()]) == (before, ["out"])


def test_shards_are_replaced_all_together_or_not_at_all(tmp_path):
    arrays, index = {name: np.full(25, 1, "f4") for name in "abc"}, tmp_path / "m.safetensors.index.json"
    result = fbmodel.save(arrays | {"d": np.zeros(99, "f4")}, index, max_shard_size=200, metadata={"k": "v"})
    before, loaded = contents(tmp_path), fbmodel.load(index, mode="read")
    assert list(json.loads(before[index.name])["weight_map"].values()) == [
        f"m-0000{number}-of-00003.safetensors" for number in (1, 1, 2, 3)
    ]
    assert (list(loaded.tensors), dict(loaded.metadata)) == (list("abcd"), {"k": "v"})
    assert (result.total_bytes, result.tensor_bytes) == (sum(map(len, before.values())), 696)
    failing = dict.fromkeys("abc", np.zeros(25, "f4")) | {"d": fbmodel.LazyTensor("f4", [99], lambda: 1 / 0)}
    with pytest.raises(ZeroDivisionError):
        fbmodel.save(failing, index, max_shard_size=200)
    assert contents(tmp_path) == before


def test_a_target_without_a_suffix_imports_no_other_codec(python):
    script = """
        import io, sys, fbmodel
        fbmodel.save({}, io.BytesIO()), fbmodel.save({}, "model")
        names = (f"fbmodel.formats.{format.value}" for format in fbmodel.GraphDumpFormat)
        print(sys.modules.keys() & names, fbmodel.identify("model").kind)
    """
    assert python(script) == "set() fbmodel"


def test_a_misleading_suffix_gets_a_warning(tmp_path, caplog):
    fbmodel.save(ARRAYS, tmp_path / "m.fbm")
    fbmodel.save(ARRAYS, tmp_path / "m.bin", format="fbmodel")
    assert not caplog.text
    fbmodel.convert(tmp_path / "m.fbm", tmp_path / "m.npy")
    assert "is written as .fbm, whatever .npy suggests" in caplog.text


def test_weights_from_pytorch_are_marked_for_transformers(tmp_path):
    torch = optional("torch")
    torch.save(state := {"w": torch.ones(1)}, tmp_path / "pytorch_model.bin")
    for source, expected in ((fbmodel.load(tmp_path), "pt"), (state, "pt"), (ARRAYS, None)):
        fbmodel.save(source, tmp_path / "m.safetensors")
        assert fbmodel.load(tmp_path / "m.safetensors").metadata.get("format") == expected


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
    fill(tmp_path, ["LICENSE", "NOTICE"])
    fbmodel.save(ARRAYS, tmp_path / "m.fbm", assets={"NOTICE": b"own"})
    assert dict(fbmodel.load(tmp_path).assets) == {"LICENSE": b"LICENSE", "NOTICE": b"own"}


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        (["a.gguf", "b.onnx"], SerializationError, r"several models \('a.gguf', 'b.onnx'\)"),
        (["m.fp16.safetensors", "m.bf16.safetensors"], SerializationError, "several models"),
        (["a.npz", "b.npz"], SerializationError, "several models"),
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
    fbmodel.convert(original, tmp_path / "m.fbm")
    packed = fbmodel.load(tmp_path / "m.fbm")
    assert str(packed.tensors.info("model.norm.weight")) == "bfloat16[576]"
    fbmodel.convert(tmp_path / "m.fbm", f"{restored}/", max_shard_size=100_000_000)
    assert len(list(restored.glob("model-*-of-00003.safetensors"))) == 3

    def logits(folder):
        tokens = transformers.AutoTokenizer.from_pretrained(folder)("The sky is", return_tensors="pt")
        with torch.no_grad():
            return transformers.AutoModelForCausalLM.from_pretrained(folder)(**tokens).logits

    assert torch.equal(logits(restored), logits(original))
    shutil.rmtree(tmp_path)


def test_a_folder_that_lacks_weights_is_not_taken_for_a_smaller_model(tmp_path):
    fill(tmp_path / "p", ["unet/config.json", "vae/config.json"])
    fbmodel.save(ARRAYS, tmp_path / "p/vae/model.safetensors")
    (tmp_path / "p/model_index.json").write_text(json.dumps(dict.fromkeys(("unet", "vae"), ("l", "C"))))
    with pytest.raises(SerializationError, match="unet: has no"):
        fbmodel.load(tmp_path / "p")
    fill(tmp_path / "t", ["model-00001-of-00002.safetensors", "optimizer.pt"])
    with pytest.raises(SerializationError, match="not their index"):
        fbmodel.load(tmp_path / "t")


def test_an_empty_folder_is_filled_where_it_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(IsADirectoryError, match="end its name with a slash"):
        fbmodel.save(ARRAYS, ".")
    with pytest.raises(ZeroDivisionError):
        fbmodel.save({"w": fbmodel.LazyTensor("f4", [1], lambda: 1 / 0)}, "./")
    fbmodel.save(ARRAYS, "./", assets={"sub/a.txt": b""})
    assert sorted(os.listdir()) == ["model.safetensors", "sub"]


def test_a_quantized_graph_makes_no_folder(tmp_path):
    optional("onnxruntime")
    g = fbmodel.GraphBuilder()
    g.output(g.MatMul(g.input("x", "float32", [1, 128]), g.parameter("w", np.eye(128, dtype="f4"))), "y")
    with pytest.raises(SerializationError, match="quantized by fbmodel"):
        fbmodel.save(fbmodel.passes.quantize(g.model(), "int8"), f"{tmp_path}/out/", allow_loss=True)
