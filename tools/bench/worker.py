"""One inference worker: worker.py ENGINE MODEL INPUTS SECONDS. It imports only what its engine needs.

Prints a line at its first answer, then its figures, then waits for its input to close, to be weighed.
"""

import sys
import time

import numpy as np
import onnxruntime


def private_bytes() -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("RssAnon"))


def main(engine: str, model: str, inputs: str, seconds: str) -> None:
    feed = {name: np.load(f"{inputs}/{name}.npy") for name in sys.argv[5:]}
    if engine == "fbmodel":
        import fbmodel

    before, start = private_bytes(), time.perf_counter()
    if engine == "fbmodel":
        run = fbmodel.load(model).graph_compile(threads=1).run
    else:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

        def run(feed):
            return session.run(None, feed)

    compiled = time.perf_counter() - start
    run(feed)
    print("answered", flush=True)
    private, latency, deadline = private_bytes() - before, float("inf"), time.perf_counter() + float(seconds)
    while (start := time.perf_counter()) < deadline:
        run(feed)
        latency = min(latency, time.perf_counter() - start)
    print(compiled, private, latency, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:5])
