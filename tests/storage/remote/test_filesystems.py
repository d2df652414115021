import json

import numpy as np
import pytest

import fbmodel
from fbmodel.errors import SerializationError
from fbmodel.ir.tensors import LazyTensor
from fbmodel.storage import open_input
from tests.support import optional

ARRAYS = {name: np.arange(100_000, dtype=np.float32) + shift for shift, name in enumerate("abc")}


@pytest.fixture(params=["s3", "local"])
def store(request, tmp_path):
    """A real S3 server, and a file system that stands for the rest of fsspec's."""
    return request.getfixturevalue("bucket").url if request.param == "s3" else f"local://{tmp_path}"


@pytest.mark.parametrize("name", ["m.fbm", "m.safetensors", "m.gguf", "m.npz"])
def test_save_load_and_save_over(store, name):
    url = f"{store}/{name}"
    first = fbmodel.save(ARRAYS, url)
    fbmodel.verify(url)
    assert fbmodel.convert(url, url).content_hash == first.content_hash
    np.testing.assert_array_equal(fbmodel.load(url).tensors["c"], ARRAYS["c"])


def test_only_the_index_is_fetched_and_then_one_range_a_tensor(bucket):
    fbmodel.save(ARRAYS, bucket.folder / "m.fbm")
    tensors = fbmodel.load(f"{bucket.url}/m.fbm").tensors
    assert tensors.info("b").nbytes == 400_000
    assert bucket.calls == [("head_object", None), ("get_object", "bytes=0-65535")]
    assert tensors["b"][0] == 1
    assert [method for method, _ in bucket.calls[2:]] == ["get_object"]


@pytest.mark.parametrize("replacement", [ARRAYS | {"c": -ARRAYS["c"]}, {}], ids=["same size", "shorter"])
def test_a_replaced_object_is_noticed(store, replacement):
    url = f"{store}/m.safetensors"
    fbmodel.save(ARRAYS, url)
    tensors, version = fbmodel.load(url).tensors, open_input(url).version
    assert version == open_input(url).version != ""
    fbmodel.save(replacement, url)
    with pytest.raises(SerializationError, match="changed while"):
        tensors["c"]
    assert open_input(url).version != version


def test_a_failed_dump_uploads_nothing(store):
    before = fbmodel.save(ARRAYS, f"{store}/m.fbm")
    with pytest.raises(ZeroDivisionError):
        fbmodel.save(ARRAYS | {"d": LazyTensor("float32", [2], lambda: 1 / 0)}, f"{store}/m.fbm")
    assert fbmodel.load(f"{store}/m.fbm").content_hash == before.content_hash


def test_a_refused_upload_leaves_the_old_object(bucket, monkeypatch):
    before = fbmodel.save(ARRAYS, f"{bucket.url}/m.fbm")
    monkeypatch.setitem(optional("fsspec").config.conf, "s3", {"key": "dummy", "secret": "wrong"})
    with pytest.raises(SerializationError, match=r"m\.fbm: cannot write it.*credentials"):
        fbmodel.save({}, f"{bucket.url}/m.fbm")
    with pytest.raises(SerializationError, match=r"m\.fbm: cannot read it.*credentials"):
        fbmodel.load(f"{bucket.url}/m.fbm")
    assert fbmodel.load(bucket.folder / "m.fbm").content_hash == before.content_hash


def test_an_upload_that_breaks_off_leaves_the_old_file(tmp_path, monkeypatch):
    def half(self, local, remote):
        self.pipe_file(remote, b"half")
        raise ConnectionResetError("reset")

    before = fbmodel.save(ARRAYS, tmp_path / "m.fbm")
    monkeypatch.setattr("fsspec.implementations.local.LocalFileSystem.put_file", half)
    with pytest.raises(SerializationError, match="reset"):
        fbmodel.save({}, f"local://{tmp_path}/m.fbm")
    assert [file.name for file in tmp_path.iterdir()] == ["m.fbm"]
    assert fbmodel.load(tmp_path / "m.fbm").content_hash == before.content_hash


def test_a_missing_object(store):
    with pytest.raises(FileNotFoundError, match=r"absent\.fbm"):
        fbmodel.identify(f"{store}/absent.fbm")


@pytest.mark.parametrize("slash", ["", "/"])
def test_a_sharded_folder_with_assets(store, tmp_path, slash):
    (tmp_path / "net").mkdir()
    homes = {name: f"part::{name}.safetensors" for name in ARRAYS}
    for name, home in homes.items():
        fbmodel.save({name: ARRAYS[name]}, f"{store}/net/{home}")
    assets = {"config.json": b"{}", "1_Pooling/config.json": b""}
    others = {"model.safetensors.index.json": json.dumps({"weight_map": homes}).encode(), ".hidden": b"x"}
    for name, content in (assets | others).items():
        with optional("fsspec").open(f"{store}/net/{name}", "wb") as file:
            file.write(content)
    loaded = fbmodel.load(f"{store}/net{slash}")
    assert dict(loaded.assets) == assets
    np.testing.assert_array_equal(loaded.tensors["c"], ARRAYS["c"])


def test_onnx_with_external_data(bucket):
    optional("onnx")
    builder = fbmodel.GraphBuilder()
    builder.output(builder.op("Neg", builder.parameter("w", ARRAYS["b"])), "y")
    fbmodel.save(builder.model(), f"{bucket.url}/m.onnx", external_data=True)
    assert len(list(bucket.folder.iterdir())) == 2
    np.testing.assert_array_equal(fbmodel.load(f"{bucket.url}/m.onnx").tensors["w"], ARRAYS["b"])


def test_an_s3_model_is_read_in_a_forked_child(bucket, python):
    fbmodel.save({name: np.full(100_000, 7, "f4") for name in "ab"}, bucket.folder / "m.safetensors")
    script = """
        import os, sys, fbmodel
        loaded = fbmodel.load(sys.argv[1])
        if not (child := os.fork()):
            loaded.prefetch(["a", "b"])
            os._exit(int(loaded.tensors["b"][-1]))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), loaded.tensors["b"][0])
    """
    assert python(script, f"{bucket.url}/m.safetensors", timeout=60) == "7 7.0"
