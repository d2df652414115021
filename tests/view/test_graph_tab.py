"""Finding one's way in the Graph tab, in Chromium."""

import numpy as np
import pytest

import fbmodel
from tests.models import blocks_model
from tests.support import optional
from tests.view.test_page import branching, chain, saved

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

VIEW = "const at = document.querySelector('.canvas'); return [at.firstChild.style.width, at.scrollTop]"
IS_ON_SCREEN = """
const [box, pane] = [".selected.box", ".canvas"].map(s => document.querySelector(s).getBoundingClientRect());
return box.top >= pane.top && box.bottom <= pane.bottom && box.left >= pane.left && box.right <= pane.right"""


def graph_of(page, model, *more):
    page.open(saved(model, *more))
    page.tab("Graph")


def calling(*steps):
    """`fc` has a weight and `act` has none. Any other step is an operator."""
    g = fbmodel.GraphBuilder(fbmodel.Module("Net"))
    for name, kind in (("fc", "Dense"), ("act", "Swish")):
        inner = fbmodel.GraphBuilder(fbmodel.Module(kind))
        x = inner.input("x", "float32", [2])
        factor = inner.parameter("w", np.ones(2, "f4")) if name == "fc" else x
        inner.output(inner.Mul(inner.Sigmoid(x), factor), "y")
        g.module.add_module(name, inner.model().module)
    x = g.input("tokens", "float32", [2])
    for step in steps:
        x = g.call(step, x) if step in ("fc", "act") else g.op(step, x)
    g.output(x, "scores")
    return g.model()


@pytest.mark.parametrize("steps", [("act", "fc", "act"), ("fc", "fc", "fc", "Neg")], ids="-".join)
def test_each_call_of_a_module_is_a_box_of_its_own(page, steps):
    optional("onnx")
    for name in ("m.fbm", "m.onnx"):
        graph_of(page, calling(*steps), name)
        assert (page.boxes(), len(page.texts(".edge"))) == (["tokens", *steps, "scores"], len(steps) + 1)


def test_a_branch_has_the_size_of_its_own_weights(page):
    model = branching(1)
    model.module.add_parameter("unused", np.ones(1000))
    graph_of(page, model)
    for choice, facts in (("then_branch", "2 nodes · 160 B"), ("else_branch", "1 node")):
        page.go("#graph/0/0")
        page.enter("If")
        page.click(".details a", choice)
        assert page.texts(".details > :is(h2, p)")[:2] == [choice, facts]


def test_a_run_of_calls_has_the_size_of_what_they_read(page):
    graph_of(page, calling(*["fc", "act"] * 50))
    assert page.texts(".box.run .line")[1] == "34 nodes · 8 B"


@pytest.mark.parametrize("name", ["m.fbm", "m.onnx"])
def test_search_finds_whatever_a_box_shows(page, name):
    optional("onnx")
    graph_of(page, calling("act", "fc", *["Neg"] * 12), name)
    run = page.texts(".box.run .title")[0]
    found = [("scores", [], "scores"), ("swish", [], "act"), (run, [], run), ("fc.w", ["fc"], "Mul")]
    for query, trail, title in [*found, ("tokens", [], "tokens")]:
        page.search(query + "\n")
        page.settle()
        assert (page.trail()[1:], page.selected()) == (trail, [title]), query


def test_search_finds_a_dotted_path_whose_nodes_are_named_with_slashes(page):
    graph_of(page, chain(12, lambda n: f"/encoder/layer.{n // 4}/{'ab'[n // 2 % 2]}/op{n}"))
    page.search("encoder.layer.1.b")
    page.click(".details a .dim", "encoder.layer.1.b")
    assert (page.trail()[-1], page.selected()) == ("layer.1", ["b"])


def test_a_double_click_opens_one_level(page):
    from selenium.webdriver import ActionChains

    graph_of(page, blocks_model())
    box = page.driver.find_element("css selector", ".box.module")
    ActionChains(page.driver, duration=0).click(box).pause(0.15).click().perform()
    page.settle()
    assert (page.trail(), page.selected()) == (["forward", "blocks.0"], [])


def test_choosing_a_method_keeps_both_ways_back(page):
    model = blocks_model()
    model.module.add_method("other", chain(1))
    graph_of(page, model)
    page.choose("blocks.1.conv.forward")
    assert page.trail() == ["forward", "blocks.1", "conv"]
    page.click(".back")
    assert (page.trail(), page.selected()) == (["forward", "blocks.1"], ["conv"])
    page.choose("other")
    page.click(".back")
    assert page.trail() == ["forward", "blocks.1"]
    page.run("document.getElementById('method').focus()")
    page.press("ARROW_UP", "ARROW_UP")
    assert page.trail() == ["forward", "blocks.0"]
    page.back()
    assert page.trail() == ["forward", "blocks.1"]


