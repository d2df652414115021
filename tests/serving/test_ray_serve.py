import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile

from tests.serving.models import BUILT, cache_files, save_looping, save_onnx_text, save_scaling
from tests.serving.tasks import GOLDEN
from tests.support import ROOT, program, unavailable


def test_two_replicas_answer_by_handle_and_over_http(tmp_path):
    if not importlib.util.find_spec("ray"):
        unavailable("ray is not installed")
    # Only loopback, since Ray listens widely and probes for cloud metadata. Its processes end with this one.
    isolated = [program("unshare"), "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    isolated += ["sh", "-c", f'{program("ip")} link set lo up && exec "$@"', "sh"]
    if subprocess.run([*isolated, "true"]).returncode:
        unavailable("network namespaces are not allowed here")
    for factor, name in enumerate("abcd", start=1):
        save_scaling(tmp_path / f"{name}.fbm", factor, convolved=name in "bc")
    for name in ("loop", "left", "gone"):
        save_looping(tmp_path / f"{name}.fbm")
    for name in ("chat", "embedder", "entities", "speech"):
        shutil.copy((GOLDEN | BUILT)[name], tmp_path / f"{name}.fbm")
    save_onnx_text(tmp_path / "wide.fbm", "wide (int64[1] n) => (float[k] y) { y = ConstantOfShape(n) }")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment |= {
        "PYTHONPATH": str(ROOT),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # Beside other tests, its workers would wait minutes for a core.
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    # Not in tmp_path, which is too long for a Unix socket's name.
    with tempfile.TemporaryDirectory() as scratch:
        command = [*isolated, sys.executable, "-m", "tests.serving.ray_cluster", tmp_path, scratch]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "all is well" in done.stdout
    assert len(cache_files()) == 4  # Only b, c and the two methods of Whisper have convolutions.
