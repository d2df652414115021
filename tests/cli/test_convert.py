import os
from pathlib import Path

import numpy as np
import pytest

import fbmodel
from tests.support import optional


def test_loss_needs_the_option(cli, network):
    assert "--allow-loss" in cli.error("convert", network, "m.safetensors", status=5)
    assert not os.path.exists("m.safetensors")
    report = cli("convert", network, "m.safetensors", "--allow-loss").stdout
    assert ("(safetensors" in report, "node" in report) == (True, False)
    assert list(optional("safetensors.numpy").load_file("m.safetensors")) == ["fc.weight"]


def test_format_overrides_the_suffix(cli, network):
    assert cli.json("convert", network, "blob.onnx", "--format", "fbmodel")["format"] == "fbmodel"
    assert fbmodel.identify("blob.onnx").kind == "fbmodel"


def test_outputs_prune(cli, network):
    report = cli.json("convert", network, "z.fbm", "--outputs", "z", "--durable")
    assert (report["outputs"], report["params"], report["node_count"]) == (["z"], [], 1)
    assert report["content_hash"] == fbmodel.load("z.fbm").content_hash


def test_strip_and_alignment(cli, network):
    cli(
        "convert",
        network,
        "s.fbm",
        "--strip",
        "source-locations",
        "--strip",
        "tensor-names",
        "--alignment",
        4096,
    )
    stripped = fbmodel.load("s.fbm")
    assert [node.source_location for node in stripped.graph.nodes] == [""] * 3
    assert "fc.weight" not in stripped.tensors
    assert [tensor.ctypes.data % 4096 for tensor in stripped.tensors.values()] == [0]
    assert "power of two" in cli.error("convert", network, "s.fbm", "--alignment", 100, status=2)


def test_optimize(cli):
    optional("onnx")
    g = fbmodel.GraphBuilder()
    x = g.input("x", "float32", [1])
    g.Neg(x)
    g.output(g.Relu(g.Identity(x)), "y")
    fbmodel.save(g.model(), "m.fbm")
    assert cli.json("convert", "m.fbm", "o.fbm")["node_count"] == 3
    assert cli.json("convert", "m.fbm", "o.fbm", "--optimize")["node_count"] == 1


def test_external_data(cli):
    optional("onnx")
    g = fbmodel.GraphBuilder()
    g.output(g.Neg(g.parameter("w", np.ones(9000, np.float32))), "y")
    fbmodel.save(g.model(), "m.fbm")
    cli("convert", "m.fbm", "m.onnx", "--external-data")
    assert os.path.getsize("m.onnx") < 9000
    assert fbmodel.load("m.onnx").tensors["w"].sum() == 9000


def test_damage_is_not_carried_over(cli, damaged):
    assert "'w'" in cli.error("convert", damaged, "copy.fbm", status=4)
    assert not os.path.exists("copy.fbm")


@pytest.mark.slow
def test_damage_to_a_checkpoints_pickle_is_not_carried_over(cli):
    torch = optional("torch")
    torch.save({"weight": torch.ones(1 << 21)}, path := Path("m.pt"))
    path.write_bytes(path.read_bytes().replace(b"weight", b"weighs"))
    assert "data.pkl" in cli.error("convert", path, "copy.fbm", status=4)
