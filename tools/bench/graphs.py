"""Large graphs against onnx.load, and the cost of importing the package.

The graph is a chain of named nodes. "Open" gets as far as the graph's inputs and outputs, which for us leaves
the nodes undecoded and unchecked. "Walk" then reads each node's operator, inputs and outputs. The limit of
`import fbmodel` is `import numpy`, which it includes.
"""

import subprocess
import sys
from pathlib import Path

from tools.bench.measure import best_time, isolated, keep_best

SIZES = (10_000, 100_000)


def measure(folder: Path, rounds: int, only: list[str]) -> dict:
    results: dict = {}
    for count in SIZES:
        isolated(write_graph, folder, count)
        for contender, timer in [("fbmodel", time_ours), ("onnx.load", time_onnx)] * rounds:
            for task, seconds in isolated(timer, folder, count).items():
                keep_best(results, f"{task}: {count:,} nodes", contender, seconds)
    for contender, package in [("fbmodel", "fbmodel"), ("limit", "numpy")] * 10 * rounds:
        script = (
            f"import time; start = time.perf_counter(); import {package}; print(time.perf_counter() - start)"
        )
        keep_best(
            results,
            "import: package",
            contender,
            float(subprocess.check_output([sys.executable, "-c", script])),
        )
    return results


def write_graph(folder: str, count: int) -> None:
    """Named nodes, as an exporter writes them. One in four has an attribute, and one in four two inputs."""
    import onnx
    from onnx.helper import make_graph, make_model, make_node, make_tensor_value_info

    import fbmodel

    nodes, value = [], "x"
    for n in range(count):
        op_type = ("Relu", "Add", "Transpose", "Tanh")[n % 4]
        name, attributes = f"/layers.{n // 4}/{op_type}", {"perm": [1, 0]} if op_type == "Transpose" else {}
        inputs = [value, "x"] if op_type == "Add" else [value]
        nodes.append(make_node(op_type, inputs, [value := f"{name}_output_0"], name, **attributes))
    ends = [[make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", "n"])] for name in ("x", value)]
    onnx.save(make_model(make_graph(nodes, "chain", *ends)), f"{folder}/graph.onnx")
    fbmodel.convert(f"{folder}/graph.onnx", f"{folder}/graph.fbm")


def time_ours(folder: str, count: int) -> dict[str, float]:
    import fbmodel

    def opened():
        graph = fbmodel.load(f"{folder}/graph.fbm").graph
        return graph, graph.inputs[0].name, graph.outputs[0].name

    return _times(opened, lambda graph: _walk((n.op_type, n.inputs, n.outputs) for n in graph.nodes), count)


def time_onnx(folder: str, count: int) -> dict[str, float]:
    import onnx

    def opened():
        graph = onnx.load(f"{folder}/graph.onnx", load_external_data=False).graph
        return graph, graph.input[0].name, graph.output[0].name

    return _times(
        opened, lambda graph: _walk((n.op_type, n.input[:], n.output[:]) for n in graph.node), count
    )


def _walk(nodes) -> int:
    return sum(1 for op_type, inputs, outputs in nodes if op_type and inputs and outputs)


def _times(opened, walk, count: int) -> dict[str, float]:
    def walked():
        graph = opened()[0]
        assert walk(graph) == count
        return graph

    return {"graph open": best_time(opened), "graph open and walk": best_time(walked, budget=1)}
