"""Saving and loading tensors, metadata and assets."""

import gc
import gzip
import io
import os

import ml_dtypes
import numpy as np
import pytest

import fbmodel
from fbmodel import DType, LazyTensor, ValidationError
from fbmodel.ir.tensors import as_tensor, stored_bytes
from tests.models import full_model, plain, saved, tensor_of

X = np.arange(24, dtype="f4").reshape(4, 6)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.fbm"


@pytest.mark.parametrize("mode", ["mmap", "cow", "read"])
@pytest.mark.parametrize("verify", [False, True])
def test_every_feature_and_dtype_comes_back(path, mode, verify):
    model = full_model(DType)
    fbmodel.save(model, path)
    fbmodel.verify(path)
    loaded = fbmodel.load(path, mode=mode, verify=verify)
    assert plain(loaded.model) == plain(model)
    assert saved(loaded) == path.read_bytes()


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_each_dtype_is_a_view_or_a_packed_tensor(dtype):
    tensors = fbmodel.load(saved({"t": tensor_of(dtype)})).tensors
    assert isinstance(tensors["t"], fbmodel.PackedTensor if dtype.is_packed else np.ndarray)
    assert tensors.info("t").dtype is dtype
    assert stored_bytes(tensors["t"]).tobytes() == stored_bytes(as_tensor(tensor_of(dtype))).tobytes()


@pytest.mark.parametrize("verify", [False, True])
def test_tensors_are_read_only_views_of_one_memmap(path, verify):
    fbmodel.save({"a": X, "b": X + 1}, path)
    tensors = fbmodel.load(path, verify=verify).tensors
    assert isinstance(tensors["a"].base, np.memmap)
    assert tensors["a"].base is tensors["b"].base
    with pytest.raises(ValueError, match="read-only"):
        tensors["a"][0] = 1
    with pytest.raises(ValueError, match="WRITEABLE"):
        tensors["a"].flags.writeable = True


def test_cow_writes_stay_in_the_process(path):
    fbmodel.save({"a": X}, path)
    before, loaded = path.read_bytes(), fbmodel.load(path, mode="cow")
    loaded.tensors["a"][0, 0] = 99
    assert fbmodel.load(saved(loaded)).tensors["a"][0, 0] == 99
    assert path.read_bytes() == before


def test_the_same_memory_is_stored_once_and_equal_values_are_not(path):
    result = fbmodel.save({"a": X, "b": X, "view": X[:], "copy": X.copy(), "flat": X.ravel()}, path)
    assert result.tensor_bytes == 3 * X.nbytes
    tensors = fbmodel.load(path).tensors
    assert tensors["a"] is tensors["b"] is tensors["view"]
    assert not np.shares_memory(tensors["a"], tensors["copy"])


@pytest.mark.parametrize(
    "array",
    [
        X.T,
        X[:, ::2],
        X[::-1],
        np.broadcast_to(X[0], (3, 6)),
        np.array(3.0),
        np.float32(2),
        X[:0],
        X.astype(">f4"),
    ],
)
def test_any_layout_gives_equal_values(array):
    before = array.tobytes()
    loaded = fbmodel.load(saved({"x": array, "square": X[:4, :4], "turned": X[:4, :4].T})).tensors
    assert loaded["x"].shape == array.shape
    assert loaded["x"].tobytes() == np.asarray(array, array.dtype.newbyteorder("<")).tobytes()
    assert np.array_equal(loaded["turned"], loaded["square"].T)
    assert array.tobytes() == before


@pytest.mark.parametrize("count", [3, 4096])
def test_int4_is_packed_and_keeps_its_sign(count):
    tensor = fbmodel.load(saved({"q": np.full(count, -4, ml_dtypes.int4)})).tensors["q"]
    assert tensor.data.size == (count + 1) // 2
    assert tensor.unpack().tolist() == [-4] * count


