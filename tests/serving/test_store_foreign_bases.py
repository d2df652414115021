"""A store of overlays whose weights lie in a checkpoint."""

from pathlib import Path

import pytest

import fbmodel
from fbmodel.serving import ModelStore
from tests.foreign import borrowed_extents, save_chain
from tests.serving.models import cache_files, flipped, replace
from tests.support import optional
from tests.tuning import assert_answers, key_pair

optional("onnxruntime")


@pytest.mark.parametrize("is_signed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_file_of_a_chain_counts_once(tmp_path, is_signed):
    _, middle, top = save_chain(folder := tmp_path / "models", "shards")
    total, key = sum(path.stat().st_size for path in folder.iterdir()), None
    if is_signed:
        private, key = key_pair(tmp_path)
        fbmodel.sign(middle, private), fbmodel.sign(top, private)
    store = ModelStore(folder, memory_budget=total, key=key)
    assert_answers(store.get("model"), 1)
    assert_answers(store.get("top"), 2)
    assert (store.resident(), store.get("top").prepared) == ({"model": 0, "top": total}, True)
    assert not cache_files()
    with pytest.raises(fbmodel.LimitError, match=f"takes {total:,} bytes"):
        ModelStore(folder, memory_budget=total - 1, key=key).get("top")


def test_a_replaced_shard_is_noticed(tmp_path, caplog):
    _, middle, _ = save_chain(tmp_path, "shards")
    source, offset, *_ = borrowed_extents(middle)[1]
    store, sound = ModelStore(tmp_path), (shard := Path(source.path)).read_bytes()
    served = store.get("top")
    for harm in (lambda: replace(shard, flipped(sound, offset)), shard.unlink):
        caplog.clear()
        harm()
        assert store.get("top") is store.get("top") is served
        assert ["still serving" in message for message in caplog.messages] == [True]
        with pytest.raises(fbmodel.CorruptFileError, match=shard.name):
            ModelStore(tmp_path).get("top")
        replace(shard, sound)
        assert store.get("top") is not served
        assert_answers(served := store.get("top"), 2)
