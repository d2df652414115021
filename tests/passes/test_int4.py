"""int4: its blocks, its fit to the inputs, its mix of precisions, and where it runs."""

import json
import math
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import fbmodel
from fbmodel import DType, PackedTensor, ValidationError, passes
from fbmodel.ir import k_blocks, scaled_blocks
from fbmodel.ir.tensors import identity_of
from fbmodel.options import DEFAULT_LIMITS
from fbmodel.passes import calibrating, error_feedback, mixed_precision, quantizing
from fbmodel.passes.chunks import Rows
from fbmodel.passes.matrices import FLOATS
from fbmodel.passes.rounding import rounded
from fbmodel.passes.sample_text import sample_ids
from fbmodel.passes.shrinking import shrunk
from tests.kernels.models import tied_model
from tests.models import saved
from tests.passes.test_shrinking import IDS, answer, network
from tests.support import optional
from tests.tuning import random

onnxruntime = optional("onnxruntime")
GOLDEN = Path(__file__).parents[1] / "golden"


def as_blocks(values, dtype):
    return error_feedback.rounded_with_feedback(Rows(values, 0), DType.of(dtype), None).read()


@pytest.mark.parametrize("dtype", scaled_blocks.BITS)
def test_blocks_are_those_of_gguf_and_closer_than_its_own(dtype):
    gguf = optional("gguf")
    values, kind = random(0, 1100, 64), gguf.GGMLQuantizationType[dtype.name]
    values[7] = 0
    ours = as_blocks(values, dtype)
    np.testing.assert_array_equal(
        ours.unpack(), gguf.dequantize(ours.data.reshape(1100, -1), kind), strict=True
    )
    theirs = gguf.dequantize(gguf.quantize(values, kind), kind)
    assert np.square(ours.unpack() - values).sum() < 0.95 * np.square(theirs - values).sum()
    assert not ours.unpack()[7].any()


@pytest.mark.parametrize(("dtype", "plain"), [("q4_k", "q4_0"), ("q5_k", "q5_0")])
def test_k_quants_are_those_of_gguf_and_closer_than_plain_blocks(dtype, plain):
    gguf, values = optional("gguf"), random(0, 1100, 512)
    values[7], values[8], values[9] = 0, 3, -3
    values[10] += 5
    values[11, :32] *= 20
    ours = as_blocks(values, dtype)
    theirs = gguf.dequantize(ours.data.reshape(1100, -1), gguf.GGMLQuantizationType[dtype.upper()])
    np.testing.assert_array_equal(ours.unpack(), theirs, strict=True)
    assert (
        np.square(theirs - values).sum() < 0.8 * np.square(as_blocks(values, plain).unpack() - values).sum()
    )
    np.testing.assert_allclose(theirs[7:10], values[7:10], atol=0.05)
    np.testing.assert_allclose(theirs[10], values[10], atol=0.6)


@pytest.mark.parametrize("dtype", k_blocks.BITS)
@pytest.mark.parametrize(
    ("size", "outlier", "most"),
    [(3e-5, 0, 0.08), (3e-6, 0, 0.08), (1, 1000, 0.4), (1, -300, 0.3), (1, 3e4, 1), (1, -3e4, 1)],
)
def test_k_quants_keep_tiny_rows_and_the_neighbours_of_an_outlier(dtype, size, outlier, most):
    values = random(0, 64, 256) * np.float32(size)
    values[:, 0] = outlier
    errors = as_blocks(values, dtype).unpack() - values
    assert np.linalg.norm(errors[:, 32:]) <= most * np.linalg.norm(values[:, 32:])


def test_a_model_with_a_tokenizer_is_tried_on_text(monkeypatch):
    optional("tokenizers")
    tokenizer = bytes(fbmodel.load(GOLDEN / "v1-built-chat.fbm").assets["tokenizer.json"])
    model, looked_up, look_up = (
        lopsided().replace(assets={"tokenizer.json": tokenizer}),
        [],
        calibrating._looked_up,
    )
    monkeypatch.setattr(calibrating, "_looked_up", lambda *a: looked_up.append(a[1]) or look_up(*a))
    passes.quantize(model, "int4")
    assert len(ids := sample_ids(model)) > 512
    assert looked_up[0].tolist() == [ids[:512]]
    assert not sample_ids(model.replace(assets={"tokenizer.json": b"{"}))


