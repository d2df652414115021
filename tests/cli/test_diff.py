import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import fbmodel
from fbmodel.inspection.distance import distance
from tests.support import optional


@pytest.fixture
def diff(cli):
    def compare(first, second, *flags, status=1):
        fbmodel.save(first, "a.fbm")
        fbmodel.save(second, "b.fbm")
        return cli.json("diff", "a.fbm", "b.fbm", *flags, status=status)

    return compare


def test_names_shapes_dtypes_and_values(cli, diff):
    ones = np.ones(4, np.float32)
    first = {name: ones.copy() for name in ("same", "gone", "shape", "dtype", "value")}
    second = {"same": ones, "shape": ones.reshape(2, 2), "dtype": ones.astype(ml_dtypes.bfloat16)}
    second |= {"value": ones + np.float32([0, 0.5, -2, 0]), "new": ones}
    report = diff(first, second)
    assert (report["same"], report["equal_tensors"], report["largest_difference"]) == (False, 1, 2)
    assert cli.lines("diff", "a.fbm", "b.fbm", status=1)[3:] == [
        "Tensors 3 changed, 1 removed, 1 added",
        "~ shape float32[4] -> float32[2, 2]",
        "~ dtype float32[4] -> bfloat16[4] equal values",
        "~ value float32[4] differs in 2 elements, by up to 2, 103% of its norm",
        "- gone float32[4]",
        "+ new float32[4]",
        "",
        "1 of 6 tensors equal; the largest difference is 2",
    ]


@pytest.mark.parametrize(
    ("first", "second", "differing", "largest"),
    [
        (np.array([np.nan, np.inf, 0.0, 1]), np.array([np.nan, np.inf, -0.0, 2]), 1, 1),
        (np.array([np.nan]), np.array([1.0]), 1, "inf"),
        (np.array([2**62]), np.array([2**62 + 1]), 1, 1),
        (np.array([-1]), np.array([2**64 - 1], np.uint64), 1, 2.0**64),
        (np.uint8([0]), np.uint8([255]), 1, 255),
        (np.array(True), np.array(False), 1, 1),
        (np.array([3j]), np.array([4 + 0j]), 1, 5),
        (np.array([-4, 1, 1], ml_dtypes.int4), np.array([3, 1, 1], ml_dtypes.int4), 1, 7),
        (np.array(["a", "b"]), np.array(["a", "c"]), 1, None),
        (np.array(["1"]), np.array([1]), None, None),
    ],
)
def test_the_largest_difference(diff, first, second, differing, largest):
    (change,) = diff({"t": first}, {"t": second})["tensors"]
    assert (change["differing"], change["largest_difference"]) == (differing, largest)


def test_the_relative_difference_counts_equal_chunks_and_leaves_out_what_is_not_finite(cli, diff):
    first = np.random.default_rng(0).standard_normal(600_000)
    second = first.copy()
    second[-5:] += 1
    expected = 5**0.5 / np.linalg.norm(first[4:])
    first[0], second[1:3], second[3] = np.nan, np.nan, -np.inf
    (change,) = diff({"t": first}, {"t": second})["tensors"]
    assert change["relative_difference"] == pytest.approx(expected)
    assert (change["nans"], change["infinities"]) == ([1, 2], [0, 1])
    printed = cli("diff", "a.fbm", "b.fbm", status=1).stdout
    assert "1 NaN in the first; 2 NaN in the second; 1 infinite in the second" in printed
    assert diff({"t": np.zeros(2)}, {"t": np.ones(2)})["tensors"][0]["relative_difference"] is None


def test_untying_is_a_difference_and_the_order_of_names_is_none(diff):
    w, empty = np.ones(2), np.ones(0)
    report = diff({"a": w, "b": w}, {"a": w, "b": w.copy()})
    assert report["ties"] == [{"name": "b", "first": "tied to a", "second": "not tied"}]
    assert diff({"a": w, "b": w}, {"a": w, "b": w.copy()}, "--tensors-only", status=0)["same"]
    assert not fbmodel.diff(
        {"a": w, "b": w, "c": empty, "d": empty}, {"d": np.ones(0), "c": empty, "b": w, "a": w}
    )


