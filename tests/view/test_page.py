"""The page, in Chromium."""

import numpy as np
import pytest

import fbmodel
from tests.models import blocks_model, full_model
from tests.support import ROOT, optional
from tests.tuning import save_pair

pytestmark = pytest.mark.heavy


def saved(model, name="m.fbm", **options):
    fbmodel.save(model, name, **options)
    return name


def chain(count, name=lambda number: ""):
    nodes = [fbmodel.Node("Relu", (f"v{n}",), (f"v{n + 1}",), name=name(n)) for n in range(count)]
    return fbmodel.Graph([fbmodel.Value("v0")], [fbmodel.Value(f"v{count}")], nodes)


def test_the_summary(page):
    page.open(ROOT / "tests/golden/v1-built-embedder.fbm")
    assert page.driver.title == "v1-built-embedder.fbm"
    for expected in ("input_ids int64[batch, length]", "task feature-extraction", "tokenizer.json"):
        assert expected in page.text()


def test_a_call_opens_into_its_module_and_there_are_ways_back(page):
    page.open(saved(blocks_model()))
    page.tab("Graph")
    assert page.boxes() == ["x", "blocks.0", "blocks.1", "y"]
    page.enter("blocks.1", "conv", "MatMul")
    assert page.texts(".trail > *") == ["forward", "blocks.1", "conv"]
    for expected in ("blocks.1.conv.weight float32[2, 2], 16 B", "models.py:"):
        assert expected in page.text(".details")
    page.click(".back")
    assert (page.texts(".trail > *"), page.texts(".box.selected .title")) == (
        ["forward", "blocks.1"],
        ["conv"],
    )
    page.driver.back()
    page.settle()
    assert "MatMul" in page.boxes()
    page.click(".trail a", "forward")
    assert page.boxes() == ["x", "blocks.0", "blocks.1", "y"]


def test_a_node_shows_its_attributes_shapes_and_constants(page):
    g = fbmodel.GraphBuilder()
    flipped = g.Transpose(g.input("x", "float32", ["n", 4]), perm=[1, 0])
    g.output(g.Reshape(flipped, [2, -1]), "y")
    page.open(saved(g.model()))
    page.tab("Graph")
    page.enter("Transpose")
    assert "perm [1, 0] Inputs 1 x float32[n, 4]" in page.text(".details")
    page.enter("Reshape")
    assert "int64 [2, -1]" in page.text(".details")


def test_every_level_of_a_model_with_every_feature_is_drawn(page):
    page.open(saved(full_model()))
    page.tab("Graph")
    seen = set()
    for method in range(len(page.texts("#method option"))):
        page.run(f"location.hash = '#graph/0/{method}'")
        page.settle()
        seen |= set(page.boxes())
    assert {"If", "MatMul", "LeakyRelu"} <= seen
    page.run("location.hash = '#graph/7/x/n99.0/g'")
    page.settle()
    page.enter("If")
    page.click(".details a", "then_branch")
    assert page.texts(".trail > *") == ["forward", "then_branch"]
    assert len(page.texts(".edge")) >= 2


@pytest.mark.parametrize("exporter", ["names", "scopes", "torch"])
def test_a_flat_graph_is_grouped(page, exporter):
    onnx = optional("onnx")
    proto = fbmodel.export_onnx(blocks_model())
    for number, node in enumerate(proto.graph.node if exporter != "scopes" else ()):
        del node.metadata_props[:]
        node.name = f"/blocks.{number}/conv/MatMul" if exporter == "names" else f"node_{number}"
        if exporter == "torch":
            spaces = f": a.Net/blocks.{number}: a.Block/blocks.{number}.conv: nn.Conv2d/mm: aten.mm"
            trace = 'File "/home/me/net.py", line 7, in forward\nFile "/lib/torch/nn/conv.py", line 1'
            onnx.helper.set_metadata_props(node, {"namespace": spaces, "pkg.torch.onnx.stack_trace": trace})
    onnx.save(proto, "m.onnx")
    page.open("m.onnx")
    page.tab("Graph")
    assert page.texts(".box.weighted .line")[::2] == ["blocks.0.conv", "blocks.1.conv"]
    page.enter("MatMul")
    assert ("Source net.py:7" in page.text(".details")) == (exporter == "torch")


def test_a_node_is_found_inside_the_groups_of_a_large_graph(page):
    page.open(saved(chain(6000, lambda n: f"/body/layers.{n // 3}/op{n}")))
    page.tab("Graph")
    assert page.boxes()[1] == "layers.0 … layers.39"
    page.search("op4321")
    page.click(".details a", "Relu")
    assert page.texts(".trail > *")[-1] == "layers.1440"
    assert "/body/layers.1440/op4321" in page.text(".details")


