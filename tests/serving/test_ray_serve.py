import importlib.util
import json
import os
import subprocess
import sys
import tempfile

from tests.serving.models import cache_files, save_looping, save_onnx_text, save_scaling
from tests.support import ROOT, program, unavailable

SCRIPT = """
import json, os, socket, sys
assert [name for _, name in socket.if_nameindex()] == ["lo"]

import ray
from ray import serve
from fbmodel import LimitError
from fbmodel.serving import ray_deployment
from tests.serving.models import ENDLESS, X, factor_of, save_scaling, turns

folder, scratch = sys.argv[1:]
ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=80 << 20,
         _node_ip_address="127.0.0.1", _temp_dir=scratch)
serve.start(proxy_location="Disabled")
deployment = ray_deployment(threads=1).options(num_replicas=2, max_ongoing_requests=1)
handle = serve.run(deployment.bind(folder), route_prefix=None)

def ask(name):
    return handle.options(multiplexed_model_id=name).remote(X)

def replicas_that_map_the_cache():
    maps = (open(f"/proc/{pid}/maps").read() for pid in os.listdir("/proc") if pid.isdigit())
    return sum(os.environ["FBMODEL_CACHE_DIR"] in text for text in maps)

report = {"factors": [factor_of(reply.result()) for reply in [ask(name) for name in "abcd" * 4]]}
report["replicas"] = replicas_that_map_the_cache()
save_scaling(os.path.join(folder, "a.fbm"), 9)
report["replaced"] = factor_of(ask("a").result())
for name in ("missing", ""):
    try:
        ask(name).result()
    except Exception as error:
        report[name] = str(error).splitlines()[-1]

limited = ray_deployment(threads=1, max_runs=1, max_queue=2, timeout=5, batch=["b"],
                         working_memory=64 << 20, max_response_size=1 << 20)
limited = limited.options(ray_actor_options={"num_cpus": 0})
handle = serve.run(limited.bind(folder), name="limited", route_prefix=None)
looping = handle.options(multiplexed_model_id="loop")
looping.remote(turns(1)).result()
stuck = [looping.remote(turns(ENDLESS)) for _ in range(4)]
report["beside"] = factor_of(ask("b").result())
report["stuck"] = []
for reply in stuck:
    try:
        reply.result()
    except (TimeoutError, serve.exceptions.BackPressureError) as error:
        report["stuck"].append(isinstance(error, TimeoutError))
report["after"] = looping.remote(turns(7)).result()["y"].tolist()
for count in (1 << 20, 1 << 26):
    try:
        handle.options(multiplexed_model_id="wide").remote(turns(count)).result()
    except (LimitError, MemoryError) as error:
        report.setdefault("lacked memory", []).append(isinstance(error, MemoryError))
ray.shutdown()
print(json.dumps(report))
"""


def test_two_replicas_answer_rightly_from_one_prepared_copy(tmp_path):
    if not importlib.util.find_spec("ray"):
        unavailable("ray is not installed")
    # Only loopback, since Ray listens widely and probes for cloud metadata. Its processes end with this one.
    isolated = [program("unshare"), "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    isolated += ["sh", "-c", f'{program("ip")} link set lo up && exec "$@"', "sh"]
    if subprocess.run([*isolated, "true"]).returncode:
        unavailable("network namespaces are not allowed here")
    for factor, name in enumerate("abcd", start=1):
        save_scaling(tmp_path / f"{name}.fbm", factor, convolved=name in "bc")
    save_looping(tmp_path / "loop.fbm")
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
        command = [*isolated, sys.executable, "-c", SCRIPT, tmp_path, scratch]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout.splitlines()[-1])
    assert report["factors"] == [1, 2, 3, 4] * 4
    assert (report["replicas"], report["replaced"]) == (2, 9)
    assert "no model named 'missing'" in report["missing"]
    assert "multiplexed_model_id" in report[""]
    assert (report["beside"], sorted(report["stuck"]), report["after"]) == (2, [False, True, True, True], [7])
    assert report["lacked memory"] == [False, True]
    assert len(cache_files()) == 2  # Only convolutions need an entry.
