from pathlib import Path

import numpy as np
import pytest

import fbmodel
from tests.support import optional


def test_a_graph_model(cli, network):
    report = cli.json("inspect", network)
    assert report["inputs"] == [{"name": "x", "type": "float32[batch, 3]"}]
    assert [value["name"] for value in report["outputs"]] == ["y", "z"]
    assert report["operators"] == {"MatMul": 1, "Relu": 1, "Neg": 1}
    assert (report["parameters"], report["tensor_bytes"]) == (6, 24)
    assert (report["metadata"], report["assets"]) == ({"rev": 3}, {"config.json": 2})
    assert report["file_bytes"] == Path(network).stat().st_size
    lines = cli.lines("inspect", network)
    assert {"x float32[batch, 3]", "MatMul 1", "fc.weight float32 [3, 2] 24 B", "rev 3"} <= set(lines)
    assert any(line.startswith("%z = Neg(%x)") for line in cli.lines("inspect", network, "--graph"))
    assert "forward" in cli.error("inspect", network, "--graph", "froward", status=5)


@pytest.fixture
def layered(cli):
    embedding = np.ones((10, 4), np.float32)
    layers = {f"net.layers.{n}.{part}.w": np.ones(25, np.int8) for n in range(12) for part in ("up", "down")}
    return {"net.embed.w": embedding, **dict(sorted(layers.items())), "head.w": embedding}


@pytest.mark.parametrize("suffix", ["fbm", "safetensors", "npz", "gguf"])
def test_names_imply_a_tree_in_any_format(cli, layered, suffix):
    if suffix == "gguf":
        optional("gguf")
    fbmodel.save(layered, f"m.{suffix}", allow_loss=True)
    lines = [line.lstrip("│├└─ ") for line in cli.lines("inspect", f"m.{suffix}")]
    assert {"layers 600 600 B", "0..11 50 50 B each of 12", "head 40 160 B"} <= set(lines)
    assert "Tensors 10 of 26; --all shows the rest" in lines


def test_depth_filter_and_ties(cli, layered):
    fbmodel.save(layered, "m.fbm")
    assert "tensors 26 (1 tied), with 640 parameters" in cli.lines("inspect", "m.fbm")
    assert not any("layers 600" in line for line in cli.lines("inspect", "m.fbm", "--depth", 1))
    assert cli.lines("inspect", "m.fbm", "-f", "*.11.u?.w", "-f", "head") == [
        "net.layers.11.up.w int8 [25] 25 B",
        "head.w float32 [10, 4] 160 B tied to net.embed.w",
        "2 of 26 tensors, 185 B",
    ]
    assert sum(" int8 [25]" in line for line in cli.lines("inspect", "m.fbm", "--all")) == 24


def test_modules_show_their_class_methods_and_flag(cli):
    child = fbmodel.Module("Linear", optimize=False)
    child.add_parameter("weight", np.ones(4, np.float16))
    child.add_method("reset", fbmodel.Graph([], []))
    root = fbmodel.Module("Net")
    root.add_module("fc", child)
    root.add_module("act", fbmodel.Module("ReLU"))
    fbmodel.save(root, "m.fbm")
    lines = cli.lines("inspect", "m.fbm")
    start = lines.index("Modules") + 1
    assert lines[start : start + 3] == [
        "(root) Net 4 8 B",
        "├─ fc Linear 4 8 B reset(), not optimized",
        "└─ act ReLU",
    ]


def test_a_branch_adds_up(cli):
    fbmodel.save({"a.w": np.ones(1), "b": np.ones(2), "c": np.ones(3)}, "m.fbm")
    assert {"(root) 6 48 B", "├─ a 1 8 B", "└─ (2 tensors) 5 40 B"} <= set(cli.lines("inspect", "m.fbm"))


def test_metadata_of_every_type_is_valid_json(cli):
    metadata = {"b": b"\xff", "n": np.float32("nan"), "a": np.eye(2, dtype=int), "long": ["token"] * 999}
    fbmodel.save({}, "m.fbm", metadata=metadata)
    report = cli.json("inspect", "m.fbm")
    assert report["metadata"] == {"b": {"base64": "/w=="}, "n": "nan", "a": [[1, 0], [0, 1]]}
    assert list(report["large_metadata"]) == ["long"]
    assert cli.json("inspect", "m.fbm", "--all")["metadata"]["long"] == metadata["long"]


def test_no_weight_is_read(cli, python):
    fbmodel.save({"w": np.broadcast_to(np.uint8(1), 64 << 20)}, "m.fbm")
    script = """
        import re, sys
        from fbmodel.inspection.summary import summarize
        from fbmodel.options import GraphLoadConfig
        from fbmodel.serializer.opening import open_model
        opened = open_model("m.fbm", None, GraphLoadConfig())
        summarize(*opened, [], whole_values=True)
        print(re.search(r"m\\.fbm\\n.*?Rss: +(\\d+)", open("/proc/self/smaps").read(), re.DOTALL)[1])
    """
    assert int(python(script)) < 8192


def test_a_name_with_very_many_dots(cli):
    fbmodel.save({"a." * 5000 + "w": np.ones(1)}, "m.fbm")
    assert cli.json("inspect", "m.fbm")["modules"]["bytes"] == 8
    assert "Modules" in cli.lines("inspect", "m.fbm", "--all")


def test_an_overlay_shows_what_it_borrows(cli, network):
    cli("edit", network, "--set", "k=v", "--base", network, "-o", "edited.fbm")
    cli("convert", "edited.fbm", "tuned.fbm", "--base", network)
    lines, report = cli.lines("inspect", "tuned.fbm"), cli.json("inspect", "tuned.fbm")
    assert "base m.fbm, from which it borrows 24 B: 1 of 1 tensor" in lines
    assert "fc.weight float32 [3, 2] 24 B borrowed" in lines
    assert (report["base"]["borrowed_bytes"], report["tensors"][0]["borrowed"]) == (24, True)
    assert report["file_bytes"] == Path("tuned.fbm").stat().st_size
    assert cli.json("inspect", network)["base"] is None
