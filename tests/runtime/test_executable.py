import gc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import fbmodel
from fbmodel import ExecutionError, GraphBuilder
from tests.models import blocks_model, full_model, linear, saved
from tests.runtime.plans import started_graphs

X = np.array([[1, 2]], "f4")


def compiled(model, **options):
    return fbmodel.load(saved(model)).graph_compile(**options)


@pytest.fixture(scope="module")
def sum_and_product():
    g = GraphBuilder()
    a, b = g.input("a", "float32", ["n", 2]), g.input("b", "float32", ["n", 2])
    g.output(g.Add(a, b), "sum", "float32", ["n", 2])
    g.output(g.Mul(a, a), "square")
    return g.model()


def test_outputs_come_in_order_and_can_be_selected(sum_and_product):
    assert list(compiled(sum_and_product).run({"b": X, "a": X})) == ["sum", "square"]
    assert list(compiled(sum_and_product, outputs=["square", "sum"]).run({"a": X, "b": X})) == [
        "square",
        "sum",
    ]
    square = compiled(sum_and_product, outputs=["square"])
    assert repr(square) == "<Executable (%a: float32[n, 2]) -> (%square: float32[n, 2])>"
    assert (
        square.run({"a": X})["square"].tolist() == square.run({"a": X, "b": X})["square"].tolist() == [[1, 4]]
    )


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (
            {"a": X, "c": X},
            r"unknown inputs \['c'\] and missing inputs \['b'\]; expected a: float32\[n, 2\], b",
        ),
        ({"a": X, "b": X.astype("f8")}, r"input 'b' must be float32\[n, 2\], not float64\[1, 2\]"),
        ({"a": X, "b": X.T}, r"must be float32\[n, 2\], not float32\[2, 1\]"),
        ({"a": X, "b": X[0]}, r"not float32\[2\]"),
        ({"a": X, "b": [["x", "y"]]}, "not string"),
        ({"a": X, "b": None}, "not object"),
        ({"a": X, "b": [[1], [1, 2]]}, "must be float32"),
        ({"a": np.zeros((2, 2), "f4"), "b": np.zeros((3, 2), "f4")}, "failed on these inputs"),
        ([X, X], "must be a dict"),
    ],
)
def test_a_wrong_input_is_told_what_was_expected(sum_and_product, inputs, message):
    with pytest.raises(ExecutionError, match=message):
        compiled(sum_and_product).run(inputs)


@pytest.mark.parametrize("out", [None, {"sum": np.zeros((2, 2), "f4")}])
def test_any_layout_of_an_input_is_read_rightly(sum_and_product, out):
    a = np.array([[1, 2], [3, 4]], "f4")
    assert compiled(sum_and_product).run({"a": a.T, "b": a.astype(">f4")}, out)["sum"].tolist() == [
        [2, 5],
        [5, 8],
    ]


def test_out_fills_the_callers_memory_even_if_it_is_an_input(sum_and_product):
    executable, buffer, a = compiled(sum_and_product), np.zeros((1, 2), "f4"), X.copy()
    results = executable.run({"a": X, "b": X}, out={"sum": buffer})
    assert (results["sum"] is buffer, buffer.tolist(), results["square"].tolist()) == (
        True,
        [[2, 4]],
        [[1, 4]],
    )
    results = executable.run({"a": a, "b": X}, out={"sum": a})
    assert (a.tolist(), results["square"].tolist()) == ([[2, 4]], [[1, 4]])


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ({"nope": X.copy()}, "the outputs are"),
        ({"sum": np.zeros((1, 2))}, "must be float32"),
        ({"sum": np.zeros((1, 4), "f4")[:, ::2]}, "C-contiguous"),
        ({"sum": np.zeros((3, 2), "f4")}, "(?i)shape"),
    ],
)
def test_a_wrong_buffer_is_refused(sum_and_product, out, message):
    with pytest.raises(ExecutionError, match=message):
        compiled(sum_and_product).run({"a": X, "b": X}, out=out)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4])
