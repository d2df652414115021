"""One inference worker: worker.py ENGINE MODEL THREADS INPUTS. It imports only what its engine needs.

Prints a line at its first answer, then its figures, and then obeys commands until its input closes:

    save PATH       write the first answer there
    inputs FOLDER   use these inputs from now on
    time SECONDS    run at least once and for that long, and print the least time

Each engine is a function that imports its libraries and returns `load(path, threads)`, which returns
`run(feed)`, which returns the outputs in order.
"""

import os
import sys
import time

import numpy as np


def fbmodel_engine():
    import onnxruntime  # noqa: F401

    import fbmodel

    return lambda path, threads: _in_order(fbmodel.load(path).graph_compile(threads=threads))


def imported_engine():
    import fbmodel.formats.fbm.plan_reader
    import fbmodel.runtime.compiling  # noqa: F401

    return fbmodel_engine()


def store_engine():
    import onnxruntime  # noqa: F401

    from fbmodel.serving import ModelStore

    def load(path, threads):
        folder, name = os.path.split(path)
        return _in_order(ModelStore(folder, threads=threads).get(name.removesuffix(".fbm")))

    return load


def _in_order(executable):
    return lambda feed: list(executable.run(feed).values())


def onnxruntime_engine(optimize=True):
    import onnxruntime

    def load(path, threads):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return lambda feed: session.run(None, feed)

    return load


def prepacked_engine():
    import ctypes

    load_as_saved, trim = onnxruntime_engine(optimize=False), ctypes.CDLL(None).malloc_trim

    def load(path, threads):
        run = load_as_saved(path, threads)
        trim(0)  # It packs each weight again to find the saved copy, and frees the result.
        return run

    return load


def openvino_engine():
    # Importing OpenVINO imports its converter, which reports that through the telemetry package.
    # It does without either if the import fails, and starts sooner.
    sys.modules["openvino_telemetry"] = sys.modules["openvino.tools.ovc"] = None
    import openvino

    core = openvino.Core()
    core.get_versions("CPU")  # Loads the plugin, which is a library like the rest.

    def load(path, threads):
        cache = os.environ["BENCH_CACHE_DIR"]
        was_filled = bool(os.listdir(cache))
        settings = {
            "CACHE_DIR": cache,
            "EXECUTION_MODE_HINT": "ACCURACY",
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": threads,
            "PERFORMANCE_HINT": "LATENCY",
        }
        compiled = core.compile_model(path, "CPU", settings)
        assert compiled.get_property("LOADED_FROM_CACHE") == was_filled, "OpenVINO passed over its cache"
        request = compiled.create_infer_request()
        return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()

    return load


ENGINES = {
    "fbmodel": fbmodel_engine,
    "imported": imported_engine,
    "store": store_engine,
    "onnxruntime": onnxruntime_engine,
    "prepacked": prepacked_engine,
    "openvino": openvino_engine,
}


def private_bytes() -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("RssAnon"))


def read_inputs(folder: str) -> dict:
    files = [file for file in os.listdir(folder) if file.endswith(".npy")]
    return {file.removesuffix(".npy"): np.load(f"{folder}/{file}") for file in files}


def least_time(run, feed: dict, seconds: float) -> float:
    times, deadline = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        run(feed)
        times.append(time.perf_counter() - start)
    return min(times)


def wait_until_idle(pause: float = 0.005) -> None:
    """An engine's threads spin for a while after a run, and would take a core from the next contender."""
    for _ in range(round(1 / pause)):
        used = time.process_time()
        time.sleep(pause)
        if time.process_time() - used < pause / 10:
            return


def main(engine: str, model: str, threads: str, inputs: str) -> None:
    feed, load = read_inputs(inputs), ENGINES[engine]()
    before, start = private_bytes(), time.perf_counter()
    run = load(model, int(threads))
    compiled = time.perf_counter()
    answer = run(feed)
    answered = time.perf_counter()
    print("answered", flush=True)
    print(compiled - start, answered - start, private_bytes() - before, flush=True)
    for line in sys.stdin:
        command, argument = line.rstrip("\n").split(" ", 1)
        reply = 0.0
        if command == "save":
            np.savez(argument, *answer)
        elif command == "inputs":
            feed = read_inputs(argument)
        else:
            reply = least_time(run, feed, float(argument))
            wait_until_idle()
        print(reply, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
