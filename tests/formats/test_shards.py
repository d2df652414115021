import json

import numpy as np
import pytest

import fbmodel
from fbmodel.errors import ChecksumError, CorruptFileError, UnsupportedFormatError
from tests.support import optional

FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = {"metadata": {"total_size": 24}, "weight_map": {"é": SECOND, "a": FIRST, "b": SECOND}}


@pytest.fixture
def index(tmp_path):
    fbmodel.save({"a": np.array([1.0])}, tmp_path / FIRST, metadata={"format": "pt", "part": "1"})
    second = {"b": np.array([2.0]), "é": np.array([3.0])}
    fbmodel.save(second, tmp_path / SECOND, metadata={"format": "pt", "part": "2"})
    path = tmp_path / "model.safetensors.index.json"
    path.write_text(json.dumps(INDEX))
    return path


def values(source):
    return [(name, tensor.item()) for name, tensor in fbmodel.load(source).tensors.items()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "spacing", [{"separators": (",", ":")}, {"indent": "\t", "separators": (" ,", " : ")}]
)
def test_an_index_reads_the_same_however_it_was_saved(index, encoding, spacing):
    index.write_text(f"\n {json.dumps(INDEX, ensure_ascii=False, **spacing)}\n\n", encoding, newline="\r\n")
    assert values(index) == values(index.parent) == [("é", 3), ("a", 1), ("b", 2)]


def test_the_shards_metadata_is_merged(index):
    assert dict(fbmodel.load(index).metadata) == {"format": "pt", "part": "1", f"{SECOND}:part": "2"}


def test_a_tensor_that_the_index_omits_is_kept(index):
    index.write_text(json.dumps({"weight_map": {"a": FIRST, "b": SECOND}}))
    assert values(index) == [("a", 1), ("b", 2), ("é", 3)]


def test_a_missing_shard_is_named(index):
    (index.parent / SECOND).unlink()
    with pytest.raises(CorruptFileError, match=f"{SECOND}.*missing"):
        fbmodel.load(index)


def test_a_shard_that_was_never_pulled_is_explained(index):
    (index.parent / SECOND).write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n")
    with pytest.raises(UnsupportedFormatError, match=f"{SECOND}.*LFS"):
        fbmodel.load(index)


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"b": FIRST}, f"'b' in '{FIRST}', which lacks it"),
        ({"a": f"../{FIRST}"}, "not a path inside"),
        ({"a": "model.safetensors.index.json"}, "a shard must be"),
        ({"a": 3}, "needs a weight_map"),
        ({}, "needs a weight_map"),
    ],
)
def test_a_bad_index_is_named(index, weight_map, message):
    index.write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(CorruptFileError, match=message):
        fbmodel.load(index)


def test_pytorch_shards(tmp_path):
    torch = optional("torch")
    homes = {name: f"pytorch_model-0000{number}-of-00002.bin" for number, name in enumerate("ab", 1)}
    for number, (name, home) in enumerate(homes.items()):
        torch.save({name: torch.tensor(number + 0.25)}, tmp_path / home)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    assert values(tmp_path) == [("a", 0.25), ("b", 1.25)]
    assert not fbmodel.load(tmp_path).assets
    shard = tmp_path / homes["b"]
    shard.write_bytes(shard.read_bytes().replace(np.float32(1.25).tobytes(), bytes(4)))
    with pytest.raises(ChecksumError, match=homes["b"]):
        fbmodel.verify(tmp_path)