def test_types_that_numpy_lacks_go_in_and_out(dtype):
    g = GraphBuilder()
    wide = g.output(g.Cast(g.input("x", dtype, [3]), to=1), "wide")
    g.output(g.Cast(g.Neg(wide), to=fbmodel.DType.of(dtype).onnx), "narrow")
    results = compiled(g.model()).run({"x": np.array([-4, 1, 2]).astype(dtype)})
    assert results["wide"].tolist() == [-4, 1, 2]
    assert (results["narrow"].dtype, results["narrow"].astype("f4").tolist()) == (dtype, [4, -1, -2])


def test_a_default_may_be_left_out_or_given(caplog):
    executable = compiled(full_model())
    assert [value.name for value in executable.inputs] == ["x"]
    assert executable.run({"x": X})["y"].tolist() == [[4, 80]]
    assert executable.run({"x": X, "flag": False})["y"].tolist() == [[-4, -80]]
    assert "optimize=False" in caplog.text


def test_the_engine_rewrites_unless_a_module_opts_out():
    for model, level in ((blocks_model(), "ORT_ENABLE_ALL"), (full_model(), "ORT_DISABLE_ALL")):
        assert compiled(model)._session.get_session_options().graph_optimization_level.name == level


def test_a_submodule_runs_alone_and_reads_only_its_weights():
    data = bytearray(saved(blocks_model()))
    data[-1] ^= 1
    loaded = fbmodel.load(data, verify=True)
    assert loaded.graph_compile(method="blocks.0.forward").run({"x": X})["y"].tolist() == [[2, 4]]
    with pytest.raises(fbmodel.ChecksumError, match=r"blocks\.1\.conv\.weight"):
        loaded.graph_compile()
    with pytest.raises(fbmodel.ValidationError, match=r"nearest are \['blocks\.0\.forward'"):
        loaded.graph_compile(method="block.0.forward")


def test_compiling_after_an_assignment_uses_the_new_value():
    loaded = fbmodel.load(saved(blocks_model()))
    before = loaded.graph_compile()
    loaded.module["blocks.0.conv.weight"] = -np.eye(2, dtype="f4")
    assert loaded.graph_compile().run({"x": X})["y"].tolist() == [[-3, -6]]
    assert before.run({"x": X})["y"].tolist() == [[6, 12]]


def test_bad_requests_are_refused():
    with pytest.raises(fbmodel.ValidationError, match="only tensors"):
        compiled({"a": X})
    with pytest.raises(ExecutionError, match="'NoSuchProvider' is not available"):
        compiled(blocks_model(), providers=["NoSuchProvider"])
    with pytest.raises(ExecutionError, match="threads"):
        compiled(blocks_model(), threads=0)
    g = GraphBuilder()
    g.output(g.NoSuchOperator(g.input("x", "float32")))
    with pytest.raises(ExecutionError, match="NoSuchOperator"):
        compiled(g.model())


def test_an_executable_keeps_its_file_mapped_and_serves_threads(tmp_path):
    fbmodel.save(linear(np.eye(64, dtype="f4") * 2), tmp_path / "m.fbm")
    with fbmodel.load(tmp_path / "m.fbm") as loaded:
        loaded.module.optimize = False
        run = loaded.graph_compile().run
    del loaded
    gc.collect()
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: run({"x": np.full((1, 64), n, "f4")})["y"].max(), range(50))
    assert list(results) == list(range(0, 100, 2))


def test_the_engine_reads_weights_from_the_mapping_even_in_branches_and_constants(tmp_path):
    """A write to the copy-on-write mapping shows in the result only if the engine made no copy."""
    g = GraphBuilder()
    index = g.input("index", "int64", [])
    yes, no = g.subgraph(), g.subgraph()
    yes.output(yes.Gather(np.full(1000, 1, "f4"), index))
    no.output(no.Gather(no.Constant(value=np.full(1000, 2, "f4")), index))
    g.output(g.If(g.input("flag", "bool", []), then_branch=yes, else_branch=no), "branch")
    g.output(g.Gather(g.parameter("table", np.full(1000, 3, "f4")), index), "main")
    fbmodel.save(g.model(), tmp_path / "m.fbm")
    loaded = fbmodel.load(tmp_path / "m.fbm", mode="cow")
    run = loaded.graph_compile().run
    then_branch, else_branch = loaded.graph.nodes[0].subgraphs()
    for tensor in (then_branch.initializers[0].tensor, else_branch.nodes[0].attributes["value"].value):
        assert tensor.base is loaded.tensors["table"].base
        tensor *= 10
    loaded.tensors["table"][:] *= 10
    assert [list(run({"index": 5, "flag": flag}).values()) for flag in (True, False)] == [[10, 30], [20, 30]]


