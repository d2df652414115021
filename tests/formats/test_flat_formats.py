"""What holds for every format that stores only tensors and metadata."""

import io
import mmap
import random

import numpy as np
import pytest

import fbmodel
from fbmodel.errors import FbmodelError, LimitError, SerializationError, TruncatedFileError
from fbmodel.formats.registry import codec_for
from fbmodel.ir.model import Model
from fbmodel.ir.module import Module
from fbmodel.ir.tensors import LazyTensor, PackedTensor, to_array
from tests.support import optional

MUTATIONS = 1000
WRITABLE = ["safetensors", "gguf", "npz"]
WEIGHT = np.arange(24, dtype=np.float32).reshape(4, 6)


def write(path, arrays, **options):
    if path.suffix == ".pt":
        torch = optional("torch")
        torch.save({name: torch.from_numpy(array.copy()) for name, array in arrays.items()}, path)
    else:
        fbmodel.save(arrays, path, **options)
    return path


@pytest.fixture(params=WRITABLE)
def target(request, tmp_path):
    return tmp_path / f"m.{request.param}"


@pytest.fixture(params=[*WRITABLE, "pt"])
def path(request, tmp_path):
    return tmp_path / f"m.{request.param}"


def test_any_layout_keeps_its_values_and_order(target):
    arrays = {
        "odd": np.arange(3, dtype=np.int8),
        "transposed": WEIGHT.T,
        "stepped": WEIGHT[:, ::2],
        "reversed": WEIGHT[::-1],
        "broadcast": np.broadcast_to(np.float64(2), (2, 3)),
        "big-endian": WEIGHT.astype(">f4"),
        "scalar": np.array(3.0),
        "empty": np.zeros((0, 4), np.int32),
        "tied": WEIGHT,
        "tied/é 中": WEIGHT,
    }
    result = fbmodel.save(arrays, target)
    loaded = fbmodel.load(target).tensors
    assert list(loaded) == list(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded[name], array.astype(array.dtype.name), strict=True)
        assert loaded[name].flags.aligned
    assert result.total_bytes == target.stat().st_size
    assert result.tensor_bytes == sum(array.nbytes for array in arrays.values())
    fbmodel.verify(target)


def test_signs_survive(path):
    arrays = {"u": np.array([0, 200, 255], np.uint8), "i": np.array([-128, -56, 127], np.int8)}
    loaded = fbmodel.load(write(path, arrays, allow_loss=path.suffix == ".gguf")).tensors
    assert loaded["u"].tolist() == [0, 200, 255]
    assert loaded["i"].tolist() == [-128, -56, 127]
    assert loaded["u"].dtype == (np.int16 if path.suffix == ".gguf" else np.uint8)


def test_tensors_are_read_only_views_of_the_file(path):
    view = fbmodel.load(write(path, {"w": WEIGHT})).tensors["w"]
    with pytest.raises(ValueError, match="read-only"):
        view[0, 0] = 1
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as shared:
        start = shared.find(WEIGHT.tobytes())
        shared[start : start + 4] = np.float32(-7).tobytes()
    assert view[0, 0] == -7


def test_cow_views_are_writable_and_leave_the_file(path):
    before = write(path, {"w": WEIGHT}).read_bytes()
    loaded = fbmodel.load(path, mode="cow")
    loaded.tensors["w"][0, 0] = 9
    assert loaded.tensors["w"][0, 0] == 9
    assert path.read_bytes() == before


def test_loading_and_describing_read_no_weights(path):
    class Counting(fbmodel.InputFile):
        count = 0

        def __init__(self, data):
            self.name, self.size, self.mode, self._data = "counted", len(data), "mmap", data

        def read(self, offset, length):
            self.count += length
            return np.frombuffer(self._data, np.uint8, length, offset)

    source = Counting(write(path, {"a": WEIGHT, "big": np.ones(1 << 20, np.float32)}).read_bytes())
    tensors = fbmodel.load(source).tensors
    assert str(tensors.info("big")) == "float32[1048576]"
    assert source.count < 400_000
    np.testing.assert_array_equal(tensors["a"], WEIGHT)


