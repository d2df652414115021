"""A graph and its external data stay a pair, and no other model's data is overwritten."""

import os
import stat
from pathlib import Path

import pytest

import fbmodel
from tests.serving.models import X, factor_of, scaling
from tests.support import optional

onnxruntime = optional("onnxruntime")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("live")
    os.mkdir("v2")


def save(factor, path):
    fbmodel.save(scaling(factor), path, external_data=True)


def factor(path):
    ours = factor_of(fbmodel.compile(path).run(X))
    stock = onnxruntime.InferenceSession(os.path.realpath(path)).run(["y"], X)[0]
    assert stock[0, 0] == ours
    return ours


@pytest.mark.parametrize("beside_link", ["nothing", "link", "copy"])
def test_saving_through_a_link(beside_link):
    save(2, "v2/m.onnx")
    os.symlink("../v2/m.onnx", "live/m.onnx")
    if beside_link == "link":
        os.symlink("../v2/m.onnx.data", "live/m.onnx.data")
    elif beside_link == "copy":
        Path("live/m.onnx.data").write_bytes(Path("v2/m.onnx.data").read_bytes())
    for new in (3, 4):
        save(new, "live/m.onnx")
        assert factor("v2/m.onnx") == factor("live/m.onnx") == new
    assert os.path.islink("live/m.onnx")
    assert len(os.listdir("v2")) == 2


def test_a_link_that_is_pointed_elsewhere_finds_the_data_there():
    os.mkdir("v3")
    os.symlink("../v2/m.onnx", "live/m.onnx")
    save(2, "live/m.onnx")
    save(3, "v3/m.onnx")
    os.remove("live/m.onnx")
    os.symlink("../v3/m.onnx", "live/m.onnx")
    assert factor("live/m.onnx") == 3


def test_the_data_of_the_source_is_spared(caplog):
    save(2, "m.onnx")
    Path("old.onnx").write_bytes(Path("m.onnx").read_bytes())
    with fbmodel.load("old.onnx", mode="cow") as loaded:
        for weight in loaded.tensors.values():
            weight *= 2
        fbmodel.save(loaded, "m.onnx", external_data=True)
    assert (factor("old.onnx"), factor("m.onnx")) == (2, 4)
    assert "m.onnx.1.data" in caplog.text


def test_a_link_under_another_name():
    save(2, "v2/m.onnx")
    os.symlink("m.onnx", "v2/current.onnx")
    save(3, "v2/current.onnx")
    assert factor("v2/m.onnx") == factor("v2/current.onnx") == 3
    assert sorted(os.listdir("v2")) == ["current.onnx", "m.onnx", "m.onnx.data"]


def test_the_data_of_a_renamed_model_is_spared():
    save(2, "m.onnx")
    os.rename("m.onnx", "old.onnx")
    for new in (3, 4):
        save(new, "m.onnx")
        assert (factor("old.onnx"), factor("m.onnx")) == (2, new)
    assert sorted(Path().glob("*.data")) == [Path("m.onnx.1.data"), Path("m.onnx.data")]


def test_data_that_is_shared_through_a_link_is_spared():
    save(2, "live/m.onnx")
    Path("v2/m.onnx").write_bytes(Path("live/m.onnx").read_bytes())
    os.symlink("../live/m.onnx.data", "v2/m.onnx.data")
    save(3, "v2/m.onnx")
    assert (factor("live/m.onnx"), factor("v2/m.onnx")) == (2, 3)


def test_remote_data_is_spared_too():
    memory = optional("fsspec").filesystem("memory")
    save(2, "memory://pair/m.onnx")
    memory.mv("/pair/m.onnx", "/pair/old.onnx")
    for new in (3, 4):
        save(new, "memory://pair/m.onnx")
    found = [fbmodel.load(f"memory://pair/{name}.onnx").tensors["first"][0, 0] for name in ("old", "m")]
    assert (found, len(memory.ls("/pair"))) == ([2, 4], 4)
    memory.rm("/pair", recursive=True)


def test_remote_data_that_a_copy_of_the_graph_names_stays():
    memory = optional("fsspec").filesystem("memory")
    save(2, "memory://copied/m.onnx")
    memory.cp("/copied/m.onnx", "/copied/m.onnx.bak")
    save(3, "memory://copied/m.onnx")
    assert fbmodel.load("memory://copied/m.onnx.bak").tensors["first"][0, 0] == 2
    memory.rm("/copied", recursive=True)


def test_new_data_is_as_private_as_its_graph():
    fbmodel.save(scaling(2), "m.onnx")
    os.chmod("m.onnx", 0o600)
    save(3, "m.onnx")
    assert stat.S_IMODE(os.stat("m.onnx.data").st_mode) == 0o600


def test_a_device_has_no_place_for_data():
    with pytest.raises(fbmodel.SerializationError, match="second file"):
        fbmodel.save(scaling(2), os.devnull, format="onnx", external_data=True)