def test_a_cache_and_a_mask_do_not_crowd_the_picture(page):
    g = fbmodel.GraphBuilder()
    x, mask = g.input("x", "float32", [2]), g.input("mask", "float32", [2])
    for layer in range(30):
        x = g.Sum(x, mask, g.input(f"past_{layer}", "float32", [2]))
    g.output(x, "y")
    page.open(saved(g.model()))
    page.tab("Graph")
    assert (page.texts(".box.input .title"), len(page.texts(".edge"))) == (["x", "mask", "30 inputs"], 33)
    assert page.texts(".box.operator .line")[0] == "also takes mask, past_1"


def test_tied_borrowed_and_prepared_bytes_are_marked(page, tmp_path):
    optional("onnxruntime")
    weight = np.ones(250, "f4")
    page.open(saved({"a.w": weight, "b.w": weight, "c.x": np.ones(500, "i1"), "c.y": np.ones(250, "f2")}))
    page.tab("Sizes")
    assert page.texts("tbody tr")[:4] == [
        "m.fbm 1.0 K 2.0 kB 100% 1 tied",
        "a.w float32[250] 250 1.0 kB 50%",
        "b.w float32[250] (1.0 kB) tied to a.w",
        "c 750 1.0 kB 50%",
    ]
    assert page.texts(".legend > span")[:3] == ["float32 1.0 kB", "int8 500 B", "float16 500 B"]
    page.open(save_pair(tmp_path, prepare=True)[1])
    page.tab("Sizes")
    rows = {row.split()[0]: row for row in page.texts("tbody tr")}
    assert ("borrowed" in rows["body"], "borrowed" in rows["head"]) == (True, False)
    assert rows["table"].endswith("prepared")


def test_the_table_is_searched_sorted_and_extended(page):
    page.open(saved({f"layer.{n}.w": np.zeros(n, "f2" if n % 2 else "f4") for n in range(1, 451)}, "m.gguf"))
    page.tab("Tensors")
    assert len(page.texts("td.name")) == 200
    page.click(".more button")
    assert len(page.texts("td.name")) == 400
    page.search("FLOAT16 layer.44")
    assert page.texts("td.name") == [f"layer.{n}.w" for n in range(441, 450, 2)]
    assert page.text("[role=status]").startswith("5 of 450 tensors")
    page.click("th button", "Size")
    assert page.texts("td.name")[0] == "layer.449.w"
    page.click("th button", "Size")
    assert page.texts("td.name")[0] == "layer.441.w"


def test_statistics_flag_nan_and_infinity(page):
    broken = np.array([np.nan, np.nan, np.inf, 1, 3], "f4")
    page.open(saved({"fine": np.arange(5.0), "broken": broken, "words": np.array(["a"])}), "--stats")
    page.click(".notice a", "1 tensor")
    assert page.texts("tbody tr") == ["broken float32 [5] 20 B 1 3 2 1 2 NaN1 infinite"]
    page.choose("All tensors")
    assert (len(page.texts(".histogram")), page.texts("tbody tr")[2].split()[-1]) == (2, "text")


def test_two_models_are_compared_on_one_tree(page):
    before, after = blocks_model(), blocks_model()
    after.module["blocks.1.conv.weight"] = np.diag([3, 3.5]).astype("f4")
    before.module.add_parameter("old", np.ones(1))
    page.open(saved(before, "a.fbm", metadata={"rev": 1}), saved(after, "b.fbm", metadata={"rev": 2}))
    assert page.texts("h2")[0] == "Tensors: 1 changed, 1 removed, 1 equal"
    rows = page.texts("[role=treegrid] tbody tr")
    assert "weight float32[2, 2] 25% of values, by up to 0.5 0.5 11.8%" in rows
    assert ("old float64[1] removed" in rows, any(row.startswith("0 ") for row in rows)) == (True, False)
    assert "rev 1 2" in page.text(".cards")
    page.click("input[type=checkbox]")
    assert any(row.startswith("0 Block") for row in page.texts("[role=treegrid] tbody tr"))
    page.tab("Graph")
    assert page.texts(".box:has(.changed) .title") == ["blocks.1"]
    page.enter("blocks.1")
    page.click(".models a", "a.fbm")
    assert page.texts(".trail > *") == ["forward", "blocks.1"]
    page.tab("Summary")
    assert "rev 1" in page.text()
    page.open("a.fbm", "a.fbm")
    assert page.texts("h2") == ["No differences"]


