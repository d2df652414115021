"""Whatever shape a product takes, our operators run it, and answer as the plain engine does."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fbmodel
from tests.runtime.plans import SEEDED, check, operators, plan_of, random

SIZES = st.sampled_from([16, 17, 18, 24, 31, 32, 40, 64, 67])


def with_opset(g, opset):
    return g.model().replace(opset_imports={"": opset})


@pytest.mark.slow
@SEEDED
@given(
    st.lists(st.integers(0, 4), max_size=4),
    st.lists(SIZES, min_size=2, max_size=4),
    st.lists(
        st.tuples(st.booleans(), st.booleans(), st.sampled_from([None, "Relu", "Sigmoid"])),
        min_size=3,
        max_size=3,
    ),
    st.sampled_from([9, 10, 11, 13, 14, 15, 21]),
    st.sampled_from(["fixed", "symbolic", "unknown"]),
)
def test_random_chains_of_products(leading, widths, layers, opset, declared):
    g = fbmodel.GraphBuilder()
    shapes = {
        "fixed": [*leading, widths[0]],
        "symbolic": [*"abcd"[: len(leading)], widths[0]],
        "unknown": None,
    }
    x = g.input("x", "float32", shapes[declared])
    for place, (depth, width, (transposed, has_bias, activation)) in enumerate(
        zip(widths, widths[1:], layers, strict=False)
    ):
        weight = g.parameter(
            f"w{place}", random(width, depth) + place if transposed else random(depth, width) - place
        )
        x = g.MatMul(x, g.Transpose(weight) if transposed else weight)
        x = g.Add(g.parameter(f"b{place}", random(width)), x) if has_bias else x
        x = getattr(g, activation)(g.Mul(x, 0.1)) if activation else x
    g.output(x, "y")
    check(with_opset(g, opset), {"x": random(*leading, widths[0])}, linear=len(widths) - 1)


@pytest.mark.slow
@SEEDED
@given(
    st.integers(0, 5), SIZES, SIZES, st.booleans(), st.booleans(), st.sampled_from([1.0, -0.5]),
    st.sampled_from([1.0, 0.0, 2.0]), st.sampled_from([None, "", "n", "1n", "m1", "mn"]),
)  # fmt: skip
def test_random_gemms(rows, depth, width, flip_a, flip_b, alpha, beta, term):
    g = fbmodel.GraphBuilder()
    inputs = [
        g.input("x", "float32", ["a", "b"]),
        g.parameter("w", random(*(depth, width)[:: -1 if flip_b else 1])),
    ]
    if term is not None:
        inputs.append(
            g.parameter("c", np.asarray(random(*({"m": rows, "n": width, "1": 1}[axis] for axis in term))))
        )
    g.output(g.Gemm(*inputs, transA=int(flip_a), transB=int(flip_b), alpha=alpha, beta=beta), "y")
    check(g.model(), {"x": random(*(rows, depth)[:: -1 if flip_a else 1])}, linear=1)


def test_the_engine_still_fuses_what_lies_between_products():
    g = fbmodel.GraphBuilder()
    x = g.input("x", "float32", ["a", "b", 32])
    gate, up = (g.MatMul(x, g.parameter(name, random(32, 64) + len(name))) for name in ("gate", "up"))
    g.output(g.MatMul(g.Mul(g.Mul(gate, g.Sigmoid(gate)), up), g.parameter("down", random(64, 32))), "y")
    found = operators(plan_of(check(g.model(), {"x": random(2, 3, 32)}, {"x": random(0, 0, 32)}, linear=3)))
    assert found == {"Linear": 3, "QuickGelu": 1, "Mul": 1}


def test_products_that_are_broadcast_against_each_other():
    g = fbmodel.GraphBuilder()
    weight = g.parameter("w", random(32, 32))
    first, second = (g.MatMul(g.input(name, "float32"), weight) for name in "ab")
    g.output(g.MatMul(g.Add(first, second), weight), "y")
    g.output(first, "first")
    check(g.model(), {"a": random(3, 1, 32), "b": random(1, 3, 32)}, linear=3)


def test_infinities_do_not_spread_past_the_end_of_a_row():
    g = fbmodel.GraphBuilder()
    hidden = g.MatMul(g.input("x", "float32", [2, 18]), g.parameter("w", np.abs(random(18, 20))))
    g.output(g.MatMul(g.Div(1.0, hidden), g.parameter("v", random(20, 20))), "y")
    check(g.model(), {"x": np.array([[np.inf] * 18, [1] * 18], "f4")}, linear=2)


def test_an_input_of_the_wrong_width_is_an_error():
    g = fbmodel.GraphBuilder()
    g.output(g.MatMul(g.input("x", "float32"), g.parameter("w", random(32, 32))), "y")
    run = check(g.model(), linear=1).graph_compile().run
    with pytest.raises(fbmodel.ExecutionError):
        run({"x": random(2, 64)})


@pytest.mark.parametrize("stored", ["rows", "columns"])
def test_an_embedding_that_is_tied_to_the_head(stored):
    g = fbmodel.GraphBuilder()
    weight = random(301, 20) if stored == "rows" else random(20, 301)
    table, head = g.parameter("table", weight), g.parameter("head", weight)
    table, head = (table, g.Transpose(head)) if stored == "rows" else (g.Transpose(table), head)
    g.output(g.MatMul(g.Gather(table, g.input("ids", "int64")), head), "y")
    feeds = [{"ids": np.array(ids, np.int64)} for ids in ([[0, 300], [-1, 17]], 5, [])]
    loaded = check(g.model(), *feeds, linear=1, lookup=1)
    assert loaded.tensors["table"] is loaded.tensors["head"]
    with pytest.raises(fbmodel.ExecutionError, match="bounds"):
        loaded.graph_compile().run({"ids": np.array([301])})


def test_methods_share_one_weight():
    root, weight = fbmodel.Module(), random(300, 32)
    root.add_parameter("w", weight)
    for name in ("forward", "embed"):
        g = fbmodel.GraphBuilder(root)
        x, w = g.input("x", "float32" if name == "forward" else "int64"), g.slot("w")
        g.output(g.Gemm(x, w, transB=1) if name == "forward" else g.Gather(w, x), "y")
        root.add_method(name, g.graph())
    model = fbmodel.Model(module=root)
    check(model, {"x": random(2, 32)}, linear=1)
    loaded = check(model, {"x": np.array([4, 299])}, lookup=1, method="embed")
    assert loaded.origin.source.size < 1.3 * weight.nbytes


def test_products_inside_branches_and_loops():
    g = fbmodel.GraphBuilder()
    x, weight = g.input("x", "float32", ["n", 32]), g.parameter("w", random(32, 32))
    branches = {name: g.subgraph(name) for name in ("then_branch", "else_branch")}
    for branch, right in zip(branches.values(), (weight, None), strict=True):
        branch.output(branch.MatMul(x, right or branch.constant(random(32, 32) + 1)), dtype="float32")
    g.output(g.If(g.input("flag", "bool", []), **branches), "y")
    check(g.model(), *({"x": random(3, 32), "flag": np.array(flag)} for flag in (True, False)), linear=2)


@pytest.mark.parametrize("other_use", ["transposed", "summed", "returned", "overridable"])
def test_a_matrix_that_is_also_read_in_another_way_is_stored_once(other_use):
    g = fbmodel.GraphBuilder()
    weight = g.parameter("w", random(400, 400))
    y = g.MatMul(g.input("x", "float32", [2, 400]), weight)
    g.output(g.Gemm(y, weight, transB=1) if other_use == "transposed" else y, "y")
    if other_use in ("summed", "returned"):
        g.output(g.Add(y, g.ReduceSum(weight)) if other_use == "summed" else weight, "z")
    model, feeds = g.model(), [{"x": random(2, 400)}]
    if other_use == "overridable":
        model.module["forward"] = model.graph.replace(
            inputs=[*model.graph.inputs, fbmodel.Value("w", fbmodel.TensorType("float32", (400, 400)))]
        )
        feeds.append(feeds[0] | {"w": random(400, 400) + 1})
    linear = {"transposed": 2, "overridable": 0}.get(other_use, 1)
    # A sum may round otherwise elsewhere, so the engine takes it at each start.
    loaded = check(model, *feeds, linear=linear, in_place=other_use != "summed")
    assert loaded.origin.source.size < 1.05 * 4 * 400 * 400


def test_a_weight_that_the_engine_would_fold_is_not_stored_twice():
    g = fbmodel.GraphBuilder()
    scaled = g.Mul(g.parameter("w", random(400, 400)), g.parameter("s", random(400)))
    g.output(
        g.MatMul(g.MatMul(g.input("x", "float32", [2, 400]), scaled), g.parameter("v", random(400, 32))), "y"
    )
    loaded = check(g.model(), {"x": random(2, 400)}, linear=1, in_place=False)
    assert (plan_of(loaded).finished, loaded.origin.source.size < 1.05 * 4 * 400 * 433) == (False, True)


@pytest.mark.parametrize("transposed", [False, True])
def test_without_the_kernel_the_engine_packs_the_matrix(monkeypatch, transposed):
    monkeypatch.setenv("FBMODEL_KERNELS", "none")
    g = fbmodel.GraphBuilder()
    weight = g.parameter("w", random(32, 32))
    g.output(g.MatMul(g.input("x", "float32", [2, 32]), g.Transpose(weight) if transposed else weight), "y")
    assert not plan_of(check(g.model(), {"x": random(2, 32)}, in_place=False)).platform.kernel


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_16_bit_matrix_is_never_widened_whole(dtype):
    g = fbmodel.GraphBuilder()
    table = g.parameter("table", random(301, 20))
    g.output(g.MatMul(g.Gather(table, g.input("ids", "int64")), g.Transpose(table)), "y")
    narrow = fbmodel.passes.cast(g.model(), dtype)
    plan = plan_of(check(narrow, {"ids": np.array([[0, 300]])}, linear=1, lookup=1))
    assert [str(weight.tensor.dtype) for weight in plan.weights] == [dtype]


def test_only_the_module_that_is_not_to_be_optimized_is_exempt():
    def layer(width, **options):
        g = fbmodel.GraphBuilder(fbmodel.Module(**options))
        weight = g.Transpose(g.parameter("w", random(width, 32)))
        y = g.Add(g.MatMul(g.input("x", "float32", [2, 32]), weight), g.parameter("b", random(width)))
        g.output(g.Identity(g.Mul(y, g.Sigmoid(y))), "y")
        return g.model().module

    root = fbmodel.Module()
    root.add_module("kept", layer(32, optimize=False))
    root.add_module("free", layer(48))
    g = fbmodel.GraphBuilder(root)
    g.output(g.call("free", g.call("kept", g.Neg(g.input("x", "float32", [2, 32])))), "y")
    plan = plan_of(check(g.model(), {"x": random(2, 32)}, linear=1))
    found = operators(plan)
    assert [found[name] for name in ("Transpose", "Add", "Sigmoid", "Mul", "Identity")] == [1] * 5
    assert (found["MatMul"], found["QuickGelu"], found["If"]) == (1, 1, 0)


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("width", [64, 48])
@pytest.mark.parametrize("product", ["MatMul", "Gemm"])
def test_a_shape_hint_left_over_from_a_fixed_batch_is_not_believed(opset, width, product):
    leading = ["a", "b"] if product == "MatMul" else ["a"]
    g = fbmodel.GraphBuilder()
    hidden = g.Relu(g.input("x", "float32", [*leading, 64]))
    y = getattr(g, product)(
        hidden, g.parameter("w", random(64, width)), *[random(width)][: product == "Gemm"]
    )
    g.output(g.Reshape(y, np.array([0] * len(leading) + [4, width // 4])), "y")
    model = with_opset(g, opset)
    hint = fbmodel.Value(hidden.name, fbmodel.TensorType("float32", (1, 8, 64)[-len(leading) - 1 :]))
    model.module["forward"] = model.graph.replace(value_info=[hint])
    check(model, *({"x": random(*sizes[: len(leading)], 64)} for sizes in ((2, 4), (3, 5))), linear=1)


def test_a_shape_that_the_engine_infers_wrongly_is_not_believed():
    g = fbmodel.GraphBuilder()
    options = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
    pooled = g.Transpose(g.MaxPool(g.input("x", "float32", [1, 64, 5, 5]), **options), perm=[0, 2, 3, 1])
    g.output(g.MatMul(pooled, g.parameter("w", random(64, 64))), "y")
    check(with_opset(g, 17), {"x": random(1, 64, 5, 5)}, linear=1)


def test_an_unknown_size_is_not_taken_for_minus_one():
    g = fbmodel.GraphBuilder()
    rows = g.Gather(table := g.parameter("w", random(32, 32)), g.input("ids", "int64", [None, "n"]))
    g.output(g.Shape(rows), "of rows")
    g.output(g.Shape(g.MatMul(g.input("x", "float32", [None, None, 32]), table)), "of product")
    g.output(g.MatMul(rows, table), "y")
    check(g.model(), {"ids": np.zeros((2, 3), np.int64), "x": random(4, 5, 32)}, linear=2, lookup=1)


def test_a_pinned_module_does_not_get_a_folded_weight_stored_twice():
    g = fbmodel.GraphBuilder(fbmodel.Module(optimize=False))
    g.output(g.Neg(g.input("x", "float32", [2, 400])), "y")
    root = fbmodel.Module()
    root.add_module("kept", g.model().module)
    g = fbmodel.GraphBuilder(root)
    scaled = g.Mul(g.parameter("w", random(400, 400)), g.parameter("s", random(400)))
    g.output(g.call("kept", g.MatMul(g.input("x", "float32", [2, 400]), scaled)), "y")
    loaded = check(g.model(), {"x": random(2, 400)})
    assert loaded.origin.source.size < 1.05 * 4 * 400 * 400


def test_a_pinned_sequence_at_an_old_opset():
    g = fbmodel.GraphBuilder(fbmodel.Module(optimize=False))
    x = g.input("x", "float32", [2, 4])
    g.output(g.ConcatFromSequence(g.SequenceConstruct(x, x), axis=0), "y")
    check(with_opset(g, 11), {"x": random(2, 4)})


def test_what_follows_from_constants_is_left_for_the_engine_to_compute_once():
    g = fbmodel.GraphBuilder()
    update = g.MatMul(g.Neg(g.parameter("a", random(32, 16))), g.parameter("b", random(16, 32)))
    rows = g.Gather(g.parameter("table", random(40, 32)), np.arange(32))
    g.output(g.MatMul(g.input("x", "float32", [2, 32]), g.Add(update, rows)), "y")
    check(g.model(), {"x": random(2, 32)}, in_place=False)


@pytest.mark.parametrize("opset", [11, 17])
def test_one_id_gives_a_row_of_known_shape(opset):
    g = fbmodel.GraphBuilder()
    g.output(g.Gather(g.parameter("w", random(40, 32)), g.input("id", "int64", [])), "y")
    loaded = check(with_opset(g, opset), {"id": np.array(3)}, lookup=1)
    assert loaded.graph_compile().outputs[0].type.shape == (32,)


def test_float16_products_in_a_row_do_not_overflow_between_them():
    g = fbmodel.GraphBuilder()
    large = g.MatMul(g.input("x", "float16", [2, 64]), np.full((64, 64), 40, "f2"))
    g.output(g.MatMul(large, np.full((64, 64), 2**-14, "f2")), "y")
    assert fbmodel.compile(g.model()).run({"x": np.full((2, 64), 40, "f2")})["y"][0, 0] == 400


def test_a_transpose_that_is_no_permutation_is_refused():
    g = fbmodel.GraphBuilder()
    g.output(g.MatMul(g.input("x", "float32", [2, 32]), g.Transpose(random(32, 32), perm=[1, 1])), "y")
    with pytest.raises(fbmodel.ExecutionError):
        fbmodel.compile(g.model()).run({"x": random(2, 32)})