def test_a_cut_file_is_called_truncated(path):
    data = write(path, {"w": np.ones(4096, np.float32)}).read_bytes()
    with pytest.raises(TruncatedFileError):
        fbmodel.load(data[: len(data) * 9 // 10])


@pytest.mark.parametrize("limit", [{"max_tensors": 1}, {"max_rank": 1}])
def test_limits_hold(path, limit):
    with pytest.raises(LimitError, match=next(iter(limit))):
        fbmodel.load(write(path, {"a": WEIGHT, "b": WEIGHT}), limits=fbmodel.Limits(**limit))


def test_saving_over_the_source_keeps_earlier_views(target):
    loaded = fbmodel.load(write(target, {"w": WEIGHT}))
    before = target.read_bytes()
    fbmodel.save(loaded, target)
    assert target.read_bytes() == before
    np.testing.assert_array_equal(loaded.tensors["w"], WEIGHT)


def test_a_stream_gets_the_same_bytes_and_progress_reaches_the_total(target):
    stream, reports = io.BytesIO(), []
    fbmodel.save({"w": WEIGHT}, stream, format=target.suffix[1:], progress=lambda *r: reports.append(r))
    assert stream.getvalue() == write(target, {"w": WEIGHT}).read_bytes()
    assert reports[-1] == (96, 96)


def test_a_model_without_tensors(target):
    assert len(fbmodel.load(write(target, {})).tensors) == 0


def test_a_failed_save_leaves_the_old_file(target):
    before = write(target, {"w": WEIGHT}).read_bytes()
    with pytest.raises(ZeroDivisionError):
        fbmodel.save({"a": WEIGHT, "b": LazyTensor("float32", [2], lambda: 1 / 0)}, target)
    assert target.read_bytes() == before


def test_losses_are_named_and_need_the_option(target):
    root = Module("Net")
    root.add_parameter("w", WEIGHT)
    nibbles = PackedTensor("int4", [3], b"\xcc\x0c")
    model = Model({"n": nibbles}, module=root, assets={"config.json": b"{}"}, metadata={"k": {"a": None}})
    with pytest.raises(SerializationError, match=r"module tree.*int4.*'n'.*config\.json.*'k'.*allow_loss"):
        fbmodel.save(model, target)
    assert not target.exists()
    loaded = fbmodel.load(write(target, model, allow_loss=True))
    np.testing.assert_array_equal(loaded.tensors["w"], WEIGHT)
    np.testing.assert_array_equal(loaded.tensors["n"], np.full(3, -4, np.int8), strict=True)
    marked = {"format": "pt"} if target.suffix == ".safetensors" else {}
    assert dict(loaded.metadata) == ({} if target.suffix == ".npz" else {"k": '{"a": null}'} | marked)


def test_a_graph_is_a_named_loss(target):
    builder = fbmodel.GraphBuilder()
    builder.output(builder.op("Relu", builder.input("x", "float32", [2])), "y")
    with pytest.raises(SerializationError, match="the graph"):
        fbmodel.save(builder.model(), target)


def test_every_dtype_is_kept_or_named_as_a_loss(target):
    for dtype in fbmodel.DType:
        if dtype.block_size > 1:
            continue
        array = np.array(["a", "é"] if dtype is fbmodel.DType.STRING else [1, 1, 1, 1]).astype(dtype.numpy)
        try:
            fbmodel.save({"t": array}, target)
            refusal = ""
        except SerializationError as error:
            refusal = str(error)
            fbmodel.save({"t": array}, target, allow_loss=True)
        loaded = fbmodel.load(target, mode="read").tensors
        if f"the {dtype} tensors" in refusal:
            assert not loaded
            continue
        stored = loaded.info("t").dtype
        assert f"{dtype}, stored as {stored}" in refusal if refusal else stored is dtype
        assert to_array(loaded["t"]).tolist() == array.tolist()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "LFS pointer.*git lfs pull"),
        (b"<!DOCTYPE html><html><body>Sign in</body></html>", "HTML page.*direct link"),
        (b"", "empty"),
    ],
)
def test_a_failed_download_is_explained(tmp_path, content, message):
    (tmp_path / "model.safetensors").write_bytes(content)
    for source in (tmp_path / "model.safetensors", tmp_path):
        with pytest.raises(fbmodel.UnsupportedFormatError, match=rf"model\.safetensors: .*{message}"):
            fbmodel.load(source)


