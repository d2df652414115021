"""`cast` and `quantize`."""

import ml_dtypes
import numpy as np
import pytest

import fbmodel
from fbmodel import DType, ValidationError, passes
from tests.models import saved
from tests.support import optional
from tests.tuning import random

optional("onnxruntime")
IDS = {"ids": np.array([[3, 0, 17], [39, 5, 5]])}


def network(width=64, dtype=np.float32):
    """An embedding that is tied to the head, a transposed weight as capture leaves it, and a Gemm."""

    def layer(name, build):
        g = fbmodel.GraphBuilder(fbmodel.Module(name))
        g.output(build(g, g.input("x", "int64" if name == "Embedding" else dtype)), "y")
        g.module.add_method("forward", g.graph())
        return g.module

    def weight(seed, *shape):
        return (random(seed, *shape) / 8).astype(dtype)

    def dense(g, x):
        rows = g.Gemm(
            g.Flatten(x, axis=2),
            g.parameter("weight", weight(2, width, width)),
            g.parameter("bias", weight(3, width)),
        )
        return g.Reshape(rows, g.Shape(x), allowzero=1)

    table, g = weight(0, 40, width), fbmodel.GraphBuilder()
    g.module.add_module("embed", layer("Embedding", lambda g, x: g.Gather(g.parameter("weight", table), x)))
    g.module.add_module("dense", layer("Dense", dense))
    g.module.add_module(
        "head", layer("Linear", lambda g, x: g.MatMul(x, g.Transpose(g.parameter("weight", table))))
    )
    x = g.call("head", g.call("dense", g.call("embed", g.input("ids", "int64", ["batch", "length"]))))
    g.output(x, "y", dtype, ["batch", "length", 40])
    return g.model()


def wide_table():
    """Once quantized, it has scales that are a table themselves."""
    g = fbmodel.GraphBuilder()
    g.output(g.Gather(g.parameter("table", random(0, 40, 1024)), g.input("ids", "int64")), "y")
    return g.model().replace(metadata={"drift": "of other weights"})


def answer(model, inputs=IDS, **options):
    return fbmodel.compile(saved(model, **options)).run(inputs)["y"]


def dequantized(tensors, name, bits, columns):
    if bits == 4 and not columns % 32:
        return tensors[name].unpack()
    codes = tensors[name].astype(int)
    codes = codes if bits == 8 else np.stack([codes % 16, codes // 16], axis=-1).reshape(*codes.shape[:2], -1)
    return ((codes - 2 ** (bits - 1)) * tensors[f"{name}_scales"][..., None]).reshape(len(codes), -1)[
        :, :columns
    ]


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("width", [64, 50])
@pytest.mark.parametrize("prepare", [False, True])
def test_quantized_weights_keep_their_names_and_ties_and_are_what_runs(bits, width, prepare):
    model = network(width)
    small = passes.quantize(model, f"int{bits}")
    tensors = fbmodel.load(saved(small)).tensors
    assert [name for name in tensors if not name.endswith("_scales")] == list(model.tensors)
    assert tensors["embed.weight"] is tensors["head.weight"]
    table, dense = (dequantized(tensors, name, bits, width) for name in ("embed.weight", "dense.weight"))
    np.testing.assert_allclose(dense.T, model.tensors["dense.weight"], atol=0.6 / 2 ** (bits - 1))
    expected = (table[IDS["ids"]] @ dense.T + tensors["dense.bias"]) @ table.T
    np.testing.assert_allclose(answer(small, prepare=prepare), expected, atol=0.01)
    # A neighbour changes nothing, and neither does having none.
    np.testing.assert_allclose(answer(small, {"ids": IDS["ids"][:1]}), answer(small)[:1], atol=1e-6)
    assert answer(small, {"ids": np.zeros((2, 0), int)}).shape == (2, 0, 40)
    assert model.tensors.info("embed.weight").dtype is DType.FLOAT32


def test_quantize_says_what_it_left_and_fails_if_that_is_everything(caplog):
    model = network()
    model.module["dense"].optimize = False
    with caplog.at_level("INFO"):
        small = passes.quantize(model, "int8")
    assert caplog.messages == [small.metadata["quantization"]]
    assert "changed 1 " in caplog.text
    assert "dense.weight" in caplog.text
    np.testing.assert_allclose(answer(small), answer(model), atol=0.02)
    for nothing in (small, passes.quantize(wide_table(), "int8"), fbmodel.Model({"w": random(0)})):
        with pytest.raises(ValidationError, match=r"found no weight to quantize to int8; left \d"):
            passes.quantize(nothing, "int8")
    with pytest.raises(ValidationError, match="int8 or int4"):
        passes.quantize(model, "int3")


@pytest.mark.parametrize(
    "use",
    [
        lambda g, x, w: g.Add(g.MatMul(x, w), g.ReduceSum(w)),
        lambda g, x, w: g.MatMul(g.MatMul(x, w), g.Transpose(w)),
        lambda g, x, w: g.Gemm(x, w, alpha=2.0),
        lambda g, x, w: g.MatMul(w, g.Transpose(x)),
    ],
)
def test_a_matrix_that_is_read_in_another_way_is_left(use):
    g = fbmodel.GraphBuilder()
    x = g.MatMul(g.input("x", "float32", [2, 96]), g.constant(random(0) / 10))
    g.output(use(g, x, g.parameter("w", random(1) / 10)), "y")
    small, inputs = passes.quantize(g.model(), "int8"), {"x": random(2, 2, 96)}
    assert list(small.tensors) == ["w"]
    np.testing.assert_allclose(answer(small, inputs), answer(g.model(), inputs), atol=0.1)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 1e-3), ("bfloat16", 1e-2)])
