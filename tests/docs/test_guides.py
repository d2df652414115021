"""Each guide's commands run in a shell, in order, and print what the guide shows."""

import argparse
import os
import shlex
import subprocess

import numpy as np
import pytest

import fbmodel
from tests.docs.following import follow
from tests.support import hub_folder, optional, program, shell, unavailable
from tests.tuning import key_pair, tuned

pytestmark = pytest.mark.heavy


@pytest.fixture(autouse=True)
def _what_the_guides_install():
    program("curl"), optional("netron"), optional("uvicorn")


def test_a_container(tmp_path):
    optional("transformers"), hub_folder("sentence-transformers/all-MiniLM-L6-v2", "config.json")
    follow("docs/guides/container.md", tmp_path)

    isolated = [program("unshare"), "--map-root-user", "--mount"]
    if subprocess.run([*isolated, "true"]).returncode:
        unavailable("this system allows no namespaces")
    (image := tmp_path / "image").mkdir()
    (tmp_path / "minilm.fbm").rename(image / "minilm.fbm")
    script = f"""
        for place in /tmp /var/tmp "$PWD/image"; do
            mount --rbind "$place" "$place"
            mount -o remount,bind,ro "$place"
        done
        cd "$PWD/image"
        if touch written; then exit 1; fi 2>/dev/null
        export HOME={shlex.quote(str(image))} TMPDIR={shlex.quote(str(image))} FBMODEL_API_KEY=secret
        unset FBMODEL_CACHE_DIR XDG_CACHE_HOME
        fbmodel serve minilm.fbm --no-grpc --workers 2 --http-port 8000 &
        curl -sf --retry 30 --retry-all-errors --retry-delay 1 127.0.0.1:8000/v2/health/ready
        curl -sf --oauth2-bearer secret 127.0.0.1:8000/v1/embeddings -d '{{"model": "minilm", "input": "a"}}'
    """
    printed = shell(script, tmp_path, *isolated)
    assert ('"embedding":[' in printed, "WARNING" in printed) == (True, False), printed


def test_fine_tunes(tmp_path):
    checkpoints = optional("tests.transformers.checkpoints")
    for change, name in enumerate(("base", "legal", "medical")):
        folder = checkpoints.save_checkpoint(tmp_path / "checkpoints" / name, "bert", "", num_hidden_layers=2)
        loaded = fbmodel.load(weights := folder / "model.safetensors")
        changed = {key: tensor + change * ("layer.1." in key) / 50 for key, tensor in loaded.tensors.items()}
        fbmodel.save(changed, weights, metadata=dict(loaded.metadata))
    adapters, folder = optional("tests.transformers.adapters"), tmp_path / "checkpoints"
    adapters.save_adapter(folder / "finance", adapters.network_of(folder / "base", ""))
    follow("docs/guides/fine-tunes.md", tmp_path)
    assert (tmp_path / "models/legal.fbm").stat().st_size < 0.6 * (tmp_path / "legal.fbm").stat().st_size


def test_a_module_of_ones_own(tmp_path):
    optional("torch"), optional("onnxscript")
    follow("docs/guides/own-module.md", tmp_path)
    assert fbmodel.identify(tmp_path / "activity.onnx").kind == "onnx"


class Hook:
    def __reduce__(self):
        return print, ("the file's code ran",)


def test_a_strangers_files(tmp_path):
    torch, (private, public) = optional("torch"), key_pair(tmp_path)
    (downloads := tmp_path / "downloads").mkdir()
    weights = {"body.weight": np.ones((64, 64), "f4"), "head.weight": np.ones((2, 64), "f4")}
    fbmodel.save(weights, tmp_path / "original.safetensors")
    fbmodel.save(weights, downloads / "part.gguf")
    os.truncate(downloads / "part.gguf", 9000)
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 16896\n"
    (downloads / "model.safetensors").write_text(pointer)
    state = {name: torch.from_numpy(array + ("head" in name) / 2) for name, array in weights.items()}
    torch.save(state | {"hook": Hook(), "args": argparse.Namespace(epochs=3)}, downloads / "tuned.bin")
    fbmodel.save(tuned(), downloads / "vendor.fbm", prepare=True)
    fbmodel.sign(downloads / "vendor.fbm", private)
    public.rename(tmp_path / "vendor.pem")
    follow("docs/guides/stranger.md", tmp_path)
    assert "the file's code ran" not in (tmp_path / "printed.txt").read_text().splitlines()
    assert fbmodel.load(tmp_path / "tuned.safetensors").tensors["head.weight"][0, 0] == 1.5
