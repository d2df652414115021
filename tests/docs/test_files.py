"""The pages on files: saving and loading, other formats, overlays, remote files, safety and the format."""

import os

import numpy as np
import pytest

import fbmodel
from tests.docs.following import follow
from tests.storage.remote.conftest import _s3_server, bucket  # noqa: F401
from tests.support import optional, program

WEIGHTS = {"embeddings.weight": np.arange(4096, dtype="f4").reshape(64, 64)}


def test_saving_and_loading(tmp_path):
    follow("docs/files.md", tmp_path)
    assert fbmodel.load(tmp_path / "changed.fbm").tensors["bias"][:2].tolist() == [1, 0]
    assert dict(fbmodel.load(tmp_path / "next.fbm").metadata) == {"rev": 4}
    assert (tmp_path / "out/tokenizer.json").read_bytes() == b"{}"


@pytest.mark.slow
def test_other_formats(tmp_path):
    fbmodel.save(WEIGHTS, f"{tmp_path}/checkpoint/", assets={"config.json": b"{}"})
    follow("docs/formats.md", tmp_path)
    assert fbmodel.load(tmp_path / "p.gguf").tensors["pixels"].tolist() == [0, 255]
    assert not fbmodel.diff(tmp_path / "checkpoint", tmp_path / "restored")


@pytest.mark.slow
def test_overlays(tmp_path):
    follow("docs/overlays.md", tmp_path)
    assert (tmp_path / "checkpoint/tuned.fbm").stat().st_size < 5000
    assert not fbmodel.diff(tmp_path / "checkpoint/tuned.fbm", tmp_path / "whole.fbm")
    assert list(fbmodel.load(tmp_path / "rest.fbm").tensors) == ["head"]


@pytest.mark.heavy
@pytest.mark.slow
def test_remote_files(tmp_path, bucket):  # noqa: F811
    (models := bucket.folder.parent / "models").mkdir()
    fbmodel.save(WEIGHTS, tmp_path / "encoder.fbm")
    follow("docs/remote.md", tmp_path)
    assert (models / "encoder.fbm").read_bytes() == (tmp_path / "encoder.fbm").read_bytes()


@pytest.mark.heavy
@pytest.mark.slow
def test_safety(tmp_path):
    optional("model_signing"), program("openssl")
    for name in ("model.fbm", "part.gguf"):
        fbmodel.save(WEIGHTS, tmp_path / name)
    os.truncate(tmp_path / "part.gguf", 9000)
    follow("docs/safety.md", tmp_path)
    fbmodel.verify(tmp_path / "model.fbm", key=tmp_path / "public.pem")


def test_the_specification(tmp_path):
    follow("docs/format.md", tmp_path)
    assert fbmodel.load(tmp_path / "m.fbm").tensors["w"].tolist() == [0, 1, 2]