def test_selection_zoom_and_place_are_kept_on_return(page):
    graph_of(page, calling(*["act", "Neg"] * 15, "fc"))
    page.press("+", "+")
    page.run("document.querySelector('.canvas').scrollTop = 1e5")
    left = page.run(VIEW)
    for way_back in (page.back, lambda: page.press("ESCAPE")):
        page.enter("fc")
        way_back()
        assert (page.run(VIEW), page.selected()) == (left, ["fc"])
    page.enter("scores")
    page.tab("Sizes")
    page.tab("Graph")
    assert (page.run(VIEW), page.selected(), left[1] > 0) == (left, ["scores"], True)


def test_the_ends_of_a_level_are_named_and_lead_on(page):
    graph_of(page, calling("act", "fc"))
    page.enter("fc")
    assert (page.texts(".box.input .line")[-1], page.texts(".box.output .line")[-1]) == (
        "from act",
        "to output scores",
    )
    page.enter("x")
    page.click(".details a", "act")
    assert (page.trail(), page.selected()) == (["forward"], ["act"])
    page.click(".details a", "fc")
    assert page.selected() == ["fc"]
    page.back()
    assert (page.trail(), page.selected()) == (["forward", "fc"], ["x"])


def test_ends_whose_names_end_alike_are_told_apart(page):
    names = ["x", *(f"/net/layer.{n // 2}/norm/{('Neg', 'Relu')[n % 2]}_output_0" for n in range(6))]
    nodes = [fbmodel.Node("Relu", (names[n],), (names[n + 1],), name=names[n + 1]) for n in range(6)]
    graph_of(page, fbmodel.Graph([fbmodel.Value("x")], [fbmodel.Value(names[-1])], nodes))
    page.enter("layer.1.norm")
    assert page.boxes()[::3] == ["layer.0/norm/Relu_output_0", "layer.1/norm/Relu_output_0"]
    assert page.texts(".box:is(.input, .output) .line") == ["from layer.0.norm", "to layer.2.norm"]
    graph_of(page, chain(0))
    assert page.boxes() == ["v0 (input)", "v0 (output)"]


def test_the_picture_and_the_panel_follow_the_selection(page):
    g = fbmodel.GraphBuilder()
    x = g.input("x", "float32", [2])
    for _ in range(20):
        x = g.Sum(*[x] * 14)
    g.output(x, "y")
    graph_of(page, g.model())
    page.press(*"+++", *["ARROW_DOWN"] * 2)
    for key in ["ARROW_DOWN"] * 8 + ["ARROW_LEFT"] * 8:
        assert page.run("const at = document.querySelector('aside'); at.scrollTop = 99; return at.scrollTop")
        page.press(key)
        assert (page.run(IS_ON_SCREEN), page.run("return document.querySelector('aside').scrollTop")) == (
            True,
            0,
        )


def test_tab_goes_on_from_the_selected_box_and_comes_round_to_it(page):
    graph_of(page, chain(30, lambda n: f"op{n}"))
    page.run("document.querySelectorAll('.box')[25].focus()")
    page.run("document.querySelector('.canvas').scrollTop = 0")
    stops = []
    while "g" not in stops and len(stops) < 20:
        page.press("TAB")
        stops.append(page.run("return document.activeElement.localName"))
    assert (stops[:2], stops[-1], "input" in stops) == (["aside", "a"], "g", True)
    assert ("op24" in page.text(".details"), page.run(IS_ON_SCREEN)) == (True, True)


def test_tab_reaches_the_results_of_a_search_and_the_panel_of_a_level(page):
    def tab_to(selector):
        for _ in range(8):
            page.press("TAB")
            if page.run("return document.activeElement.matches(arguments[0])", selector):
                return
        pytest.fail(f"Tab does not reach {selector}")

    graph_of(page, calling("act", "fc", "Neg"))
    tab_to("aside")
    assert (page.text("aside h2"), page.selected()) == ("forward", [])
    # At first nothing is selected, and then the result before is.
    for query, title in (("swish", "act"), ("dense", "fc"), ("dense", "fc")):
        page.press("/", query)
        tab_to("aside a")
        assert page.text("aside h2") == "Found 1"
        page.press("ENTER")
        assert (page.selected(), page.text("aside h2")) == ([title], title)
    page.enter("Neg")
    page.press("/")
    page.enter("Neg")
    assert page.text("aside h2") == "Neg"


def test_any_address_gives_a_page(page):
    page.open(saved(blocks_model()))
    odd = (
        "length",
        "__proto__",
        "map",
        "-1",
        "1.5",
        "1e99",
        "%",
        "",
        "@",
        "@n99999",
        "@input0",
        "g0",
        "n0.9",
    )
    addresses = [
        f"#{start}{part}" for part in odd for start in ("", "graph/", "graph/0/", "graph/0/0/", "sizes/")
    ]
    script = """return arguments[0].filter((address) => {
        history.replaceState(null, "", address);
        dispatchEvent(new Event("hashchange"));
        return !document.querySelector(address.startsWith("#graph") ? "main .box" : "main .card");
    })"""
    assert page.run(script, addresses) == []
