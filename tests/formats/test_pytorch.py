import os
import zipfile

import numpy as np
import pytest

import fbmodel
from fbmodel.errors import ChecksumError, CorruptFileError, LimitError, UnsupportedFormatError
from tests.support import optional

torch = optional("torch")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.pt"


@pytest.mark.parametrize("zipped", [True, False])
def test_views_ties_and_dtypes(path, tmp_path, zipped):
    weight = torch.arange(24.0).reshape(4, 6)
    tensors = {
        "empty": torch.zeros(0, 3),
        "weight": torch.nn.Parameter(weight),
        "tied": weight,
        "part": weight[1:, 2::2].T,
        "expanded": torch.tensor([1, 2]).expand(3, 2),
        "scalar": torch.tensor(True),
        "bf16": weight.bfloat16(),
    }
    torch.save(tensors, path, _use_new_zipfile_serialization=zipped)
    fbmodel.convert(path, tmp_path / "m.fbm")
    for loaded in (fbmodel.load(path).tensors, fbmodel.load(tmp_path / "m.fbm").tensors):
        assert list(loaded) == list(tensors)
        for name, tensor in tensors.items():
            assert (loaded[name].tolist(), loaded[name].shape) == (tensor.tolist(), tensor.shape)
            assert f"torch.{loaded[name].dtype}" == str(tensor.dtype)
            assert not loaded[name].flags.writeable
        assert np.shares_memory(loaded["weight"], loaded["tied"])
    assert isinstance(fbmodel.load(path).tensors["part"].base, np.memmap) == zipped


def test_a_training_checkpoint_is_flattened(path, tmp_path):
    layer = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    extras = {"dtype": torch.half, "size": torch.Size([2]), "tags": {"b", "a"}, "z": 1j, "none": {}, 7: b"x"}
    state = {"model": layer.state_dict(), "optimizer": optimizer.state_dict(), "rng": [torch.ones(1), 3]}
    torch.save(state | extras, path)
    fbmodel.convert(path, tmp_path / "m.fbm")
    loaded = fbmodel.load(tmp_path / "m.fbm")
    assert loaded.tensors["model.weight"].tolist() == layer.weight.tolist()
    assert loaded.tensors["optimizer.state.1.exp_avg"].tolist() == pytest.approx([0.1, 0.1])
    assert loaded.tensors["rng.0"].tolist() == [1]
    expected = {"dtype": "torch.float16", "size": (2,), "tags": ["a", "b"], "z": 1j, "none": {}, "7": b"x"}
    expected |= {"rng.1": 3, "optimizer.param_groups.0.betas": (0.9, 0.999)}
    assert {key: loaded.metadata[key] for key in expected} == expected


def test_a_bare_tensor_and_names_that_collide(path, caplog):
    torch.save(torch.ones(1), path)
    assert list(fbmodel.load(path).tensors) == ["value"]
    torch.save({"a.b": torch.tensor(1), "a": {"b": torch.tensor(2)}}, path)
    assert {name: t.item() for name, t in fbmodel.load(path).tensors.items()} == {"a.b": 1, "a.b_1": 2}
    assert "'a.b_1'" in caplog.text


def test_a_conjugate_view_has_its_own_values(path):
    torch.save({"z": torch.tensor([1 + 2j]).conj()}, path)
    assert fbmodel.load(path).tensors["z"].tolist() == [1 - 2j]


def rezip(path, compression, change=lambda name, data: data):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in sorted(archive.namelist())}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, change(name, data))


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("count", [3, 12])
def test_an_archive_zipped_anew_gives_the_same_values(path, compression, count):
    torch.save([torch.full([16], float(number)) for number in range(count)], path)
    rezip(path, compression)
    assert [tensor.mean() for tensor in fbmodel.load(path).tensors.values()] == list(range(count))


def test_big_endian(path):
    def swapped(name, data):
        return b"big" if name.endswith("byteorder") else data[::-1] if name.endswith("data/0") else data

    torch.save({"w": torch.tensor(1.5)}, path)
    rezip(path, zipfile.ZIP_STORED, swapped)
    assert fbmodel.load(path).tensors["w"] == 1.5


def test_a_flipped_bit_fails_verify_and_convert(path, tmp_path):
    weight = torch.full([8], 1.5)
    torch.save({"w": weight}, path)
    path.write_bytes(path.read_bytes().replace(weight.numpy().tobytes(), (-weight).numpy().tobytes()))
    with pytest.raises(ChecksumError, match="data/0"):
        fbmodel.verify(path)
    with pytest.raises(ChecksumError):
        fbmodel.convert(path, tmp_path / "m.fbm")


def test_a_file_saved_without_checksums_verifies(path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save({"w": torch.ones(1)}, path)
    fbmodel.verify(path)
    assert fbmodel.load(path, verify=True).tensors["w"] == 1


@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_checkpoint_never_runs(path, tmp_path, monkeypatch, zipped):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"w": torch.ones(1), "x": MakesAFolder()}, path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(UnsupportedFormatError, match=r"without running code.*mkdir"):
        fbmodel.load(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.empty(2, device="meta"), "no data"),
        (lambda: torch.quantize_per_tensor(torch.eye(2), 0.1, 0, torch.qint8), "quantized"),
        (lambda: torch.ones(1).untyped_storage(), "Storage"),
    ],
)
def test_what_cannot_be_held_is_refused_by_name(path, make, message):
    torch.save({"fine": torch.ones(1), "odd": make()}, path)
    with pytest.raises(UnsupportedFormatError, match=f"'odd'.*{message}"):
        fbmodel.load(path)


def test_cycles_and_repeated_references_are_bounded(path):
    cycle, doubled = [], ["x" * 100]
    cycle.append(cycle)
    for _ in range(40):
        doubled = [doubled, doubled]
    for value, limit in [(cycle, "max_depth"), (doubled, "max_index_bytes")]:
        torch.save(value, path)
        with pytest.raises(LimitError, match=limit):
            fbmodel.load(path, limits=fbmodel.Limits(max_index_bytes=1 << 20))
    with pytest.raises(CorruptFileError, match="repeats its own parts"):
        fbmodel.load(path)


@pytest.mark.filterwarnings("ignore")
def test_programs_are_refused_as_what_they_are(tmp_path):
    layer, arguments = torch.nn.Linear(2, 2), (torch.ones(2),)
    torch.jit.save(torch.jit.trace(layer, arguments), tmp_path / "script.pt")
    torch.export.save(torch.export.export(layer, arguments), tmp_path / "program.pt2")
    for name, message in [("script.pt", "TorchScript"), ("program.pt2", r"torch\.export")]:
        with pytest.raises(UnsupportedFormatError, match=f"{message}.*capture"):
            fbmodel.convert(tmp_path / name, tmp_path / "m.fbm")
    assert not (tmp_path / "m.fbm").exists()