@pytest.mark.parametrize("shape", [(40,), (3, 40), (0, 40), (2, 3, 40), (2, 0, 1, 40)])
@pytest.mark.parametrize("is_typed", [True, False])
@pytest.mark.parametrize("kernels", ["", "none"], ids=["ours", "the engine's"])
def test_a_product_with_a_transposed_weight_is_right_without_a_transposed_copy(
    shape, is_typed, kernels, monkeypatch
):
    weight, x = (np.random.default_rng(0).standard_normal(size, "f4") for size in ((24, 40), shape))
    g = GraphBuilder()
    flipped = g.Transpose(g.constant(weight), perm=[1, 0])
    g.output(g.MatMul(g.input("x", "float32", shape if is_typed else None), flipped), "y")
    g.output(g.Neg(flipped), "negated")
    monkeypatch.setenv("FBMODEL_KERNELS", kernels)
    graphs = started_graphs(monkeypatch)
    alone, both = (compiled(g.model(), outputs=names).run({"x": x}) for names in (["y"], None))
    for y in (alone["y"], both["y"]):
        np.testing.assert_allclose(y, x @ weight.T, atol=1e-5, strict=True)
    np.testing.assert_array_equal(both["negated"], -weight.T)
    assert [b"Transpose" in graph for graph in graphs] == [False, True]
    assert [b"Linear" in graph for graph in graphs] == [not kernels] * 2


@pytest.mark.parametrize("prepare", [False, True])
def test_an_opset_that_is_too_old_for_the_engine_is_named(tmp_path, prepare):
    g = fbmodel.GraphBuilder()
    g.output(g.Add(x := g.input("x", "float32", [2]), x), "y")
    model = g.model(opset_imports={"": 6})
    with pytest.raises(fbmodel.ExecutionError, match="of ONNX opset 6, and ONNX Runtime supports 7"):
        fbmodel.save(model, tmp_path / "m.fbm", prepare=True) if prepare else fbmodel.compile(model)


def widened(dtype):
    """Gives its input back, in a type that the engine has a Cast to."""
    g = GraphBuilder()
    x = g.input("x", dtype)
    g.output(x if fbmodel.DType.of(dtype).is_native else g.Cast(x, to=1), "y")
    return fbmodel.compile(g.model())


@pytest.mark.parametrize(
    ("dtype", "given"),
    [
        ("uint8", [300]),
        ("uint8", [np.int64(300)]),
        ("uint8", [1, np.int8(-1)]),
        ("uint8", [np.array([1, 300])]),
        ("uint8", range(255, 257)),
        ("uint8", np.int64(300)),
        ("int32", ([np.int64(2**31)],)),
        ("int64", [np.uint64(2**63)]),
        ("uint64", [np.int64(-1)]),
        ("int64", [1.5]),
        ("bool", [2]),
        ("int4", [8]),
        ("int4", [1.5]),
        ("uint4", [np.int8(-1)]),
        ("float16", [2049]),
        ("float16", [1e5]),
        ("float32", [2**24 + 1]),
        ("float32", [0.5, 2**24 + 1]),
        ("float32", [np.array(2**24 + 1)]),
        ("float32", [[0.5, np.array(2**24 + 1)]]),
        ("float32", [np.array([1e39])]),
        ("float32", -1e39),
        ("float64", [2**53 + 1]),
        ("float64", [0.5, np.int64(2**53 + 1)]),
        ("bfloat16", [257]),
        ("bfloat16", [1e39]),
        ("float8_e4m3fn", [1000.0]),
        ("float8_e4m3fn", [np.inf]),
    ],
)
def test_a_number_that_the_dtype_lacks_is_refused(dtype, given):
    with pytest.raises(ExecutionError, match=f"input 'x' must be {dtype}"):
        widened(dtype).run({"x": given})


