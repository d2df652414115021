"""A store of overlays, and one that asks for signatures."""

import pytest

import fbmodel
from fbmodel.serving import ModelStore
from tests.serving.models import cache_files, replace
from tests.support import optional
from tests.tuning import assert_answers, forged, key_pair, random, save_pair, tuned

optional("onnxruntime")


@pytest.fixture
def base(tmp_path):
    """With the overlays 1, 2 and 3 beside it."""
    fbmodel.save(tuned(), base := tmp_path / "base.fbm", prepare=True)
    for seed in (1, 2, 3):
        fbmodel.save(tuned(seed), tmp_path / f"{seed}.fbm", prepare=True, base=base)
    return base


def test_a_base_counts_once_in_the_budget(tmp_path, base):
    whole, each = base.stat().st_size, (tmp_path / "1.fbm").stat().st_size
    store = ModelStore(tmp_path, memory_budget=whole + 2 * each)
    for name in ("base", "1", "2"):
        assert_answers(store.get(name), 0 if name == "base" else int(name))
    assert store.resident() == {"base": 0, "1": each, "2": each + whole}
    assert store.get("3").prepared
    assert (list(store.resident()), sum(store.resident().values())) == (["2", "3"], whole + 2 * each)
    assert not cache_files()
    with pytest.raises(fbmodel.LimitError, match=f"takes {whole + each:,} bytes"):
        ModelStore(tmp_path, memory_budget=whole).get("1")


def test_a_replaced_base_is_noticed(tmp_path, base, caplog):
    store, sound = ModelStore(tmp_path), base.read_bytes()
    first = store.get("1")
    assert store.get("1") is first
    fbmodel.edit(base, metadata={"k": 1})
    second = store.get("1")
    assert second is not first
    for harm in (
        lambda: replace(base, forged(base, "body")),
        lambda: fbmodel.save({"w": random(1)}, base, allow_loss=True),
        base.unlink,
    ):
        caplog.clear()
        harm()
        assert store.get("1") is store.get("1") is second
        assert_answers(second, 1)
        assert [message.count("base.fbm") for message in caplog.messages] == [1]
        with pytest.raises(fbmodel.CorruptFileError, match=r"tensor '(body|table)'"):
            store.get("2")
    replace(base, sound)
    assert_answers(store.get("2"), 2)
    assert store.get("1") is not second


def test_a_base_that_is_written_over_in_place_ends_its_overlays(tmp_path, base):
    store, changed = ModelStore(tmp_path), forged(base, "body")
    store.get("1")
    with base.open("r+b") as file:
        file.write(changed)
    with pytest.raises(fbmodel.ChecksumError, match="'body'"):
        store.get("1")


@pytest.mark.parametrize("prepare", [False, True])
def test_with_a_key_the_old_version_is_served_until_the_new_one_is_signed(tmp_path, prepare):
    (private, public), (base, overlay) = key_pair(tmp_path), save_pair(tmp_path, prepare=prepare)
    store = ModelStore(tmp_path, key=public)
    with pytest.raises(fbmodel.SignatureError, match="not signed"):
        store.get("tuned")
    fbmodel.sign(overlay, private)
    old, sound = store.get("tuned"), base.read_bytes()
    for harm in (
        lambda: base.write_bytes(forged(base, "body")),
        lambda: overlay.write_bytes(b"in place"),
        lambda: (base.write_bytes(sound), fbmodel.save(tuned(2), overlay, base=base, prepare=prepare)),
        lambda: fbmodel.sign(overlay, key_pair(tmp_path, "other")[0]),
        (tmp_path / "tuned.fbm.sig").unlink,
    ):
        harm()
        assert store.get("tuned") is old
        assert_answers(old, 1)
    fbmodel.sign(overlay, private)
    assert_answers(store.get("tuned"), 2)
    assert not cache_files()


def test_a_bad_key_stops_the_store_from_starting(tmp_path):
    with pytest.raises(fbmodel.SignatureError, match="not a public key"):
        ModelStore(tmp_path, key=key_pair(tmp_path)[0])


def test_with_a_key_the_budget_is_checked_before_anything_is_copied(tmp_path, base, monkeypatch):
    store = ModelStore(tmp_path, key=key_pair(tmp_path)[1], memory_budget=base.stat().st_size)
    monkeypatch.setattr("fbmodel.serving.store.open_model", None)
    with pytest.raises(fbmodel.LimitError, match="raise the budget"):
        store.get("1")