@pytest.mark.parametrize("alignment", [64, 16, 4096])
def test_tensors_are_aligned(path, alignment):
    options = {} if alignment == 64 else {"alignment": alignment}
    fbmodel.save({"a": np.zeros(3, "u1"), "b": np.zeros(4, "f4")}, path, **options)
    assert [tensor.ctypes.data % alignment for tensor in fbmodel.load(path).tensors.values()] == [0, 0]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ({"a": np.array([object()])}, {}, "tensor 'a'.*object"),
        ({1: X}, {}, "must be strings"),
        ({"a": np.ma.array([1], mask=[True])}, {}, "mask"),
        ({"a": [1, 2]}, {}, "expected an array"),
        ({"a": np.zeros(1, "M8[s]")}, {}, "datetime"),
        ({"a": np.zeros(1, "i4,f4")}, {}, "cannot be stored"),
        ({"\ud800": X}, {}, "Unicode"),
        ([X], {}, "a model or a dict"),
        ({}, {"metadata": {"k": {1, 2}}}, "metadata 'k'.*set"),
        ({}, {"metadata": {"k": {1: 2}}}, "string keys"),
        ({}, {"metadata": {1: 2}}, "must be strings"),
        ({}, {"assets": {"a": "text"}}, "asset 'a'.*bytes"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(model, options, message):
    file = io.BytesIO()
    with pytest.raises(ValidationError, match=message):
        fbmodel.save(model, file, **options)
    assert file.getvalue() == b""


def test_a_file_can_be_saved_over_itself(path):
    fbmodel.save({"a": X}, path)
    loaded = fbmodel.load(path)
    earlier = loaded.tensors["a"]
    fbmodel.save(loaded, path, metadata={"rev": 2})
    assert np.array_equal(earlier, X)
    assert np.array_equal(fbmodel.load(path).tensors["a"], X)
    assert (dict(fbmodel.load(path).metadata), dict(loaded.metadata)) == ({"rev": 2}, {})


def test_three_processes_write_identical_bytes(python, tmp_path):
    script = "import sys, fbmodel, tests.models as m; fbmodel.save(m.full_model(), sys.argv[1])"
    for name in "abc":
        python(script, name)
    assert len({(tmp_path / name).read_bytes() for name in "abc"}) == 1


def test_the_content_hash_covers_the_weights(path):
    result = fbmodel.save({"a": X}, path)
    assert result.content_hash == fbmodel.load(path).content_hash
    assert result.content_hash != fbmodel.save({"a": X + 1}, io.BytesIO()).content_hash
    assert (result.total_bytes, result.params) == (path.stat().st_size, ("a",))


def test_metadata_keeps_its_types():
    values = {
        "plain": [None, True, 1, 2**70, -0.0, 1.0, float("inf"), "é\0", b"\xff"],
        "nested": {"bytes": {"tuple": (1, [2])}, "": {}},
        "scalars": [np.uint8(3), np.float32(0.1), np.float64(2), np.bool_(True), ml_dtypes.bfloat16(1)],
        "arrays": [np.arange(3, dtype="u2"), np.zeros((0, 2), "f2"), np.array(1.5), np.array(["a"], "T")],
    }
    assert repr(dict(fbmodel.load(saved({}, metadata=values)).metadata)) == repr(values)


def test_long_metadata_and_assets_stay_out_of_the_index(path):
    tokens = [f"token{number}" for number in range(150_000)]
    fbmodel.save({"a": X}, path, metadata={"tokens": tokens}, assets={"vocab.txt": b"x" * 5000})
    loaded = fbmodel.load(path, limits=fbmodel.Limits(max_index_bytes=4096))
    assert loaded.metadata["tokens"] == tokens
    assert loaded.assets["vocab.txt"] == b"x" * 5000


def test_missing_names_and_files(path):
    with pytest.raises(FileNotFoundError):
        fbmodel.load(path)
    fbmodel.save({"a": X, "": X}, path)
    tensors = fbmodel.load(path).tensors
    for name in ("b", 3, "\ud800"):
        assert name not in tensors
        with pytest.raises(KeyError):
            tensors[name]
    assert tensors[""] is tensors["a"]


def test_buffers_are_loaded_without_a_copy():
    buffer = np.frombuffer(bytearray(saved({"a": X})), np.uint8)
    assert np.shares_memory(fbmodel.load(buffer).tensors["a"], buffer)
    assert not np.shares_memory(fbmodel.load(buffer, mode="cow").tensors["a"], buffer)


@pytest.mark.parametrize(("opener", "mode"), [(open, "wb"), (open, "ab"), (gzip.open, "wb")])
def test_streams_are_used_from_their_position(path, opener, mode):
    with opener(path, mode) as stream:
        stream.write(b"abc")
        fbmodel.save({"a": X}, stream)
    with opener(path, "rb") as stream:
        assert stream.read(3) == b"abc"
        loaded = fbmodel.load(stream)
        assert stream.read() == saved({"a": X})
    assert np.array_equal(loaded.tensors["a"], X)


def test_a_pipe_can_be_written_and_read():
    read_end, write_end = os.pipe()
    with open(write_end, "wb") as writer:
        fbmodel.save({"a": X}, writer)
    with open(read_end, "rb") as reader:
        assert np.array_equal(fbmodel.load(reader).tensors["a"], X)


def test_lazy_tensors_that_reuse_memory_are_not_tied():
    scratch = np.zeros(4, "f4")

    def fill(value):
        scratch[:] = value
        return scratch

    tensors = {str(n): LazyTensor("float32", [4], lambda n=n: fill(n)) for n in range(3)}
    assert [t.tolist() for t in fbmodel.load(saved(tensors)).tensors.values()] == [[n] * 4 for n in range(3)]


def test_progress_runs_up_to_the_total():
    calls = []
    saved({"a": np.zeros(30 << 20, "u1"), "b": X}, progress=lambda *call: calls.append(call))
    assert calls == sorted(calls)
    assert calls[-1] == ((30 << 20) + X.nbytes,) * 2
    assert len(set(calls)) > 3


def test_ten_thousand_views_hold_one_descriptor_which_goes_without_a_collection(path):
    model = full_model().replace(tensors={f"t{n}": np.array([n]) for n in range(10_000)})
    fbmodel.save(model, path)
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    gc.disable()
    try:
        with fbmodel.load(path, verify=True) as loaded:
            str(loaded.graph), dict(loaded.metadata), dict(loaded.assets)
            views = list(loaded.tensors.values())
        assert len(os.listdir("/proc/self/fd")) == before + 1
        assert views[-1][0] == 9_999
        del views
        assert len(os.listdir("/proc/self/fd")) == before
    finally:
        gc.enable()


def test_the_core_imports_no_optional_package_until_one_is_needed(python, path):
    fbmodel.save({"f": X, "h": np.ones((2, 3), ml_dtypes.bfloat16), "q": tensor_of(DType.FLOAT8_E5M2)}, path)
    printed = python("""
        import sys, fbmodel
        tensors = fbmodel.load("m.fbm").tensors
        tensors["f"], tensors.info("h")
        print([name for name in "ml_dtypes onnx torch rich click fsspec".split() if name in sys.modules])
        print(tensors["h"].dtype, tensors["h"].shape, tensors["q"].dtype)
    """)
    assert printed.splitlines() == ["[]", "bfloat16 (2, 3) float8_e5m2"]


def test_a_missing_package_names_its_extra(python):
    printed = python("""
        import sys, fbmodel, tests.models
        sys.modules["onnx"] = sys.modules["onnxruntime"] = None
        model = tests.models.blocks_model()
        fbmodel.save(model, "m.fbm")
        loaded = fbmodel.load("m.fbm")
        for use in (loaded.graph_compile, loaded.graph_compile_ahead, lambda: fbmodel.save(model, "m.onnx"),
                    lambda: fbmodel.export_onnx(model)):
            try:
                use()
            except fbmodel.MissingDependencyError as error:
                print(str(error).split()[-1])
    """)
    assert printed.split() == ["[onnx]"] * 4
