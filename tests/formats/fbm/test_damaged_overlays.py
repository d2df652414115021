"""Accidents in an overlay or its base, and crafted ones."""

import contextlib
import os
import random

import pytest

import fbmodel
from tests.formats.fbm.planned import overlay_pair, small_model
from tests.hostile import Crafted, assign, mutated, walk
from tests.serving.models import flipped, replace

MUTATIONS = int(os.environ.get("FBMODEL_TEST_MUTATIONS", "1500")) // 5


@pytest.mark.heavy
def test_verify_catches_every_flipped_byte_of_the_overlay_and_of_what_it_borrows(tmp_path):
    overlay, base = overlay_pair(tmp_path), tmp_path / "base.fbm"
    extents = fbmodel.load(overlay).origin.contents.base.extents()
    borrowed = [position for _, offset, size, *_ in extents for position in range(offset, offset + size)]
    assert len(extents) == 3
    for path, positions in ((overlay, range(overlay.stat().st_size)), (base, borrowed)):
        sound = path.read_bytes()
        for position in positions:
            replace(path, flipped(sound, position))
            with pytest.raises(fbmodel.FbmodelError):
                fbmodel.verify(overlay)
        replace(path, sound)
        fbmodel.verify(overlay)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("tuned.fbm", None),
        ("tuned.fbm", ("bases", "borrowed", "tensors", "blockings")),
        ("base.fbm", ("tensors", "blockings", "dims")),
    ],
)
def test_a_mutated_overlay_or_base_raises_only_our_errors(tmp_path, name, fields):
    overlay, sound = overlay_pair(tmp_path), (tmp_path / name).read_bytes()
    assert walk(overlay) == 0
    refusals = []
    for seed in range(MUTATIONS):
        replace(tmp_path / name, mutated(sound, random.Random(seed), fields))
        refusals.append(walk(overlay))
        with contextlib.suppress(fbmodel.FbmodelError):
            fbmodel.save(small_model(), tmp_path / "new.fbm", base=tmp_path / "base.fbm")
            assert not fbmodel.diff(tmp_path / "new.fbm", small_model(), tensors_only=True)
    assert 0.03 < refusals.count(0) / len(refusals) < 0.7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (assign("bases", "kind", 0, 1), "as a cache entry does"),
        (assign("tensors", "offset", 0, 64), "has an offset"),
        # One tensor of the base would otherwise stand for any number.
        (assign("tensors", None, 2, lambda records: records[1]), "which does not have it"),
    ],
)
def test_a_crafted_overlay_is_refused(tmp_path, change, message):
    crafted = Crafted(overlay_pair(tmp_path).read_bytes())
    change(crafted)
    crafted["blockings"][2] = (2, *crafted["blockings"][1].tolist()[1:])
    with pytest.raises(fbmodel.SerializationError, match=message):
        fbmodel.load(crafted.sealed(), base=tmp_path / "base.fbm")
