"""The command, and what it puts in a page."""

import json
import re
import webbrowser
from pathlib import Path
from urllib.request import url2pathname

import numpy as np
import pytest
from click.testing import CliRunner

import fbmodel
from fbmodel.cli import main
from fbmodel.inspection.statistics import statistics
from fbmodel.inspection.view.content import content
from fbmodel.inspection.view.grouping import MOST_BOXES, NodeRow, grouped
from fbmodel.inspection.view.scopes import Scope
from fbmodel.storage.urls import without_credentials
from tests.models import blocks_model, tensor_of
from tests.support import optional


@pytest.fixture
def view(tmp_path, monkeypatch):
    optional("netron")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    fbmodel.save(blocks_model(), "m.fbm")
    return lambda *arguments: CliRunner().invoke(main, ["view", *arguments], catch_exceptions=False)


def test_the_browser_is_opened_unless_a_file_is_named(view, monkeypatch):
    opened = []
    monkeypatch.setattr(webbrowser, "open", opened.append)
    assert (view("m.fbm", "-o", "out/page.html").exit_code, opened) == (0, [])
    assert "No browser was found" in view("m.fbm").output
    assert (
        Path(url2pathname(opened[0].removeprefix("file://"))).read_bytes()
        == Path("out/page.html").read_bytes()
    )


def test_a_page_never_replaces_a_model(view):
    for name in ("own", "other"):
        fbmodel.save({}, name)
    for name, status in (("own", 5), ("other", 5), ("m.fbm", 2)):
        assert (view("own", "-o", name).exit_code, fbmodel.identify(name).kind) == (status, "fbmodel")
    assert [view("own", "-o", name).exit_code for name in ("new.onnx", ".", "out/")] == [2, 2, 2]


def test_a_page_tells_no_more_of_where_its_models_lie_than_it_must(view, tmp_path):
    for folder in "ab":
        Path(folder).mkdir()
        fbmodel.save({}, f"{folder}/m.fbm")
    view(str(tmp_path / "a/m.fbm"), "b/m.fbm", "-o", "page.html")
    page = Path("page.html").read_text("utf-8")
    assert ("<title>a/m.fbm and b/m.fbm</title>" in page, tmp_path.name in page) == (True, False)
    assert without_credentials("https://me:secret@host/a@b/m.fbm?sig=x@y") == "https://host/a@b/m.fbm"


@pytest.mark.parametrize(("more", "status"), [([], 0), (["--stats"], 4), (["m.fbm"], 4)])
def test_weights_are_read_and_checked_only_for_statistics_or_a_comparison(view, more, status):
    fbmodel.save({"w": np.full(4096, 7, np.uint8)}, "m.fbm")
    damaged = np.fromfile("m.fbm", np.uint8)
    damaged[-100] ^= 1
    damaged.tofile("bad.fbm")
    assert view("bad.fbm", *more, "-o", "page.html").exit_code == status
    # Any read of a tensor of this would raise.
    assert content([fbmodel.load(damaged, verify=True)], stats=False)["models"][0]["tensors"][0][0] == "w"


def test_layers_that_are_alike_are_kept_once(tmp_path):
    fbmodel.save(blocks_model(), tmp_path / "m.fbm")
    shown = content([fbmodel.load(tmp_path / "m.fbm")], stats=False)
    assert (sum(len(methods) for *_, methods in shown["models"][0]["modules"]), len(shown["graphs"])) == (
        5,
        3,
    )


def grouped_chain(paths):
    nodes = [NodeRow(0, "", (n,), (n + 1,)) for n in range(len(paths))]
    return grouped(nodes, paths, [False] * len(paths), {})


@pytest.mark.parametrize("seed", range(20))
def test_no_level_has_a_loop_however_the_scopes_are_mixed(seed):
    random = np.random.default_rng(seed)
    nodes = [NodeRow(0, "", tuple(random.integers(n + 1, size=2).tolist()), (n + 1,)) for n in range(300)]
    paths = [tuple(Scope(str(n)) for n in random.integers(3, size=random.integers(3))) for _ in nodes]
    groups = grouped(nodes, paths, (random.random(300) < 0.1).tolist(), {})

    def inside(member):
        return [member] if member >= 0 else [n for inner in groups[~member].members for n in inside(inner)]

    assert sorted(inside(-len(groups))) == list(range(300))
    for group in groups:
        places = {n: place for place, member in enumerate(group.members) for n in inside(member)}
        assert all(places.get(value - 1, 0) <= places[n] for n in places for value in nodes[n].inputs)


def test_a_call_stays_one_box_when_its_nodes_lie_apart():
    nodes = [NodeRow(0, "", (0,), (1,)), NodeRow(1, "", (0,), (2,)), NodeRow(2, "", (1, 2), (3,))]
    groups = grouped(nodes, [(Scope("a"),), (), (Scope("a"),)], [False] * 3, {})
    assert [(group.name, group.members) for group in groups] == [("a", (0, 2)), ("", (1, ~0))]


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_each_node_is_in_one_group_and_no_group_is_large(depth):
    count = 7000
    paths = [tuple(Scope(str(n // 3**level)) for level in range(depth, 0, -1)) for n in range(count)]
    groups = grouped_chain(paths)
    members = [member for group in groups for member in group.members]
    assert sorted(members) == list(range(1 - len(groups), count))
    assert max(len(group.members) for group in groups) <= MOST_BOXES


def test_a_node_without_a_scope_goes_with_its_neighbours():
    inner, other = (Scope("a"), Scope("b")), (Scope("c"),)
    groups = grouped_chain([inner, None, inner, None, other])
    assert [(group.name, group.members) for group in groups] == [
        ("a.b", (0, 1, 2)),
        ("c", (4,)),
        ("", (~0, 3, ~1)),
    ]


def test_statistics_agree_with_numpy_across_chunks():
    values = np.random.default_rng(0).normal(1e6, 2, (700, 1000)).T
    found = statistics(values)
    assert found[:6] == pytest.approx(
        (0, 0, values.min(), values.max(), values.mean(), values.std()), rel=1e-9
    )
    assert list(found.histogram) == np.histogram(values, 24)[0].tolist()


def test_statistics_of_any_dtype_and_of_extremes_fit_in_a_page(tmp_path):
    most = np.finfo(np.float64).max
    tensors = {str(dtype): tensor_of(dtype) for dtype in fbmodel.DType}
    tensors |= {"wide": np.array([-most, most]), "tiny": np.array([0, 5e-324]), "nan": np.full(2, np.nan)}
    fbmodel.save(tensors | {"empty": np.zeros(0)}, tmp_path / "m.fbm")
    found = json.loads(json.dumps(content([fbmodel.load(tmp_path / "m.fbm")], stats=True), allow_nan=False))
    wide, _, nan, empty = found["models"][0]["statistics"][-4:]
    assert wide[:4] == pytest.approx([-most, most, 0, most], rel=1e-5)
    assert (nan, empty) == ([None] * 4 + [2, 0, ""], [None] * 4 + [0, 0, ""])


def test_a_notebook_gets_a_short_summary_in_which_names_are_text(tmp_path):
    fbmodel.save(blocks_model(), tmp_path / "m.fbm", metadata={f"<b>{n}": n for n in range(50)})
    with fbmodel.load(tmp_path / "m.fbm") as loaded:
        shown = loaded._repr_html_()
    words = re.sub("<[^>]*>", "", shown)
    for expected in ("2 tensors, 8 parameters, 32 B", "x float32[n, 2]", "&lt;b&gt;7 and 42 more"):
        assert expected in words
    assert loaded._repr_html_() is None
