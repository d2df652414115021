"""Accidents in an overlay on another format or in its base, and crafted ones."""

import os
import random

import pytest

import fbmodel
from fbmodel.formats.fbm.header import BASE, FOREIGN
from tests.foreign import SMALL_BASES, borrowed_extents, small_overlays
from tests.formats.fbm.planned import small_model
from tests.hostile import Crafted, assign, mutated, resealed, walk
from tests.models import plain, saved
from tests.serving.models import flipped, replace

# With fewer than 100, it may be that all are refused.
MUTATIONS = max(int(os.environ.get("FBMODEL_TEST_MUTATIONS", "1500")) // 15, 100)
FIELDS = ("bases", "borrowed", "borrowed_names", "base_headers", "tensors")


@pytest.mark.heavy
@pytest.mark.slow
@pytest.mark.parametrize("form", ["single", "gguf"])
def test_no_flipped_byte_of_the_base_changes_the_model(tmp_path, form):
    small_overlays(tmp_path)
    overlay, sound = tmp_path / f"{form}.fbm", (base := tmp_path / SMALL_BASES[form]).read_bytes()
    used = {
        position
        for _, offset, size, *_ in borrowed_extents(overlay)
        for position in range(offset, offset + size)
    }
    expected = plain(small_model())
    for position in range(len(sound)):
        replace(base, flipped(sound, position))
        try:
            fbmodel.verify(overlay)
        except fbmodel.FbmodelError:
            continue
        assert position not in used
        assert plain(fbmodel.load(overlay).model) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fields", "walked"),
    [
        ("single", None, "single"),
        ("single", FIELDS, "single"),
        ("shards", FIELDS, "shards"),
        ("gguf", FIELDS, "top"),
    ],
)
def test_a_mutated_overlay_raises_only_our_errors(tmp_path, name, fields, walked):
    small_overlays(tmp_path)
    sound, overlay = (path := tmp_path / f"{name}.fbm").read_bytes(), tmp_path / f"{walked}.fbm"
    assert walk(overlay) == 0
    refusals = []
    for seed in range(MUTATIONS):
        replace(path, mutated(sound, random.Random(seed), fields))
        refusals.append(walk(overlay))
    assert 0.03 < refusals.count(0) / len(refusals) < 0.7


def swap_names(crafted):
    crafted["borrowed_names"][:2] = crafted["borrowed_names"][1::-1].copy()


@pytest.mark.parametrize(
    ("form", "change", "message"),
    [
        ("single", assign("bases", "kind", 0, 0), "kind of its base does not match"),
        ("single", assign("tensors", "offset", 0, 8), "lies in the header"),
        ("single", assign("tensors", "offset", 0, 2**64 - 8), "truncated"),
        # One tensor of the base would otherwise stand for any number.
        ("single", assign("tensors", "offset", 0, lambda offsets: offsets[1]), "borrow the same bytes"),
        ("single", lambda crafted: crafted.hide("borrowed_names"), "differ in number"),
        ("single", swap_names, "which does not have it"),
        ("shards", swap_names, "which does not have it"),
        ("top", assign("bases", "kind", 0, 2), "kind of its base does not match"),
    ],
)
def test_a_crafted_overlay_is_refused(tmp_path, form, change, message):
    small_overlays(tmp_path)
    change(crafted := Crafted((overlay := tmp_path / f"{form}.fbm").read_bytes()))
    replace(overlay, crafted.sealed())
    with pytest.raises(fbmodel.SerializationError, match=message):
        fbmodel.verify(overlay)


def test_the_feature_bit_must_agree_with_the_records(tmp_path):
    overlay = small_overlays(tmp_path)[0]
    sound = overlay.read_bytes()
    for data, features in ((sound, BASE), (sound, FOREIGN), (saved(small_model()), FOREIGN)):
        replace(overlay, resealed(data, required_features=features))
        with pytest.raises(fbmodel.CorruptFileError, match="feature bits"):
            fbmodel.verify(overlay)
