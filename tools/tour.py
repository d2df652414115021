"""The main job from end to end, through the `fbmodel` command. Writes only to a temporary folder."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import fbmodel


def write_classifier(path: Path) -> Path:
    """A small ONNX model with random weights."""
    random = np.random.default_rng(0)
    g = fbmodel.GraphBuilder()
    x = g.input("pixels", "float32", ["batch", 784])
    hidden = g.Relu(
        g.MatMul(x, g.parameter("hidden.weight", random.normal(0, 0.05, (784, 128)).astype("f4")))
    )
    scores = g.MatMul(hidden, g.parameter("head.weight", random.normal(0, 0.05, (128, 10)).astype("f4")))
    g.output(g.Softmax(scores, axis=-1), "probabilities")
    fbmodel.save(g.model(), path)
    return path


def show(*arguments: object) -> None:
    print("\n$ fbmodel", *arguments, flush=True)
    if status := subprocess.run([sys.executable, "-m", "fbmodel", *map(str, arguments)]).returncode:
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/quickstart", description=__doc__)
    parser.add_argument("model", nargs="?", help="a model file or folder of any readable format")
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder) / "model.fbm"
        show("convert", model or write_classifier(Path(folder) / "classifier.onnx"), target)
        for command in ("identify", "inspect", "verify"):
            show(command, target)
        if fbmodel.load(target).graph is None:
            print("\nThis model is only tensors, so there is nothing to run.")
        else:
            show("run", target)


if __name__ == "__main__":
    main()