def test_converting_takes_little_private_memory(tmp_path, python):
    block = np.ones(8 << 20, np.float32)
    fbmodel.save({f"w{index}": block for index in range(6)}, tmp_path / "m.safetensors")
    script = """
        import fbmodel
        from tests.support import private_bytes

        before, seen = private_bytes(), []
        for source, target in [("m.safetensors", "m.fbm"), ("m.fbm", "m.gguf"), ("m.gguf", "m.npz")]:
            fbmodel.convert(source, target, progress=lambda *_: seen.append(private_bytes()))
        print(max(seen) - before)
    """
    assert int(python(script)) < block.nbytes // 2
    for file in tmp_path.iterdir():
        file.unlink()


def sample(kind):
    arrays = {"w": WEIGHT, "i": np.arange(3, dtype=np.int8), "e": np.zeros((0, 2))}
    stream = io.BytesIO()
    if kind in ("safetensors", "gguf"):
        nested = {"t": ["a", "b"], "n": [[1], [[2.0]]], "general.alignment": 8} if kind == "gguf" else {}
        blocks = {"q": PackedTensor("q8_0", [32], bytes(34))} if kind == "gguf" else {}
        fbmodel.save(arrays | blocks, stream, format=kind, metadata={"k": "v"} | nested)
    elif kind == "npy":
        np.save(stream, np.asfortranarray(WEIGHT))
    elif kind.startswith("savez"):
        getattr(np, kind)(stream, **arrays, s=np.array(["ab", "c"]), b=WEIGHT.astype(">f4"))
    else:
        torch = optional("torch")
        weight = torch.from_numpy(WEIGHT)
        checkpoint = {"m": {"w": weight, "t": weight.T[1:]}, "step": 3, "betas": (0.9, None)}
        torch.save(checkpoint, stream, _use_new_zipfile_serialization=kind == "pytorch")
    return stream.getvalue()


def mutated(data, generator):
    changed = bytearray(data)
    for _ in range(generator.choice([1, 1, 2, 4])):
        place = generator.randrange(len(changed))
        match generator.randrange(5):
            case 0:
                changed[place] ^= 1 << generator.randrange(8)
            case 1:
                changed[place] = generator.choice(b'\x00\xff\x7f019-.e"[]{},')
            case 2:
                changed[place : place + 4] = generator.choice([b"\xff" * 4, bytes(4), b"9e99"])
            case 3:
                start = generator.randrange(len(changed))
                changed[place : place + 8] = changed[start : start + 8]
            case 4:
                del changed[place : place + generator.randrange(1, 4)]
    return bytes(changed)


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        ("safetensors", "safetensors"),
        ("gguf", "gguf"),
        ("npy", "npz"),
        ("savez", "npz"),
        ("savez_compressed", "npz"),
        ("pytorch", "pytorch"),
        ("legacy", "pytorch"),
    ],
)
def test_mutated_files_load_or_raise_our_errors(kind, format):
    data, generator, refused = sample(kind), random.Random(kind), 0
    codec = codec_for(fbmodel.GraphDumpFormat(format))
    for _ in range(MUTATIONS):
        try:
            config = fbmodel.GraphLoadConfig(verify=generator.random() < 0.2)
            model = codec.read(fbmodel.InputFile(mutated(data, generator)), config).model
            dict(model.metadata)
            for name, tensor in model.tensors.items():
                assert tensor.shape == model.tensors.info(name).shape
        except FbmodelError:
            refused += 1
    assert 0 < refused < MUTATIONS
