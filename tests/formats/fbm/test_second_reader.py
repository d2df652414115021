"""The C++ reader, built from flatc's output, must find what we find."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import fbmodel
from fbmodel.ir.tensors import stored_bytes
from tests.foreign import save_base, save_chain
from tests.formats.fbm.planned import overlay_pair, prepared
from tests.hostile import Crafted, resealed
from tests.models import blocks_model, full_model, saved
from tests.support import ROOT, program

TYPED = ("float32", "float64", "int8", "int32", "int64")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder, flatc = tmp_path_factory.mktemp("cpp"), Path(program("flatc"))
    subprocess.run([flatc, "--cpp", "--scoped-enums", ROOT / "schema/fbmodel.fbs"], cwd=folder, check=True)
    flags = ["-std=c++17", "-O2", "-Wall", "-Werror", "-I.", "-isystem", flatc.parent.parent / "include"]
    source = ROOT / "tools/cpp_reader/read_tensor.cpp"
    subprocess.run([program("c++"), *flags, source, "-o", "read_tensor"], cwd=folder, check=True)

    def run(*arguments):
        done = subprocess.run([folder / "read_tensor", *arguments], capture_output=True, text=True)
        return done.stdout.splitlines() if done.returncode == 0 else done.stderr.strip()

    return run


def assert_same_tensors(read, path):
    tensors = fbmodel.load(path).tensors
    assert read(path) == [f"{len(tensors)} named tensors"]
    for name, tensor in tensors.items():
        dtype, shape, values = read(path, name)
        info = tensors.info(name)
        assert (dtype, tuple(map(int, shape.split()))) == (info.dtype.name, info.shape)
        expected = tensor.reshape(-1) if str(info.dtype) in TYPED else stored_bytes(tensor)
        assert list(map(float, values.split())) == list(map(float, expected[:8]))


@pytest.mark.parametrize(
    "model", [full_model(fbmodel.DType), blocks_model(), {}], ids=["full", "blocks", "empty"]
)
def test_it_prints_the_same_values(read, tmp_path, model):
    fbmodel.save(model, tmp_path / "m.fbm")
    assert_same_tensors(read, tmp_path / "m.fbm")
    assert read(tmp_path / "m.fbm", "absent") == "no tensor has that name"


@pytest.mark.parametrize("golden", [None, "v1-prepared-16.fbm", "v1-prepared-8.fbm"])
def test_it_puts_every_interleaved_value_in_its_place(read, tmp_path, golden):
    path = tmp_path / "m.fbm"
    path.write_bytes((ROOT / "tests/golden" / golden).read_bytes() if golden else prepared())
    assert_same_tensors(read, path)
    for name, tensor in fbmodel.load(path).tensors.items():
        assert list(map(float, read(path, name, "1000000")[2].split())) == tensor.ravel().tolist()


def test_it_refuses_lanes_that_do_not_add_up(read, tmp_path):
    crafted = Crafted(prepared())
    crafted["blockings"]["input_block"][0] = 64
    for data, problem in (
        (resealed(prepared(), required_features=9), "needs a newer reader"),
        (resealed(prepared(), required_features=0), "do not match the feature bits"),
        (crafted.sealed(), "does not fit its lanes"),
    ):
        (tmp_path / "m.fbm").write_bytes(data)
        assert problem in read(tmp_path / "m.fbm", "padded")


def test_it_finds_what_an_overlay_borrows(read, tmp_path):
    assert_same_tensors(read, overlay_pair(tmp_path))
    assert_same_tensors(read, ROOT / "tests/golden/v1-overlay.fbm")
    fbmodel.save({"w": np.ones(2)}, tmp_path / "base.fbm", allow_loss=True)
    assert read(tmp_path / "tuned.fbm", "padded") == "the base does not have the tensor"
    (tmp_path / "tuned.fbm").write_bytes(
        resealed((tmp_path / "tuned.fbm").read_bytes().replace(b"base.fbm", b"../e.fbm"))
    )
    assert "outside the overlay's folder" in read(tmp_path / "tuned.fbm", "padded")


@pytest.mark.parametrize("form", ["single", "gguf"])
def test_it_finds_what_is_borrowed_from_another_format(read, tmp_path, form):
    _, middle, top = save_chain(tmp_path, form)
    assert_same_tensors(read, middle)
    assert_same_tensors(read, top)
    save_base(tmp_path, form, metadata={"note": "moves every tensor"})
    assert read(top, "body") == "the header of the base has changed"


def test_its_checks_can_fail(read, tmp_path):
    crafted = Crafted(saved(blocks_model()))
    crafted.data[crafted.index.span("dims")[0] - 1] = 0x7F
    for data, problem in ((crafted.data, "catalog is damaged"), (crafted.sealed(), "not a valid FlatBuffer")):
        (tmp_path / "m.fbm").write_bytes(data)
        assert problem in read(tmp_path / "m.fbm")


@pytest.mark.heavy
def test_tensors_past_two_and_four_gibibytes_are_read_back_whole(read, tmp_path):
    path, rows = tmp_path / "m.fbm", np.arange(2049, dtype="i4")[:, None]
    tensors = {"over two": np.broadcast_to(rows, (2049, 1 << 18)), "past two": np.array([1.5, 2.5])}
    tensors |= {"filler": np.broadcast_to(np.int8(-1), (1 << 31,)), "past four": np.arange(5)}
    try:
        fbmodel.save(tensors, path)
        fbmodel.verify(path)
        loaded = fbmodel.load(path).tensors
        assert loaded["past four"].ctypes.data - loaded["past four"].base.ctypes.data > 1 << 32
        assert np.array_equal(loaded["over two"].min(axis=1), loaded["over two"].max(axis=1))
        assert np.array_equal(loaded["over two"][:, -1:], rows)
        assert (loaded["past two"].tolist(), loaded["past four"].tolist()) == ([1.5, 2.5], [0, 1, 2, 3, 4])
        assert_same_tensors(read, path)
    finally:
        path.unlink(missing_ok=True)
