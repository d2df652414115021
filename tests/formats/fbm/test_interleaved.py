"""Interleaved tensors read as any others do, and plans stay with a file only while its graphs do."""

import io

import numpy as np
import pytest

import fbmodel
from fbmodel.formats.fbm.header import BASE, BLOCKED, Header
from tests.formats.fbm.planned import (
    PLAN_FIELDS,
    opened_with,
    overlay_pair,
    prepared,
    small_model,
    small_plans,
    with_bases,
    written,
)
from tests.hostile import Crafted
from tests.models import plain, saved
from tests.storage.remote.conftest import site  # noqa: F401
from tests.support import optional


@pytest.fixture
def path(tmp_path):
    (tmp_path / "m.fbm").write_bytes(prepared())
    return tmp_path / "m.fbm"


def assert_whole(loaded):
    tensors = loaded.tensors
    for name, expected in small_model().tensors.items():
        np.testing.assert_array_equal(tensors[name], expected, strict=True)
        assert tensors[name].flags.c_contiguous
        assert tensors.info(name).nbytes == expected.nbytes
    assert tensors["tied"] is tensors["whole"]
    assert tensors["padded"].flags.writeable == tensors["plain"].flags.writeable
    assert plain(loaded.model)["tensors"] == plain(small_model())["tensors"]


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("mode", ["mmap", "cow", "read"])
def test_every_mode_gives_the_values(path, mode, verify):
    assert_whole(fbmodel.load(path, mode=mode, verify=verify))


def test_a_remote_file_gives_the_values(path, site, monkeypatch):  # noqa: F811
    optional("fsspec")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert_whole(fbmodel.load(f"{site.url}/m.fbm"))
    fbmodel.verify(f"{site.url}/m.fbm")


def test_writes_to_a_private_mapping_are_kept_and_saved(path):
    loaded = fbmodel.load(path, mode="cow")
    loaded.tensors["whole"][0, 1] = loaded.tensors["padded"][2, 4] = -1
    for tensors in (loaded.tensors, fbmodel.load(saved(loaded)).tensors):
        assert (tensors["tied"][0, 1], tensors["padded"][2, 4]) == (-1, -1)
    assert path.read_bytes() == prepared()


def test_a_damaged_interleaved_tensor_is_named():
    crafted = Crafted(prepared())
    crafted.data[crafted["tensors"]["offset"][0]] ^= 1
    with pytest.raises(fbmodel.ChecksumError, match="tensor 'padded'"):
        fbmodel.load(crafted.data, verify=True).tensors["padded"]


def test_the_stored_bytes_follow_the_specified_formula():
    crafted, tensors = Crafted(prepared()), small_model().tensors
    names = {id: name for name, id in zip(tensors, crafted["names"]["tensor"], strict=True)}
    assert len(crafted["blockings"]) == 3
    for id, bo, bi, axis in crafted["blockings"].tolist():
        weight = tensors[names[id]].swapaxes(0, axis)
        weight = weight.reshape(*weight.shape[:2], -1)
        output_tiles, input_tiles, rest = -(-len(weight) // bo), -(-weight.shape[1] // bi), weight.shape[2]
        expected = np.zeros(output_tiles * input_tiles * rest * bi * bo, "<f4")
        for (o, i, r), value in np.ndenumerate(weight):
            expected[(((o // bo * input_tiles + i // bi) * rest + r) * bi + i % bi) * bo + o % bo] = value
        offset, size = crafted["tensors"][["offset", "size"]][id].tolist()
        assert crafted.data[offset : offset + size] == expected.tobytes()


def test_converting_gives_the_very_bytes_of_the_unprepared_file():
    back = io.BytesIO()
    fbmodel.convert(prepared(), back)
    assert back.getvalue() == saved(small_model())


def test_an_edit_keeps_plans_and_interleaving(path):
    fbmodel.edit(path, metadata={"rev": 2})
    model = small_model().replace(metadata={"rev": 2})
    assert path.read_bytes() == written(model, small_plans(model))


def test_one_weight_is_never_written_for_two_layouts():
    model = small_model()
    with pytest.raises(fbmodel.ValidationError, match="two layouts"):
        written(model, [small_plans(model)[0], small_plans(model, interleaved=False)[1]])


def test_borrowed_tensors_stay_in_their_bases():
    data, bases = with_bases()
    crafted = Crafted(data)
    assert crafted["borrowed"].tolist() == [(1, 0), (2, 0), (3, 0), (5, 1)]
    [plan] = opened_with(data, bases).plans(None)
    for weight in plan.weights:
        assert weight.tensor.read().ravel().tolist() == list(range(1, 1 + weight.tensor.nbytes // 4))
    with pytest.raises(fbmodel.UnsupportedFormatError, match="as a cache entry does"):
        fbmodel.load(data)


def test_a_feature_bit_is_set_only_in_a_file_that_needs_it():
    files = saved(small_model()), prepared(interleaved=False), prepared(), with_bases()[0]
    assert [Header.from_bytes(data).required_features for data in files] == [0, 0, BLOCKED, BLOCKED | BASE]


def test_a_reader_without_features_refuses_interleaving_and_overlays_and_ignores_plans(tmp_path, monkeypatch):
    """That reader knows no feature bit, and sees no field after those of its own schema."""
    overlay, crafted = overlay_pair(tmp_path), Crafted(prepared(interleaved=False))
    monkeypatch.setattr("fbmodel.formats.fbm.header.KNOWN_FEATURES", 0)
    for file, bits in ((prepared(), "0x1"), (overlay, "0x3")):
        with pytest.raises(fbmodel.UnsupportedFormatError, match=rf"requires features.*{bits}.*upgrade"):
            fbmodel.load(file)
    crafted.hide(*PLAN_FIELDS)
    fbmodel.verify(crafted.sealed())
    assert not fbmodel.diff(crafted.sealed(), small_model())