def test_the_keyboard_is_enough(page):
    page.open(saved(blocks_model()))
    page.press("TAB", "TAB", "ENTER", "TAB", "TAB", "TAB")
    page.press("ARROW_DOWN", "ARROW_LEFT")
    assert (page.focused(), len(page.texts("tbody tr"))) == ("blocks", 2)
    page.press("ENTER", "ARROW_DOWN")
    assert page.focused() == "0"
    page.run("document.getElementById('tab-graph').focus()")
    page.press("ENTER", "ARROW_DOWN")
    assert page.focused() == "x"
    page.press("ARROW_DOWN", "ARROW_DOWN", "ENTER")
    assert page.texts(".trail > *") == ["forward", "blocks.1"]
    page.press("ARROW_DOWN", "ARROW_DOWN", "ENTER", "ESCAPE", "ESCAPE")
    assert (page.texts(".trail > *"), page.focused()) == (["forward"], "blocks.1")
    page.press("/", "b", "-", "0")
    assert page.run("return document.activeElement.value") == "b-0"
    page.search("1.conv matmul")
    page.press("ENTER")
    assert (page.texts(".trail > *"), page.focused()) == (["forward", "blocks.1", "conv"], "MatMul")


def test_each_result_of_a_search_is_reached_by_keyboard_and_the_place_is_kept(page):
    page.open(saved(blocks_model()))
    page.tab("Graph")
    page.press("/", "conv.weight", "ARROW_DOWN", "ARROW_DOWN", "ENTER")
    assert page.texts(".trail > *") == ["forward", "blocks.1", "conv"]
    page.press("/", "ARROW_DOWN", "ARROW_DOWN", "ARROW_UP", "ENTER")
    page.tab("Tensors")
    page.tab("Graph")
    assert page.texts(".trail > *") == ["forward", "blocks.0", "conv"]


def test_the_keyboard_goes_past_show_more_and_back_to_the_search(page):
    page.open(saved(chain(60, lambda n: f"op{n}")))
    page.tab("Graph")
    page.press("/", "relu", "ARROW_DOWN", "ARROW_UP")
    assert page.run("return document.activeElement.value") == "relu"
    page.press(*["ARROW_DOWN"] * 51, "ENTER", "ENTER")
    assert (page.texts(".box.selected .title"), "op50" in page.text(".details")) == (["Relu"], True)


def test_numbered_layers_are_in_order_whatever_lies_between_them(page):
    page.open(saved({name: np.ones(1) for name in ("10.w", "norm", "2.w", "scale", "1.w")}))
    page.tab("Sizes")
    assert page.texts(".branch .name")[1:] == ["1.w", "norm", "2.w", "scale", "10.w"]


def adding(*constants):
    outer = fbmodel.GraphBuilder(fbmodel.Module("Net"))
    x = outer.input("x", "float32", [20])
    for number, constant in enumerate(constants):
        g = fbmodel.GraphBuilder(fbmodel.Module("Shift"))
        g.output(g.Add(g.input("x", "float32", [20]), g.constant(np.full(20, constant, "f4"))), "y")
        outer.module.add_module(f"shift{number}", g.model().module)
        x = outer.call(f"shift{number}", x)
    outer.output(outer.Mul(x, outer.parameter("w", np.ones(20, "f4"))), "y")
    return outer.model()


def test_a_changed_constant_marks_its_call_and_is_no_parameter(page):
    page.open(saved(adding(1, 2, 3), "a.fbm"), saved(adding(1, 5, 3)))
    page.tab("Graph")
    assert page.texts(".box:has(.changed) .title") == ["shift1"]
    page.tab("Sizes")
    assert page.texts("tbody td.number")[:2] == ["20", "320 B"]


def exported(value, scope):
    """As PyTorch exports: the nodes' names have the modules, and the matrices' names do not."""
    onnx, layers = optional("onnx"), {10: ("x", "h"), 2: ("h", "y")}
    nodes = [
        onnx.helper.make_node("MatMul", [x, f"onnx::MatMul_{n}"], [y], f"{scope}.{n}/MatMul")
        for n, (x, y) in layers.items()
    ]
    weights = [
        onnx.numpy_helper.from_array(np.full((5, 5), value, "f4"), f"onnx::MatMul_{n}") for n in layers
    ]
    x, y = ([onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [5])] for name in "xy")
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph(nodes, "g", x, y, weights)), f"{value}.onnx")
    return f"{value}.onnx"


@pytest.mark.parametrize("scope", ["/layers", "/layers/layers"], ids=["ModuleList", "Sequential"])
def test_weights_without_a_path_count_towards_the_modules_that_read_them(page, scope):
    page.open(exported(1, scope), exported(2, scope))
    for tab in ("Changes", "Sizes"):
        page.tab(tab)
        assert page.texts(".branch .name")[1:] == ["layers", "2.onnx::MatMul_2", "10.onnx::MatMul_10"]


