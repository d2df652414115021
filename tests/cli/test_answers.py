"""`diff --answers`, and what `convert` says that smaller weights cost."""

import os
from pathlib import Path

import numpy as np

import fbmodel
from fbmodel.text import compare
from tests.support import ROOT, optional
from tests.tuning import random

for package in ("onnxruntime", "tokenizers"):
    optional(package)

CHAT, EMBEDDER = (ROOT / f"tests/golden/v1-built-{name}.fbm" for name in ("chat", "embedder"))
TEXT = "A text of the user's own.\n"


def product(weight, then=lambda g, y: y, shape=("batch", 64)):
    g = fbmodel.GraphBuilder()
    g.output(then(g, g.MatMul(g.input("x", "float32", shape), g.parameter("w", weight))), "y")
    return g.model()


def test_convert_and_diff_report_the_same_cost(cli):
    Path("t.txt").write_text(TEXT, "utf-16", newline="\r\n")
    lines = cli.lines("convert", CHAT, "small.fbm", "--quantize", "int8", "--texts", "t.txt")
    found = compare(CHAT, "small.fbm", TEXT)
    assert (lines[-1], fbmodel.load("small.fbm").metadata["drift"]) == (f"drift: {found}", str(found))
    command = "diff", CHAT, "small.fbm", "--answers", "--texts", "t.txt"
    assert cli.lines(*command, status=1)[3:5] == [
        "Answers on 25 tokens of the given texts",
        f"KL divergence {found.kl:.3g}",
    ]
    report = cli.json(*command, "--tolerance", found.kl)
    assert (report["same"], report["kl"], report["top1"], report["cosine"]) == (
        True,
        found.kl,
        found.top1,
        None,
    )
    assert report["perplexity"] == list(found.perplexity)
    assert not cli.json(*command, "--tolerance", found.kl * 0.99, status=1)["same"]


def test_only_what_rounds_is_measured(cli):
    assert "sample sentences" in cli.json("convert", EMBEDDER, "half.fbm", "--dtype", "bfloat16")["drift"]
    assert cli.json("convert", "half.fbm", "wide.fbm", "--dtype", "float32")["drift"] is None
    assert cli.json("diff", "half.fbm", "wide.fbm", "--answers", "--tolerance", 1e-9)["same"]
    assert cli.json("convert", "half.fbm", "small.fbm", "--quantize", "int8", "--no-measure")["drift"] is None
    assert "drift" not in fbmodel.load("small.fbm").metadata


def test_keep_leaves_matrices(cli):
    cli("convert", CHAT, "small.fbm", "--quantize", "int8", "--keep", "lm_head*", "--no-measure")
    tensors = fbmodel.load("small.fbm").tensors
    assert tensors["lm_head.weight"].dtype == np.float32
    assert any(tensor.dtype == np.uint8 for tensor in tensors.values())


def test_any_graph_is_measured_on_seeded_inputs_or_says_why_not(cli):
    weight = random(0, 64, 64)
    fbmodel.save(product(weight), "m.fbm")
    drift = cli.json("convert", "m.fbm", "small.fbm", "--quantize", "int8")["drift"]
    assert drift.startswith("mean cosine 0.9999")
    assert drift.endswith("on 8 seeded random inputs")
    for reason, model in {
        "no graph to run": {"w": weight},
        "cannot make up the input 'x'": product(weight, shape=None),
        "too large to make up": product(weight, shape=[1 << 30, 64]),
        "no finite numbers": product(weight, lambda g, y: g.Log(g.Neg(g.Abs(y)))),
        "failed": product(weight, lambda g, y: g.Reshape(y, g.constant(np.array([3, -1])))),
    }.items():
        fbmodel.save(model, "m.fbm")
        drift = cli.json("convert", "m.fbm", "small.fbm", "--dtype", "float16")["drift"]
        assert drift.startswith("not measured: ")
        assert reason in drift
        assert fbmodel.load("small.fbm").tensors["w"].dtype == np.float16


def test_a_model_that_rounding_breaks_is_not_written(cli):
    # float16 takes these weights for 0.
    fbmodel.save(product(random(0, 64, 64) * np.float32(1e-10), lambda g, y: g.Reciprocal(y)), "m.fbm")
    assert "not finite; choose" in cli.error(
        "convert", "m.fbm", "out/half.fbm", "--dtype", "float16", status=5
    )
    assert not os.path.exists("out")


def test_options_that_would_do_nothing_and_bad_inputs_are_refused(cli, network):
    Path("t.txt").write_text(TEXT)
    for options in ("--keep w", "--texts t.txt", "--quantize int8 --no-measure --texts t.txt"):
        assert "goes with" in cli.error("convert", network, "x.fbm", *options.split(), status=2)
    for options in ("--texts t.txt", "--answers --tensors-only"):
        assert "goes with" in cli.error("diff", network, network, *options.split(), status=2)
    shrink = "convert", network, "x.fbm", "--dtype", "float16", "--texts"
    assert "leave the texts out" in cli.error(*shrink, "t.txt", status=5)
    assert "absent.txt" in cli.error(*shrink, "absent.txt", status=3)
    assert "built for" in cli.error("diff", CHAT, EMBEDDER, "--answers", status=5)
