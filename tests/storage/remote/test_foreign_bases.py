"""Overlays whose checkpoint is remote."""

import numpy as np
import pytest

import fbmodel
from tests.foreign import NAMES, borrowed_extents, save_base, save_chain
from tests.serving.models import cache_files, flipped, replace
from tests.storage.remote.test_hub import OLD, hub  # noqa: F401
from tests.support import optional
from tests.tuning import X, assert_answers, borrowed, tuned


@pytest.mark.parametrize("form", NAMES)
def test_a_chain_runs_and_its_checkpoint_is_downloaded_once(site, form):
    optional("onnxruntime")
    save_chain(folder := site.folder / "m", form)
    fbmodel.verify(f"{site.url}/m/top.fbm")
    assert_answers(fbmodel.compile(f"{site.url}/m/top.fbm"), 2)
    kept = {path: path.stat().st_ino for path in cache_files()}
    assert_answers(fbmodel.compile(f"{site.url}/m/model.fbm"), 1)
    assert {path: path.stat().st_ino for path in cache_files()} == kept
    assert len(kept) == len(list(folder.iterdir()))


@pytest.mark.parametrize("tag", ['"{}"', None])
def test_a_changed_checkpoint_gives_no_answer_and_is_not_kept(site, tag):
    optional("onnxruntime")
    site.tag = tag
    base, middle, _ = save_chain(site.folder / "m")
    replace(base, flipped(base.read_bytes(), borrowed_extents(middle)[1].offset))
    for name in ("model", "top"):
        with pytest.raises(fbmodel.ChecksumError, match="'body'"):
            fbmodel.compile(f"{site.url}/m/{name}.fbm").run(X)
    assert not cache_files()


def test_no_cached_plan_reads_a_checkpoint_that_has_no_version(site):
    optional("onnxruntime")
    site.tag = None
    base, middle, _ = save_chain(site.folder / "m")
    url = f"{site.url}/m/model.fbm"
    assert not fbmodel.load(url).graph_compile_ahead()
    replace(base, flipped(base.read_bytes(), borrowed_extents(middle)[1].offset))
    with pytest.raises(fbmodel.ChecksumError, match="'body'"):
        fbmodel.compile(url).run(X)


@pytest.mark.parametrize("form", ["single", "shards"])
def test_a_base_may_be_remote_when_saving(site, form):
    base = save_base(site.folder / "m", form)
    fbmodel.save(tuned(1), local := base.with_name("local.fbm"), base=base)
    fbmodel.save(tuned(1), remote := base.with_name("remote.fbm"), base=f"{site.url}/m/{base.name}")
    assert local.read_bytes() == remote.read_bytes()


@pytest.mark.slow
def test_the_plan_of_a_remote_chain_is_derived_again(site, caplog):
    optional("onnxruntime")
    save_chain(site.folder / "m", "shards", prepare=True)
    fbmodel.verify(f"{site.url}/m/top.fbm")
    assert not caplog.messages


def test_a_repository_of_the_hub_is_a_base_and_then_holds_the_overlay(hub):  # noqa: F811
    model = {"first": np.ones(10_000, "f4"), "second": np.ones(10_000, "f4"), "own": np.arange(3)}
    fbmodel.save(model, overlay := hub.folder / "model.fbm", base="hf://org/net")
    assert np.array_equal(fbmodel.load(overlay, base="hf://org/net").tensors["second"], model["second"])
    overlay.rename(hub.folder / f"store/{OLD}/model.fbm")
    fbmodel.verify("hf://org/net/model.fbm")
    assert borrowed("hf://org/net/model.fbm") == ["first", "second"]
