"""The pages on the server, on stores and on the command line work as they are written."""

import shutil

import pytest

import fbmodel
from tests.docs.following import follow
from tests.serving.models import BUILT, save_scaling, scaling
from tests.serving.tasks import GOLDEN, recording
from tests.support import optional, program

pytestmark = pytest.mark.heavy


@pytest.fixture
def models(tmp_path):
    optional("onnxruntime")
    (folder := tmp_path / "models").mkdir()
    return folder


def test_the_server(tmp_path, models):
    program("curl"), optional("uvicorn"), optional("tritonclient.http")
    version = save_scaling(models / "double.fbm", 2)
    assert f"double: serving version {version}" in follow("docs/server.md", tmp_path)


@pytest.mark.slow
def test_the_routes_of_built_models(tmp_path, models):
    program("curl"), optional("uvicorn"), optional("openai"), optional("av")
    files = BUILT | {"entities": GOLDEN["entities"], "whisper": GOLDEN["speech"]}
    for name, path in files.items():
        shutil.copy(path, models / f"{name}.fbm")
    (tmp_path / "talk.wav").write_bytes(recording(1))
    printed = follow("docs/openai.md", tmp_path)
    assert [name for name in files if f"{name}: serving version" not in printed] == []


def test_a_store(tmp_path, models):
    optional("tokenizers"), optional("jinja2")
    shutil.copy(BUILT["chat"], models / "chat.fbm")
    save_scaling(models / "scale.fbm", 2)
    version = save_scaling(tmp_path / "triple.fbm", 3)
    follow("docs/serving.md", tmp_path)
    assert fbmodel.load(models / "scale.fbm").content_hash == version


def test_the_command_line(tmp_path):
    optional("onnx"), optional("onnxruntime")
    fbmodel.save(scaling(2), tmp_path / "model.bin", format="onnx")
    follow("docs/cli.md", tmp_path)
    assert fbmodel.load(tmp_path / "model.fbm").metadata["license"] == "MIT"