def lopsided(positions=None):
    """As in a real model, each input of the product has a large part that all of them share."""
    g = fbmodel.GraphBuilder()
    x = g.Gather(
        g.parameter("table", random(0, 200, 256)), g.input("input_ids", "int64", ["batch", "length"])
    )
    if positions:
        x = g.Add(x, g.Slice(g.constant(random(4, positions, 1)), [0], g.Shape(x, start=1, end=2)))
    x = g.Add(x, g.constant(10 * random(1, 256)))
    g.output(g.MatMul(x, g.parameter("w", random(2, 256, 64))), "y")
    return g.model()


@pytest.mark.parametrize("positions", [None, 40])
def test_errors_are_kept_off_the_directions_that_inputs_take(positions):
    model = lopsided(positions)
    weight, x = model.tensors["w"], random(3, 50, 256) + 10 * random(1, 256)
    fitted = passes.quantize(model, "int4", keep=["table"]).tensors["w"]
    errors = [
        np.square(x @ (w.unpack().T - weight)).sum() for w in (fitted, as_blocks(weight.T, fitted.dtype))
    ]
    assert errors[0] < errors[1] / 8


@pytest.mark.parametrize("size", [1e4, 1e6, 1e30])
def test_one_input_with_a_huge_number_does_not_ruin_the_weights(size):
    g, weight, spike = fbmodel.GraphBuilder(), random(0, 256, 64), np.zeros((64, 256), "f4")
    spike[0, 3] = size
    x = g.Add(g.input("x", "float32", [64, 256]), g.constant(spike))
    g.output(g.MatMul(x, g.parameter("w", weight)), "y")
    fitted = passes.quantize(g.model(), "int4").tensors["w"]
    errors = [np.square(w.unpack().T - weight).sum() for w in (fitted, as_blocks(weight.T, fitted.dtype))]
    assert errors[0] < 2 * errors[1]