@pytest.mark.parametrize(
    ("dtype", "given"),
    [
        ("uint8", [np.int64(255), 0, True]),
        ("uint64", [2**64 - 1]),
        ("int64", [2**63 - 1, -(2**63)]),
        ("int4", [-8, 7]),
        ("float16", [0.1, 65504, np.inf, np.nan]),
        ("float32", [2**24, 2**40, 0.1, 1e30, -np.inf]),
        ("float32", 0.1),
        ("float32", 2**30),
        ("bfloat16", [256, 0.1]),
        ("float32", []),
    ],
)
def test_numbers_that_fit_are_taken_and_floats_are_rounded(dtype, given):
    expected = np.array(given, fbmodel.DType.of(dtype).numpy)
    found = widened(dtype).run({"x": given})["y"]
    np.testing.assert_array_equal(found, expected.astype(found.dtype), strict=True)


@pytest.mark.parametrize(
    "given", [[None], ["a", None], ["a", 1], [np.nan], [np.array(1)], np.array([{}]), None]
)
def test_only_text_is_taken_for_a_string(given):
    run = widened("string").run
    assert run({"x": ["a", np.str_("b"), np.array("c")]})["y"].tolist() == ["a", "b", "c"]
    assert run({"x": np.array(["a", "é".encode()], object)})["y"].tolist() == ["a", "é"]
    with pytest.raises(ExecutionError, match="input 'x' must be string"):
        run({"x": given})


def test_nothing_is_narrowed_inside_an_optional_a_sequence_or_a_map():
    g, vector = GraphBuilder(), fbmodel.TensorType("uint8", ("n",))
    g.output(g.OptionalGetElement(g.input("maybe", fbmodel.OptionalType(vector))), "first")
    g.output(g.ConcatFromSequence(g.input("many", fbmodel.SequenceType(vector)), axis=0), "second")
    table = g.input("table", fbmodel.MapType(fbmodel.DType.INT64, fbmodel.TensorType("float32", ())))
    g.output(g.DictVectorizer(table, int64_vocabulary=[1], domain="ai.onnx.ml"), "third")
    run = fbmodel.compile(g.model(opset_imports={"ai.onnx.ml": 1})).run
    fitting = {"maybe": [3], "many": [[1], np.array([2], "u1")], "table": {1: 0.5}}
    assert [result.tolist() for result in run(fitting).values()] == [[3], [1, 2], [[0.5]]]
    for name, given in [("maybe", [np.int64(300)]), ("many", [[np.int64(300)]]), ("table", {1: 1e39})]:
        with pytest.raises(ExecutionError, match=f"input '{name}.*out of range"):
            run(fitting | {name: given})


def test_a_buffer_that_would_cut_text_short_is_refused():
    g = GraphBuilder()
    g.output(g.input("x", "string", [1]), "y")
    with pytest.raises(ExecutionError, match="would cut text short"):
        fbmodel.compile(g.model()).run({"x": ["long"]}, out={"y": np.zeros(1, "U2")})


def test_constants_attributes_defaults_and_slots_are_not_narrowed():
    g = GraphBuilder()
    x = g.input("x", "uint8", [])
    for make in (g.constant, lambda value: g.Constant(value_floats=value)):
        for value in ([1e39], [0.5, 2**24 + 1]):
            with pytest.raises(fbmodel.ValidationError, match="out of range for float32"):
                make(value)
    g.output(x, "y")
    g.module.add_method("forward", fbmodel.Method(g.graph(), defaults={"x": 1.5}))
    with pytest.raises(fbmodel.ValidationError, match=r"1\.5 is out of range for uint8"):
        fbmodel.compile(g.module)
    g.module.add_attribute("scale", 1.0)
    with pytest.raises(fbmodel.ValidationError, match="holds float, not int"):
        g.module["scale"] = 2**53 + 1
