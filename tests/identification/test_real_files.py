"""Files written by each format's own library, under names that say nothing."""

import io
import json
import os
import pickle
import sysconfig
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest

import fbmodel
from fbmodel import GraphDumpFormat, Identification, identify
from tests.support import optional

WEIGHTS = {f"layer.{n}.weight": np.full((16, 32), n, np.float32) for n in range(12)}


def write_fbmodel(path):
    fbmodel.save(WEIGHTS, path)


def write_safetensors(path):
    optional("safetensors.numpy").save_file(WEIGHTS, path, metadata={"note": '"data_offsets":[0,99999999]'})


def write_gguf(path, tokens=0, **options):
    gguf = optional("gguf")
    writer = gguf.GGUFWriter(path, "llama", **options)
    if tokens:
        writer.add_token_list([f"tok{n * 7919 % 10 ** (n % 7)}" for n in range(tokens)])
        writer.add_token_types([1] * tokens)
        writer.add_token_merges([f"a{n} b" for n in range(tokens)])
        writer.add_eos_token_id(2)
        writer.add_custom_alignment(256)
    for name, array in WEIGHTS.items():
        writer.add_tensor(name, array)
    quantized = gguf.quantize(np.ones((256, 32), np.float32), gguf.GGMLQuantizationType.Q8_0)
    writer.add_tensor("output.weight", quantized, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf_with_vocabulary(path):
    write_gguf(path, tokens=3000)


def write_big_endian_gguf(path):
    write_gguf(path, endianess=optional("gguf").GGUFEndian.BIG)


def onnx_model(**fields):
    onnx = optional("onnx")
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [16, 32]) for name in "XY")
    weight = onnx.numpy_helper.from_array(WEIGHTS["layer.1.weight"], "W")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Add", ["X", "W"], ["Y"])], "g", [x], [y], [weight])
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)], **fields)


def write_onnx(path):
    path.write_bytes(onnx_model(ir_version=10, producer_name="test").SerializeToString())


def write_ort(path):
    runtime = optional("onnxruntime")
    options = runtime.SessionOptions()
    options.optimized_model_filepath = str(path)
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.save_model_format", "ORT")
    runtime.InferenceSession(onnx_model(ir_version=10).SerializeToString(), options)


def layers(count=150):
    """Enough tensors that a zip's directory is not read whole."""
    torch = optional("torch")
    return torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(count)))


def write_pytorch(path, **options):
    optional("torch").save(layers().state_dict(), path, **options)


def write_legacy_pytorch(path):
    write_pytorch(path, _use_new_zipfile_serialization=False)


def write_legacy_pytorch_in_frames(path):
    write_pytorch(path, _use_new_zipfile_serialization=False, pickle_protocol=4)


def write_torchscript(path):
    optional("torch").jit.script(layers()).save(str(path))


def write_torch_mobile(path):
    torch = optional("torch")
    torch.jit.save_jit_module_to_flatbuffer(torch.jit.script(layers(1)), str(path))


def write_torch_export(path):
    torch = optional("torch")
    with path.open("wb") as stream:
        torch.export.save(torch.export.export(layers(1), (torch.ones(2),)), stream)


def write_torch_package(path):
    with optional("torch.package").PackageExporter(str(path)) as exporter:
        exporter.extern("**")
        exporter.save_pickle("model", "data.pkl", layers())


def write_npy(path):
    with path.open("wb") as stream:
        np.save(stream, np.arange(3))


def write_npz(path):
    with path.open("wb") as stream:
        np.savez_compressed(stream, **WEIGHTS)


def write_hdf5(path):
    with optional("h5py").File(path, "w") as file:
        file["weight"] = np.arange(3)


@pytest.fixture
def written(tmp_path):
    def write(writer):
        with warnings.catch_warnings(action="ignore"):
            writer(tmp_path / "blob")
        return tmp_path / "blob"

    return write


@pytest.mark.parametrize(
    ("writer", "kind", "format", "version"),
    [
        (write_fbmodel, "fbmodel", "fbmodel", "1"),
        (write_safetensors, "safetensors", "safetensors", None),
        (write_gguf, "gguf", "gguf", "3"),
        (write_gguf_with_vocabulary, "gguf", "gguf", "3"),
        (write_big_endian_gguf, "gguf", "gguf", "3"),
        (write_onnx, "onnx", "onnx", "10"),
        (write_ort, "ort", None, None),
        (write_pytorch, "pytorch", "pytorch", "3"),
        (write_legacy_pytorch, "pytorch", "pytorch", "legacy"),
        (write_legacy_pytorch_in_frames, "pytorch", "pytorch", "legacy"),
        (write_torchscript, "torchscript", None, "3"),
        (write_torch_mobile, "torch-mobile", None, None),
        (write_torch_export, "torch-export", None, "0"),
        (write_torch_package, "torch-package", None, "6"),
        (write_npy, "npy", "npz", "1.0"),
        (write_npz, "npz", "npz", None),
        (write_hdf5, "hdf5", None, "0"),
    ],
)
def test_kind_format_and_version(written, writer, kind, format, version):
    path = written(writer)
    expected = Identification(kind, format and GraphDumpFormat(format), version)
    assert identify(path) == expected
    assert identify(io.BytesIO(path.read_bytes())) == expected