@pytest.mark.parametrize("way", ["one result", "many results", "a product", "a lookup"])
def test_the_trial_holds_only_so_much(way, monkeypatch):
    monkeypatch.setattr(calibrating, "_MOST_HELD_BYTES", 1 << 20)
    ran, run = [], onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *a: ran.extend(y := run(*a)) or y)
    g = fbmodel.GraphBuilder()
    if way == "a product":
        parts = [g.MatMul(g.input("tall", "float32", [4096, 1]), g.parameter("wide", random(1, 1, 4096)))]
    elif way == "a lookup":
        parts = [g.Gather(g.parameter("table", random(1, 2, 4096)), g.input("ids", "int64", [4096]))]
    else:
        count = 1 if way == "one result" else 64
        parts = [g.Expand(g.constant(np.float32(n)), [(1 << 23) // count]) for n in range(count)]
    x = g.Add(g.input("x", "float32", [64, 64]), g.ReduceMean(g.Sum(*parts)))
    g.output(g.MatMul(x, g.parameter("w", weight := random(0, 64, 64))), "y")
    tracemalloc.start()
    try:
        small = passes.quantize(g.model(), "int4")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16 << 20
    assert sum(result.nbytes for result in ran) <= len(calibrating._LENGTHS) << 20
    np.testing.assert_allclose(small.tensors["w"].unpack().T, weight, atol=0.3)


@pytest.mark.parametrize("name", ["chat", "embedder", "ranker"])
def test_the_trial_reaches_the_products_of_a_build(name):
    model = fbmodel.load(GOLDEN / f"v1-built-{name}.fbm").model
    [(flat, state)], matrices = (
        calibrating.flat_methods(model, DEFAULT_LIMITS),
        quantizing._matrices(model, FLOATS),
    )
    names = {identity_of(tensor): name for name, tensor in model.tensors.entries()}
    missed = [names[key] for key in matrices.keys() - calibrating.covariances_of(flat, state, matrices)]
    # A table is no product, and what follows the pooling gets only one row.
    assert not [name for name in missed if "layer" in name or "lm_head" in name]
    assert len(missed) < len(matrices) / 2


@pytest.mark.parametrize(("op_type", "domain"), [("Unknown", "other"), ("MatMul", "")])
def test_a_graph_that_cannot_be_tried_is_still_quantized(op_type, domain):
    g = fbmodel.GraphBuilder()
    x = getattr(g, op_type)(g.input("x", "float32", ["batch", "length", 64]), domain=domain)
    g.output(g.MatMul(x, g.parameter("w", weight := random(0, 64, 64))), "y")
    small = passes.quantize(g.model().replace(opset_imports={"": 21, "other": 1}), "int4")
    np.testing.assert_allclose(small.tensors["w"].unpack().T, weight, atol=0.2)


def transformer(width, layers):
    g, weight = (
        fbmodel.GraphBuilder(),
        lambda name, *shape: g.parameter(name, fbmodel.LazyTensor("f4", shape, int)),
    )
    x = g.Gather(weight("table", 8 * width, width), g.input("ids", "int64"))
    for n in range(layers):
        q, k, v = (g.MatMul(x, weight(f"{part}{n}", width, width)) for part in "qkv")
        x = g.MatMul(g.MatMul(g.Softmax(g.MatMul(q, g.Transpose(k))), v), weight(f"o{n}", width, width))
        x = g.MatMul(g.MatMul(x, weight(f"up{n}", width, 4 * width)), weight(f"down{n}", 4 * width, width))
    g.output(g.MatMul(x, weight("classifier", width, 32)), "y")
    return g.model()


@pytest.mark.parametrize(
    ("width", "budget"), [(480, mixed_precision._NARROW_BITS), (2048, mixed_precision._BITS)]
)
def test_the_budget_goes_to_values_the_last_layer_and_the_head(width, budget):
    model = transformer(width, 24)
    matrices = quantizing._matrices(model, FLOATS)
    chosen = mixed_precision.dtypes_for(
        matrices, (flat.graph for flat, _ in calibrating.flat_methods(model, DEFAULT_LIMITS))
    )
    bits = {name: mixed_precision._bits(chosen[id(tensor)]) for name, tensor in model.tensors.entries()}
    sizes = {name: math.prod(tensor.shape) for name, tensor in model.tensors.entries()}
    assert budget - 0.05 < np.average(list(bits.values()), weights=list(sizes.values())) <= budget + 0.001
    assert bits["classifier"] == 8.5
    assert min(bits["v0"], bits["o12"], bits["down23"]) > max(bits["q12"], bits["up12"]) == 4.5


def test_any_name_of_a_matrix_keeps_it():
    for keep in (["head*"], ["embed.weight"], "*ead.weight"):
        small = shrunk(network(), None, "int4", DEFAULT_LIMITS, keep)
        assert (
            small.tensors.info("embed.weight").dtype
            is small.tensors.info("head.weight").dtype
            is DType.FLOAT32
        )
        assert small.tensors.info("dense.weight").dtype.is_packed
        assert "embed.weight) that were to be kept" in small.metadata["quantization"]
    for pattern in ("head", "dense.bias"):
        with pytest.raises(
            ValidationError, match=rf"no matrix to keep is named like '{pattern}'.*head.weight"
        ):
            passes.quantize(network(), "int8", keep=["embed*", pattern])
    with pytest.raises(ValidationError, match="nothing is quantized"):
        shrunk(network(), "float16", None, DEFAULT_LIMITS, ["head*"])


@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_numbers_beyond_the_scales_of_blocks_get_wider_scales(size):
    table = random(0, 40, 64) * np.float32(size)
    run = fbmodel.compile(passes.quantize(tied_model(table), "int4")).run
    np.testing.assert_allclose(run({"ids": np.arange(40), "x": table[:0]})["rows"], table, atol=size / 2)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_matrix_is_left_for_one_number_that_is_not_finite(bad):
    table = random(0, 2100, 64)
    table[-1, -1] = bad
    with pytest.raises(ValidationError, match="that are not finite"):
        passes.quantize(tied_model(table), "int4")


def test_only_q8_0_is_quantized_again():
    wide = as_blocks(random(0, 40, 64), "q8_0")
    small = passes.quantize(tied_model(wide), "int4")
    assert small.tensors["table"].nbytes < wide.nbytes
    np.testing.assert_allclose(small.tensors["table"].unpack(), wide.unpack(), atol=0.3)
    k_blocks = tied_model(PackedTensor("q4_k", (8, 256), bytes(8 * 144)))
    mixed = tied_model(wide).replace(tensors={"other": small.tensors["table"]})
    for model, dtype in ((tied_model(wide), "int8"), (small, "int4"), (k_blocks, "int4"), (mixed, "int4")):
        with pytest.raises(ValidationError, match=r"found no weight.*are quantized already"):
            passes.quantize(model, dtype)


@pytest.mark.parametrize("dtype", ["q4_0", "q5_0", "q8_0"])
def test_blocks_stay_integers_in_an_export_and_without_the_kernel(dtype, monkeypatch, tmp_path):
    onnx = optional("onnx")
    monkeypatch.setattr(
        quantizing, "dtypes_for", lambda matrices, _: dict.fromkeys(matrices, DType.of(dtype))
    )
    small = passes.quantize(network(), "int4")
    table, dense = (small.tensors[name].unpack() for name in ("embed.weight", "dense.weight"))
    expected = (table[IDS["ids"]] @ dense.T + small.tensors["dense.bias"]) @ table.T
    fbmodel.save(small, path := str(tmp_path / "m.onnx"))
    onnx.checker.check_model(path)
    stored = sum(
        len(tensor.raw_data) for tensor in onnx.load(path).graph.initializer if "constant" not in tensor.name
    )
    assert stored == (table.size + dense.size) * (5 if dtype == "q4_0" else 9) // 8 + 64 * 4
    np.testing.assert_allclose(onnxruntime.InferenceSession(path).run(None, IDS)[0], expected, atol=0.01)
    monkeypatch.setenv("FBMODEL_KERNELS", "none")
    monkeypatch.setattr(PackedTensor, "unpack", lambda _: pytest.fail("it was widened"))
    for prepare in (False, True):
        np.testing.assert_allclose(answer(small, prepare=prepare), expected, atol=0.01)
    fbmodel.verify(saved(small, prepare=True))


@pytest.mark.parametrize("dtype", k_blocks.BITS)
@pytest.mark.parametrize("rows", [0, 3])
def test_k_quants_stay_integers_in_an_export_and_without_the_kernel(dtype, rows, monkeypatch, tmp_path):
    blocks, ids, x = as_blocks(random(0, 40, 512) + 1, dtype), np.arange(rows), random(1, rows, 512)
    model, table = tied_model(blocks), blocks.unpack()
    fbmodel.save(model, path := str(tmp_path / "m.onnx"))
    assert Path(path).stat().st_size < table.nbytes / 2
    monkeypatch.setenv("FBMODEL_KERNELS", "none")
    monkeypatch.setattr(PackedTensor, "unpack", lambda _: pytest.fail("it was widened"))
    for run in (fbmodel.compile(model).run, fbmodel.load(path).graph_compile().run):
        looked_up, product = (answers := run({"ids": ids, "x": x})).pop("rows"), *answers.values()
        np.testing.assert_allclose(looked_up, table[ids], atol=1e-5)
        np.testing.assert_allclose(product, x @ table.T, atol=0.6)


def test_a_head_whose_blocks_are_small_is_exported(tmp_path):
    g, x = fbmodel.GraphBuilder(), random(0, 3, 384)
    g.output(g.MatMul(g.input("x", "float32", ["batch", 384]), g.parameter("w", random(1, 384, 1))), "y")
    fbmodel.save(small := passes.quantize(g.model(), "int4"), path := str(tmp_path / "m.onnx"))
    y = onnxruntime.InferenceSession(path).run(None, {"x": x})[0]
    np.testing.assert_allclose(y, x @ small.tensors["w"].unpack().T, atol=1e-4)


@pytest.mark.parametrize("name", ["int8", "int4", "int4-blocks"])
@pytest.mark.parametrize("has_kernel", [True, False])
def test_a_released_file_keeps_its_answers(name, has_kernel, monkeypatch):
    if not has_kernel:
        monkeypatch.setenv("FBMODEL_KERNELS", "none")
    fbmodel.verify(path := GOLDEN / f"v1-quantized-{name}.fbm")
    expected = json.loads((GOLDEN / "v1-quantized.json").read_text())[name]
    # Rows of codes give ties when a product rounds them, and each that falls otherwise adds up to 3e-3.
    # The three files differ from one another by more than 3e-2.
    y = fbmodel.load(path).graph_compile().run({"ids": np.array([[3, 39]])})["y"]
    np.testing.assert_allclose(y, expected, atol=1.2e-2)


@pytest.mark.parametrize("bits", [8, 4])
def test_codes_and_scales_are_those_of_the_engines_quantizer(bits):
    """Earlier releases used that one. Rounding to bfloat16 gives many ties."""
    values = random(0, 300, 64).astype(DType.BFLOAT16.numpy).astype("f4")
    values[3] = 0
    ours = rounded(Rows(values, 0), bits)
    codes, scales, unused = (
        np.zeros(ours.codes.shape, "u1"),
        np.zeros((300, 2), "f4"),
        np.zeros((300, 2), "u1"),
    )
    quantizer = getattr(onnxruntime.capi._pybind_state, f"quantize_matmul_{bits}bits")
    quantizer(codes, values.T.copy(), scales, unused, 32, 300, 64, True)
    assert ours.scales.read().tobytes() == scales.tobytes()
    np.testing.assert_array_equal(ours.codes.read(), codes)
