import json

import numpy as np
import pytest
from click.testing import CliRunner

import fbmodel
from fbmodel.cli import main
from fbmodel.text import TextModel
from tests.support import ROOT, optional
from tests.tuning import tuned

for package in ("onnxruntime", "tokenizers", "jinja2"):
    optional(package)

CHAT, EMBEDDER, RANKER = (
    ROOT / f"tests/golden/v1-built-{name}.fbm" for name in ("chat", "embedder", "ranker")
)
ANSWERS = json.loads((ROOT / "tests/golden/v1-built.json").read_text())


def test_a_chat_model_answers_a_message_or_continues_raw_text(cli):
    asked = "run", CHAT, "--text", "Hello", "--max-tokens", 16
    assert cli.json(*asked)["texts"] == [ANSWERS["reply"]]
    assert cli.json(*asked, "--raw")["texts"] == [TextModel(CHAT).generate("Hello", 16)]
    printed = cli(*asked).stdout
    assert "\\x" in printed
    assert all(character >= " " for character in printed.replace("\n", "").replace("\t", ""))


def test_texts_are_embedded_ranked_and_classified(cli):
    texts = [part for text in ANSWERS["texts"] for part in ("--text", text)]
    np.testing.assert_allclose(
        cli.json("run", EMBEDDER, *texts)["embeddings"], ANSWERS["embeddings"], atol=1e-4
    )
    assert "float32[16]" in cli.lines("run", EMBEDDER, *texts)[0]
    assert cli.json("run", RANKER, "--text", "query", *texts)["scores"] == pytest.approx(
        ANSWERS["scores"], abs=1e-4
    )
    assert cli.lines("run", RANKER, "--text", "query", *texts)[0].startswith(
        f"{max(ANSWERS['scores']):.3f}"[:4]
    )
    cli("edit", RANKER, "--set", "task=text-classification", "-o", "classifier.fbm")
    assert cli.lines("run", "classifier.fbm", "--text", "a")[1].startswith("LABEL_0 0.")


def test_text_comes_from_standard_input(cli):
    result = CliRunner().invoke(
        main, ["run", str(EMBEDDER), "--text", "-", "--json"], input="é".encode("utf-8-sig")
    )
    assert json.loads(result.stdout)["embeddings"] == cli.json("run", EMBEDDER, "--text", "é")["embeddings"]


def test_mistakes_are_named(cli, network):
    assert "fbmodel build" in cli.error("run", network, "--text", "a", status=5)
    assert "then each document" in cli.error("run", RANKER, "--text", "a", status=2)
    for arguments in (
        (CHAT, "--text", "a", "--temperature", "nan"),
        (EMBEDDER, "--text", "a", "--raw"),
        (CHAT, "--raw"),
    ):
        assert "--temperature" in cli.error("run", *arguments, status=2)
    assert "--save" in cli.error("run", EMBEDDER, "--text", "a", "--save", "x.npy", status=2)


def test_convert_casts_and_quantizes_and_says_what_it_changed(cli):
    fbmodel.save(tuned(), "m.fbm")
    assert cli.lines("convert", "m.fbm", "half.fbm", "--dtype", "bfloat16")[1].startswith(
        "cast to bfloat16: changed 3"
    )
    [change] = cli.json("convert", "m.fbm", "small.fbm", "--quantize", "int4", "--prepare")["changes"]
    assert change == fbmodel.load("small.fbm").metadata["quantization"]
    cli("convert", "half.fbm", "x.fbm", "--quantize", "int8")
    cli("convert", "half.fbm", "widened.fbm", "--quantize", "int8", "--dtype", "float32")
    cli("diff", "x.fbm", "widened.fbm", "--tensors-only")
    cli("run", "x.fbm")