@pytest.mark.parametrize(
    "writer",
    [write_fbmodel, write_safetensors, write_gguf, write_gguf_with_vocabulary, write_big_endian_gguf],
)
def test_a_cut_file_gives_both_sizes(written, writer):
    whole = written(writer).read_bytes()
    kept = len(whole) - 300
    assert identify(whole[:kept]).problem.startswith(f"truncated, {kept:,} of {len(whole):,} bytes")


@pytest.mark.parametrize(
    "writer",
    [
        write_fbmodel,
        write_safetensors,
        write_gguf_with_vocabulary,
        write_onnx,
        write_npz,
        write_pytorch,
        write_torchscript,
        write_torch_export,
        write_torch_package,
    ],
)
def test_a_cut_anywhere_is_noticed_and_keeps_the_kind(written, writer):
    whole = written(writer).read_bytes()
    kind = identify(whole).kind
    for kept in [*range(100, len(whole), len(whole) // 40), len(whole) - 1]:
        found = identify(whole[:kept])
        assert (found.kind, (found.problem or "")[:9]) == (kind, "truncated"), kept


@pytest.mark.parametrize(
    "writer",
    [write_fbmodel, write_safetensors, write_gguf_with_vocabulary, write_onnx, write_npz, write_pytorch],
)
def test_no_damage_makes_it_raise(written, writer):
    whole = np.fromfile(written(writer), np.uint8)
    random = np.random.default_rng(0)
    for _ in range(300):
        damaged = whole.copy()
        damaged[random.integers(-300, 300, 3)] = random.choice([0, 1, 9, 127, 128, 255], 3)
        assert isinstance(identify(damaged), Identification)
    for kept in range(100):
        assert isinstance(identify(whole[:kept]), Identification)


def test_onnx_without_a_producer_or_with_our_identifier_for_one():
    bare = onnx_model(ir_version=14).SerializeToString()
    assert bare[:3] == b"\x08\x0e\x3a"
    assert identify(bare)[::2] == ("onnx", "14")
    lookalike = onnx_model(producer_name="FBM1").SerializeToString()
    assert lookalike[4:8] == b"FBM1"
    assert identify(lookalike).kind == "onnx"


def test_parts_of_an_onnx_model_are_no_model():
    graph = onnx_model().graph
    for part in (graph, graph.node[0], graph.initializer[0], graph.input[0]):
        assert identify(part.SerializeToString()).kind == "unknown"


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize(
    "value", [{"a": [1, 2.5]}, list(range(99)), OrderedDict(w=np.ones(9)), ["x" * 100_000], tuple(range(99))]
)
def test_pickles(value, protocol):
    assert identify(pickle.dumps(value, protocol)) == Identification("pickle", version=str(protocol))


def test_a_pickle_is_never_loaded(tmp_path):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    assert identify(pickle.dumps(Toucher())).kind == "pickle"
    assert not (tmp_path / "touched").exists()


def zipped(members, comment=b"", method=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", method) as archive:
        archive.comment = comment
        for name, content in members.items():
            archive.writestr(name, content)
    return stream.getvalue()


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_keras(method):
    members = {"metadata.json": json.dumps({"keras_version": "3.4.1"}), "config.json": "{}"}
    whole = zipped(members, method=method)
    assert identify(whole) == Identification("keras", version="3.4.1")
    assert identify(whole[:-30]).kind == "keras"
    assert identify(zipped(members | {"metadata.json": "{}"})).kind == "unknown"


@pytest.mark.parametrize(
    ("form", "kind"), [("textproto", "onnx-text"), ("onnxtxt", "onnx-text"), ("json", "onnx-json")]
)
def test_onnx_as_text(tmp_path, form, kind):
    optional("onnx").save(model := onnx_model(), path := tmp_path / "m", format=form)
    text = path.read_text()
    for content in (text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig"), text.encode("utf-16")):
        assert fbmodel.identify(content) == (kind, None, str(model.ir_version), None)
    with pytest.raises(fbmodel.UnsupportedFormatError, match="make it binary"):
        fbmodel.load(path)


def test_dduf(tmp_path):
    entries = [("model_index.json", b'{"vae": ["diffusers", "X"]}'), ("vae/config.json", b"{}")]
    optional("huggingface_hub").export_entries_as_dduf(path := tmp_path / "m.dduf", entries)
    assert fbmodel.identify(path) == ("dduf", None, None, None)
    assert fbmodel.identify(path.read_bytes()[:-30]).kind == "dduf"


@pytest.mark.parametrize("suffix", ["gguf", "safetensors", "fbm", "npz"])
@pytest.mark.parametrize(
    ("read", "written_as"), [("utf-8", "utf-8"), ("latin-1", "utf-8"), ("latin-1", "utf-8-sig")]
)
def test_a_file_that_was_re_encoded_as_text_is_called_that(tmp_path, suffix, read, written_as):
    weights = {"w": np.random.default_rng(0).normal(size=(200, 200)).astype("f4")}
    fbmodel.save(weights, path := tmp_path / f"m.{suffix}")
    content = path.read_bytes()
    with pytest.raises(fbmodel.TruncatedFileError):
        fbmodel.load(content[:-5000])
    mangled = content.decode(read, "replace").encode(written_as)
    assert "re-encoded as text" in fbmodel.identify(mangled).problem
    with pytest.raises(fbmodel.CorruptFileError, match="re-encoded as text"):
        fbmodel.load(mangled)


def test_a_safetensors_header_over_the_formats_limit_is_named():
    content = (220_000_000).to_bytes(8, "little") + b'{"w": {"dtype": "F32", '
    found = fbmodel.identify(content)
    assert (found.kind, "220,000,000 bytes, and safetensors allows" in found.problem) == ("safetensors", True)


def test_other_zips():
    assert identify(zipped({"a.npy": "", "notes.txt": ""})) == Identification("unknown")
    assert identify(zipped({"a.npy": ""}, comment=b"c" * 60_000)) == Identification(
        "npz", GraphDumpFormat.NPZ
    )
    outer = zipped({"inner.zip": zipped({"a.npy": ""}), "padding": "x" * 500})
    assert identify(outer[:-300]).kind == "unknown"
    assert identify(outer[:-300]).problem.startswith("truncated")


def test_offsets_in_zip64_fields(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    archive = zipped({"m/data/weights/0": "x" * 99, "m/archive_format": "pt2", "m/archive_version": "7"})
    assert identify(archive) == Identification("torch-export", version="7")


def test_no_ordinary_file_is_called_a_model():
    suffixes = {
        "npy": {".npy"},
        "npz": {".npz"},
        "onnx": {".onnx"},
        "ort": {".ort"},
        "hdf5": {".h5", ".hdf5", ".mat", ".nc"},
        "pickle": {".pkl", ".pickle", ".pck"},
        "pytorch": {".pt", ".pth"},
        "torchscript": {".pt", ".ptl"},
        "torch-mobile": {".ff"},
    }
    folders = os.walk(sysconfig.get_path("purelib"))
    files = sorted(os.path.join(folder, name) for folder, _, names in folders for name in names)
    # Sources are most of them and much alike, so a share of those stands for the rest.
    sources = [path for path in files if path.endswith((".py", ".pyc", ".h"))]
    chosen = set(files) - set(sources) | set(sources[:: len(sources) // 2000 + 1])
    kinds = {Path(path): identify(path).kind for path in chosen if os.path.isfile(path)}
    models = {path: kind for path, kind in kinds.items() if kind not in ("unknown", "empty", "html")}
    assert len(kinds) > 1000
    assert {path: kind for path, kind in models.items() if path.suffix not in suffixes.get(kind, ())} == {}


class CountingStream(io.BytesIO):
    reads = bytes_read = 0

    def read(self, size=-1):
        data = super().read(size)
        self.reads += 1
        self.bytes_read += len(data)
        return data


def write_long_safetensors(path):
    optional("safetensors.numpy").save_file({f"t{n}": np.ones(1) for n in range(30_000)}, path)


def write_long_gguf(path):
    write_gguf(path, tokens=150_000)


def write_long_npz(path):
    path.write_bytes(zipped({f"{n}.npy": "x" * 200 for n in range(10_000)}))


@pytest.mark.parametrize(
    ("writer", "most_reads"), [(write_long_safetensors, 3), (write_long_npz, 4), (write_long_gguf, 24)]
)
def test_a_long_header_is_not_read_whole(written, writer, most_reads):
    whole = written(writer).read_bytes()
    stream = CountingStream(b"prefix" + whole)
    stream.seek(6)
    found = identify(stream)
    assert (found.format is not None, found.problem, stream.tell()) == (True, None, 6)
    assert stream.reads <= most_reads
    assert stream.bytes_read < len(whole) / 4
    assert identify(whole[:-300]).problem.startswith("truncated")
