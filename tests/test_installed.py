"""The wheel and a git install do the main job outside the checkout, one with the kernel and one without.

They use this environment's dependencies, as PyTorch is slow to install. See also tools/check-packages.
"""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT, optional, program, shell, unavailable

pytestmark = pytest.mark.heavy
MAIN_JOB = """
    python -c 'import fbmodel; print(fbmodel.__file__)'
    python -c 'from fbmodel.runtime.kernels.library import chosen_path as p; print("kernel:", bool(p()))'
    fbmodel build checkpoint m.fbm --prepare
    fbmodel run m.fbm --text a
    fbmodel view m.fbm -o page.html
    fbmodel serve m.fbm --no-grpc --http-port 8000 &
    curl -sf --retry 30 --retry-all-errors --retry-delay 1 127.0.0.1:8000/v2/health/ready
    curl -sf 127.0.0.1:8000/v1/embeddings -d '{"model": "m", "input": "a"}'
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "has_kernel"), [(str(ROOT), True), (f"git+{ROOT.as_uri()}", False)], ids=["wheel", "git"]
)
def test_build_run_view_and_serve(source, has_kernel, tmp_path, monkeypatch):
    monkeypatch.delenv("FBMODEL_KERNELS", raising=False)
    program("cc"), program("curl"), optional("netron"), optional("uvicorn")
    if not (ROOT / ".git").exists():
        unavailable("this is no git checkout")
    optional("tests.transformers.checkpoints").save_checkpoint(
        tmp_path / "checkpoint", "bert", "", num_hidden_layers=1
    )
    # pip builds a wheel of a folder, and installs that.
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--target",
        tmp_path / "site",
        source,
    ]
    subprocess.run(install, check=True, env=os.environ | ({} if has_kernel else {"FBMODEL_KERNELS": "none"}))
    printed = shell(MAIN_JOB, tmp_path, package=tmp_path / "site")
    for expected in (str(tmp_path / "site/fbmodel"), f"kernel: {has_kernel}", "float32", '"embedding":['):
        assert expected in printed
    assert "function graphView" in (tmp_path / "page.html").read_text("utf-8")