def test_a_long_value_is_shown_where_it_differs(cli, diff):
    models = [fbmodel.Model({}, metadata={"text": "a" * 300 + word + "z" * 300}) for word in ("old", "new")]
    assert diff(*models)["metadata"][0]["second"] == f'"{models[1].metadata["text"]}"'
    row = cli.lines("diff", "a.fbm", "b.fbm", status=1)[4]
    assert ("aoldz" in row, "anewz" in row, len(row) < 200) == (True, True, True)
    assert models[1].metadata["text"] in cli("diff", "a.fbm", "b.fbm", "--all", status=1).stdout


def test_tolerance(diff):
    first, second = {"t": np.array([1.0, 2.0])}, {"t": np.array([1.25, 2.5])}
    assert diff(first, second, "--tolerance", 0.3)["tensors"][0]["differing"] == 1
    assert diff(first, second, "--tolerance", 0.5, status=0)["same"]


def test_a_quantized_tensor_against_its_source(diff):
    gguf = optional("gguf")
    values = np.random.default_rng(0).standard_normal((5000, 64), np.float32)
    blocks = gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0)
    expected = np.abs(gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0) - values).max()
    report = diff({"t": values}, {"t": fbmodel.PackedTensor("q8_0", values.shape, blocks)})
    assert report["largest_difference"] == pytest.approx(expected)


def test_large_tensors_are_compared_in_chunks():
    first = np.zeros((4096, 4096), np.float32)
    second = first.copy()
    second[5, -1] = 3
    done = []
    tracemalloc.start()
    found = distance(first, second.T, 0, done.append)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found[:2], sum(done)) == ((1, 3), first.nbytes)
    assert peak < first.nbytes / 4


def graph_model(operator="LeakyRelu", alpha=0.5, constant=1.0, swap=False, branch="Neg", rows=2):
    g = fbmodel.GraphBuilder()
    x = g.input("x", "float32", [rows])
    inner = g.op(operator, x, alpha=alpha)
    body = g.subgraph()
    body.output(body.op(branch, x))
    chosen = g.If(np.array(True), then_branch=body, else_branch=body)
    g.output(g.Sub(*[g.Mul(inner, constant), chosen][:: -1 if swap else 1]), "y")
    return g.model()


@pytest.mark.parametrize(
    ("change", "names"),
    [
        ({"operator": "Elu"}, ["Elu nodes", "LeakyRelu nodes", "first difference, at node 0"]),
        ({"alpha": 0.25}, ["first difference, at node 0"]),
        ({"branch": "Abs"}, ["Abs nodes", "Neg nodes", "first difference, at node 1"]),
        ({"constant": 2.0}, ["first difference, at node 2"]),
        ({"swap": True}, ["first difference, at node 3"]),
        ({"rows": 3}, ["input 0"]),
    ],
)
def test_graph_changes(diff, change, names):
    found = diff(graph_model(), graph_model(**change))["graph"]
    assert [entry["name"] for entry in found] == [f"forward: {name}" for name in names]


def test_inner_names_and_labels_do_not_count(cli):
    fbmodel.save(graph_model(), "a.fbm")
    fbmodel.save(graph_model(), "b.fbm", keep_var_name=False, keep_source_location=False)
    assert cli.lines("diff", "a.fbm", "b.fbm") == ["No differences (0 tensors compared)"]


def test_across_formats(cli, network):
    fbmodel.save(fbmodel.load(network).tensors, "m.safetensors")
    report = cli.json("diff", network, "m.safetensors", status=1)
    assert report["tensors"] == []
    assert report["graph"] == [{"name": "forward", "first": "3 nodes", "second": None}]
    assert cli.json("diff", network, "m.safetensors", "--tensors-only")["same"]


def test_modules_metadata_and_assets(diff):
    def model(eps, rev, content):
        root = fbmodel.Module("Norm")
        root.add_attribute("eps", eps)
        return fbmodel.Model(module=root, metadata={"rev": rev, "nan": float("nan")}, assets={"a": content})

    report = diff(model(0.1, 1, b"x"), model(0.2, "1", b"y"))
    assert report["modules"] == [{"name": "eps", "first": "0.1", "second": "0.2"}]
    assert report["metadata"] == [{"name": "rev", "first": "1", "second": '"1"'}]
    assert [change["name"] for change in report["assets"]] == ["a"]