def test_dark_and_narrow(page):
    page.open(ROOT / "tests/golden/v1-built-chat.fbm", "--stats")
    brightness = {}
    for scheme in ("dark", "light"):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        page.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        brightness[scheme] = int(
            page.run("return getComputedStyle(document.body).backgroundColor")[4:].split(",")[0]
        )
    assert brightness["dark"] < 50 < 200 < brightness["light"]
    metrics = {"width": 360, "height": 640, "deviceScaleFactor": 1, "mobile": False}
    page.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    for tab in page.texts(".tabs a"):
        page.tab(tab)
        assert page.run("return document.documentElement.scrollWidth") == 360, tab
    weight = np.ones(4)
    page.open(saved(dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), weight)))
    page.tab("Sizes")
    assert page.run("return document.querySelector('.branch').offsetWidth") > 140
    page.open(saved({"w": np.full(2, np.nan)}), "--stats")
    page.tab("Tensors")
    assert page.texts("td.name") == ["w 2 NaN"]


@pytest.mark.parametrize(
    "text",
    [
        '</script><img src="x" onerror="console.log(1)">',
        "<!--<script>",
        "{data}&amp;'",
        "__proto__",
        "a\u202eb\0",
    ],
)
def test_names_and_metadata_stay_text(page, text):
    def model(value):
        g = fbmodel.GraphBuilder(fbmodel.Module(text))
        weight = g.parameter(f"{text}.w", np.full(1, value))
        g.output(g.op(text, g.input(text, "float32", [text]), weight, **{text: text}))
        return g.model().replace(metadata={text: text * value}, assets={text: b""})

    name = "<i>&amp;.fbm"
    page.open(saved(model(1), name), saved(model(2)), "--stats")
    shown = text.replace("\u202e", "\\u{202e}").replace("\0", "\\u{0}")
    for tab in page.texts(".tabs a"):
        page.tab(tab)
        assert shown in page.run("return document.querySelector('main').textContent"), tab
        assert page.run("return document.querySelectorAll('img, script, h1 i').length") == 2
    assert page.driver.title == f"{name} and m.fbm"


def test_a_model_with_nothing_in_it(page):
    for model in ({}, fbmodel.Graph([], []), chain(0)):
        page.open(saved(model), "--stats")
        for tab in page.texts(".tabs a"):
            page.tab(tab)
        assert "0 tensors" in page.text()


def test_no_box_loses_its_last_edge(page):
    g = fbmodel.GraphBuilder()
    x = g.input("x", "float32", [2])
    g.output(g.Sum(*(g.Relu(x) for _ in range(78))), "y")
    page.open(saved(g.model()))
    page.tab("Graph")
    assert (len(page.texts(".edge")), page.texts(".box.operator .line")) == (2 * 78 + 1, [])


def branching(constant):
    g = fbmodel.GraphBuilder()
    x, weight = g.input("x", "float32", [20]), g.parameter("w", np.ones(20, "f4"))
    first, second = g.subgraph(), g.subgraph()
    first.output(first.Add(first.Mul(x, weight), first.constant(np.full(20, constant, "f4"))))
    second.output(second.Neg(x))
    g.output(g.If(g.input("flag", "bool", []), then_branch=first, else_branch=second), "y")
    return g.model()


def test_a_branch_shows_what_it_reads_from_outside_and_its_constants_are_examined(page):
    page.open(saved(branching(1), "a.fbm"), saved(branching(np.nan)), "--stats")
    assert page.texts("h2")[0] == "Tensors: 1 changed, 1 equal"
    page.tab("Summary")
    assert page.text(".notice") == "NaN or infinity in 1 tensor."
    page.tab("Graph")
    assert page.texts(".box:has(.changed) .title") == ["If"]
    page.enter("If")
    assert (
        "flag bool[] from input flag Read by its graphs 2 x float32[20] from input x w float32[20]"
        in page.text(".details")
    )
    page.press("ENTER", "ENTER")
    assert (page.texts(".box.input .line"), page.texts(".box.weighted .line")[0]) == (
        ["float32[20]", "from input x"],
        "w float32[20]",
    )
    assert page.texts(".box:has(.changed) .title") == ["Add"]
    page.enter("Add")
    assert "20 NaN" in page.text(".details")


def test_switching_models_keeps_the_place_by_its_name(page):
    optional("onnx")
    g = fbmodel.GraphBuilder(fbmodel.Module("Net"))
    g.module.add_module("inner", blocks_model().module)
    g.output(g.call("inner", g.Neg(g.Neg(g.input("x", "float32", ["n", 2])))), "y")
    page.open(saved(g.model()), saved(g.model(), "m.onnx"))
    page.tab("Graph")
    page.enter("inner")
    page.click(".models a", "m.fbm")
    assert (page.texts(".trail > *"), page.boxes()[1]) == (["forward", "inner"], "blocks.0")