@pytest.mark.parametrize("prepare", [False, True])
def test_a_cast_model_is_half_the_size_and_still_runs_in_float32(dtype, tolerance, prepare):
    model = network()
    small = fbmodel.load(saved(passes.cast(model, dtype)))
    dtypes = {name: str(small.tensors.info(name).dtype) for name in small.tensors}
    assert dtypes == dict.fromkeys(model.tensors, dtype) | {"dense.bias": "float32"}
    assert small.tensors["embed.weight"] is small.tensors["head.weight"]
    assert "dense.bias" in small.metadata["cast"]
    np.testing.assert_allclose(answer(small, prepare=prepare), answer(model), atol=tolerance, strict=True)
    np.testing.assert_allclose(answer(passes.cast(small.model, "float32")), answer(small), atol=1e-5)
    again = passes.cast(small.model, dtype)
    assert {name: str(again.tensors.info(name).dtype) for name in again.tensors} == dtypes
    assert f"were {dtype} already" in again.metadata["cast"]
    with pytest.raises(ValidationError, match="found no weight to cast to float32"):
        passes.cast(model, "float32")


def test_a_model_that_computes_in_bfloat16_runs_as_it_is_and_once_it_is_cast():
    model, expected = network(dtype=ml_dtypes.bfloat16), answer(network())
    assert answer(model).dtype == ml_dtypes.bfloat16
    np.testing.assert_allclose(answer(model).astype("f4"), expected, atol=0.02)
    for dtype in ("float32", "float16"):
        np.testing.assert_allclose(answer(passes.cast(model, dtype)), expected, atol=0.02, strict=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_weights_are_quantized_as_their_float32_values_are(dtype):
    narrow = passes.cast(network(), dtype)
    direct, widened = (passes.quantize(model, "int4") for model in (narrow, passes.cast(narrow, "float32")))
    assert not fbmodel.diff(direct, widened, tensors_only=True)
    np.testing.assert_array_equal(answer(direct), answer(widened), strict=True)
    with pytest.raises(ValidationError, match=f"are read as {dtype}, and need a cast to float32 first"):
        passes.quantize(network(dtype=DType.of(dtype).numpy), "int4")


def test_the_elements_of_a_sequence_are_widened_too():
    g = fbmodel.GraphBuilder()
    items = g.input("items", fbmodel.SequenceType(fbmodel.TensorType("float16", (2,))))
    g.output(g.Add(g.SequenceAt(items, 0), g.parameter("w", np.array([1, 2], "f2"))), "y")
    y = answer(passes.cast(g.model(), "float32"), {"items": [np.ones(2, "f4")]})
    np.testing.assert_array_equal(y, np.array([2, 3], "f4"), strict=True)


def test_scales_stay_float32_and_an_old_drift_goes():
    small = passes.quantize(wide_table(), "int8")
    assert "drift" not in small.metadata
    with pytest.raises(ValidationError, match=r"table_scales\) that are scales"):
        passes.cast(small, "float16")
    with pytest.raises(ValidationError, match=r"load\(file\)\.model, not LoadResult"):
        passes.cast(fbmodel.load(saved(small)), "float16")


def test_weights_alone_are_cast_unless_they_would_overflow():
    tensors = {
        "small": np.ones(2, "f4"),
        "huge": np.full(2, 1e9, "f4"),
        "ids": np.arange(2),
        "inf": np.array(np.inf, "f4"),
    }
    small = passes.cast(fbmodel.Model(tensors), np.float16)
    assert [str(t.dtype) for t in small.tensors.values()] == ["float16", "float32", "int64", "float16"]
    assert "huge) that would overflow float16" in small.metadata["cast"]
    with pytest.raises(ValidationError, match="not to int8"):
        passes.cast(small, "int8")
