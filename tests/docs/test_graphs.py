"""The pages on graphs, smaller weights and plans work as written."""

import shutil

import pytest

import fbmodel
from fbmodel.runtime.platform import misfit
from tests.docs.following import follow
from tests.support import ROOT, optional

pytestmark = pytest.mark.heavy


@pytest.fixture(autouse=True)
def _given(tmp_path, monkeypatch):
    optional("onnx"), optional("onnxruntime"), optional("tokenizers")
    monkeypatch.setenv("FBMODEL_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("chat", "embedder"):
        shutil.copy(ROOT / f"tests/golden/v1-built-{name}.fbm", tmp_path / f"{name}.fbm")


def test_graphs(tmp_path):
    follow("docs/graphs.md", tmp_path)
    for name, first in (("net.fbm", 2), ("net.onnx", 3)):
        assert fbmodel.compile(tmp_path / name).run({"x": [[1, -2]]})["y"].tolist() == [[first, 0]]


@pytest.mark.slow
def test_quantizing(tmp_path):
    follow("docs/quantizing.md", tmp_path)
    source, int4, int8 = (fbmodel.load(tmp_path / f"{n}.fbm").tensors for n in ("chat", "small", "int8"))
    assert int4.info("lm_head.weight").nbytes * 3 < source.info("lm_head.weight").nbytes
    assert any(name.endswith("_scales") for name in int8)
    assert int8.info("lm_head.weight") == source.info("lm_head.weight")


@pytest.mark.slow
def test_preparing(tmp_path):
    from tests.runtime.plans import plan_of  # It needs the engine.

    printed = follow("docs/preparing.md", tmp_path)
    assert misfit(plan_of(fbmodel.load(tmp_path / "prepared.fbm"))) is None
    assert str(tmp_path / "embedder.fbm") in printed
    assert any((tmp_path / "cache").iterdir())
