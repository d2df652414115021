"""`compare` on the golden built files, which needs no PyTorch."""

import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import fbmodel
from fbmodel import ChecksumError, ValidationError, passes
from fbmodel.options import DEFAULT_LIMITS
from fbmodel.text import TextModel, compare, divergence
from fbmodel.text.compared_model import ComparedModel
from fbmodel.text.corpus import as_items, windows
from fbmodel.text.samples import SENTENCES, TOPICS
from tests.support import ROOT, optional
from tests.tuning import random

for package in ("onnxruntime", "tokenizers"):
    optional(package)

CHAT, EMBEDDER, RANKER = (
    ROOT / f"tests/golden/v1-built-{name}.fbm" for name in ("chat", "embedder", "ranker")
)
LINES = ["The first line, naïve 東京.", "And a second one.", "A third 🙂"]


def changed(path, assets=(), **metadata):
    model = fbmodel.load(path).model.replace()
    model.assets.update(assets)
    model.metadata.update(metadata)
    return model


def noisy(model, scale=0.3):
    model = model.replace()
    for seed, (name, tensor) in enumerate(dict(model.tensors).items()):
        if tensor.ndim == 2 and tensor.dtype == np.float32:
            model.module[name] = tensor * (
                1 + scale * np.random.default_rng(seed).standard_normal(tensor.shape, "f4")
            )
    return model


@pytest.fixture(scope="module")
def chat():
    return changed(CHAT, **{"text.max_length": 24})


@pytest.fixture(scope="module")
def tokenizer():
    return ComparedModel(EMBEDDER, "", DEFAULT_LIMITS).tokenizer


def test_a_model_is_its_own_equal_in_every_form(chat):
    found = compare(str(CHAT), TextModel(chat))
    assert (found.kl, found.top1, found.distance, found.cosine) == (0, 1, 0, None)
    assert found.perplexity[0] == found.perplexity[1] > 1
    assert str(found).endswith("on 160 tokens that the reference wrote")
    assert compare(chat, fbmodel.load(CHAT)) == found
    assert compare(EMBEDDER, TextModel(EMBEDDER)).distance == compare(RANKER, RANKER).distance == 0


def test_the_text_depends_on_the_reference_alone(chat):
    near, far = (compare(chat, noisy(chat, scale)) for scale in (0.02, 0.3))
    assert 0 < 10 * near.kl < far.kl
    assert far.top1 < near.top1
    assert near.perplexity[0] == far.perplexity[0] < far.perplexity[1]


def test_a_text_is_read_at_once_and_else_token_by_token_with_the_same_figures(chat, monkeypatch):
    other, steps, step = noisy(chat), [], divergence.DecodingState.step
    monkeypatch.setattr(
        divergence.DecodingState, "step", lambda self, ids: steps.append(1) or step(self, ids)
    )
    at_once = compare(chat, other, "x" * 60)
    assert (at_once.count, len(steps)) == (57, 2 * (1 + 3))
    monkeypatch.setattr(divergence, "with_every_position", lambda model, limits: model)
    by_token = compare(chat, other, iter(["x" * 60]))
    assert (by_token.kl, *by_token.perplexity) == pytest.approx((at_once.kl, *at_once.perplexity), rel=1e-4)


def test_embedders_by_cosine():
    other = noisy(changed(EMBEDDER))
    first, second = (TextModel(model).embed(SENTENCES[:3]).astype(float) for model in (EMBEDDER, other))
    cosines = [a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in zip(first, second, strict=True)]
    found = compare(EMBEDDER, other, SENTENCES[:3])
    assert (found.cosine, found.least_cosine) == pytest.approx((np.mean(cosines), min(cosines)))
    assert (found.count, found.kl, found.distance) == (3, None, 1 - found.least_cosine)


def test_rankers_by_their_order():
    other = noisy(changed(RANKER))
    first, second = (
        np.array([model.rerank(query, documents) for queries, documents in TOPICS for query in queries])
        for model in map(TextModel, (RANKER, other))
    )
    alike = [
        (a[i] < a[j]) == (b[i] < b[j])
        for a, b in zip(first, second, strict=True)
        for i in range(6)
        for j in range(i)
    ]
    found = compare(RANKER, other)
    assert found.order == pytest.approx(np.mean(alike))
    assert found.order < 1
    assert found.top1 == np.mean(first.argmax(axis=1) == second.argmax(axis=1))
    assert found.gap == pytest.approx(np.abs(first - second).max())
    assert compare(RANKER, other, LINES).count == 9
    assert compare(RANKER, other, "alone").order is None


def test_a_classifier_of_one_score_agrees_on_its_side_of_a_half_and_a_regression_has_no_label():
    model = changed(RANKER, task="text-classification")
    scores = np.array([row["LABEL_0"] for row in TextModel(model).classify(LINES)])
    logits, other = np.log(scores / (1 - scores)), model.replace()
    other.module["classifier.bias"] = model.tensors["classifier.bias"] - np.float32(
        np.sort(logits)[:2].mean()
    )
    expected = np.mean((logits > 0) == (logits > logits.min()))
    assert 0 < compare(model, other, LINES).top1 == pytest.approx(expected)
    model.metadata["text.activation"] = other.metadata["text.activation"] = "none"
    found = compare(model, other, LINES)
    assert (found.top1, found.gap) == (None, pytest.approx(abs(np.sort(logits)[:2].mean()), rel=1e-3))


def image_model(weight):
    g = fbmodel.GraphBuilder()
    pixels = g.Flatten(g.input("pixel_values", "float32", ["batch", 3, 4, 4]))
    g.output(g.MatMul(pixels, g.parameter("w", weight)), "logits")
    return g.model().replace(
        metadata={"task": "image-classification", "source": "x", "labels": list("abcde")}
    )


def test_image_models_on_seeded_inputs():
    weight = random(0, 48, 5)
    double, opposite = (compare(image_model(weight), image_model(weight * factor)) for factor in (2, -1))
    assert (double.top1, double.cosine, opposite.top1, opposite.cosine) == pytest.approx((1, 1, 0, -1))
    assert double.distance > 0
    assert str(double).endswith("on 8 seeded random images")
    with pytest.raises(ValidationError, match="leave the texts out"):
        compare(image_model(weight), image_model(weight), "a text")
    with pytest.raises(ValidationError, match="the other: gives numbers that are not finite"):
        compare(image_model(weight), image_model(weight * np.nan))


def test_unlike_models_are_refused(chat):
    with pytest.raises(ValidationError, match="text-generation and feature-extraction"):
        compare(CHAT, EMBEDDER)
    first, second = (changed(RANKER, task="text-classification", labels=[label]) for label in "ab")
    with pytest.raises(ValidationError, match=r"labels are \[a\] and \[b\]"):
        compare(first, second)
    with pytest.raises(ValidationError, match="no graph to run"):
        compare(fbmodel.Model({"w": np.ones(3)}), chat)
    tokens = json.loads(chat.assets["tokenizer.json"])
    vocabulary = tokens["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    with pytest.raises(ValidationError, match=r"tokenizers differ.* is 'a' and 'b'"):
        compare(chat, changed(CHAT, {"tokenizer.json": json.dumps(tokens).encode()}))


def test_a_tokenizer_in_other_bytes_and_with_spare_tokens_is_the_same(chat):
    tokens = json.loads(chat.assets["tokenizer.json"].replace(b"<pad>", b"<spare>"))
    tokens["model"]["vocab"]["[PAD259]"] = 259
    assert (
        compare(chat, changed(CHAT, {"tokenizer.json": json.dumps(tokens, indent=1).encode()}), "text").kl
        == 0
    )


@pytest.mark.parametrize(
    ("texts", "problem"),
    [
        ([], "empty"),
        (" \n", "empty"),
        ("a", "too short"),
        (b"ab", "not bytes"),
        ([1], "not int"),
        ("\ud800", "Unicode"),
    ],
)
def test_bad_texts(chat, texts, problem):
    with pytest.raises(ValidationError, match=problem):
        compare(chat, chat, texts)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_they_are_saved(tokenizer, tmp_path, encoding, newline):
    text = "\n \n\n".join(LINES)
    (path := tmp_path / "t.txt").write_text(text, encoding, newline=newline)
    assert list(windows(as_items(path), tokenizer, 99, by_line=True)) == LINES
    assert list(windows(as_items(path), tokenizer, 99, by_line=False)) == [text]


@pytest.mark.parametrize(
    ("content", "problem"),
    [(b"caf\xe9 noir", "save it as UTF-8"), (b"PK\3\4\0\0", "UTF-8"), (b"\n\n", "no text")],
)
def test_a_bad_file_is_named_before_any_model_is_opened(tmp_path, content, problem):
    (path := tmp_path / "t.txt").write_bytes(content)
    with pytest.raises(ValidationError, match=f"t.txt: .*{problem}"):
        compare("absent.fbm", "absent.fbm", [path])


@pytest.mark.slow
@pytest.mark.parametrize("by_line", [False, True])
def test_windows_cover_a_long_text_whole(tokenizer, tmp_path, by_line):
    (path := tmp_path / "t.txt").write_text(text := "naïve東京🙂," * 1100, "utf-8")
    for given in (path, text):
        parts = list(windows([given], tokenizer, 300, by_line=by_line))
        lengths = [len(tokenizer.backend.encode(part)) for part in parts]
        assert "".join(parts) == text
        assert 296 < min(lengths[:-1]) <= max(lengths) <= 300


def test_a_file_is_never_held_whole(tokenizer, tmp_path):
    (path := tmp_path / "t.txt").write_text("one endless line " * 500_000)
    tracemalloc.start()
    try:
        assert next(windows(as_items(path), tokenizer, 64, by_line=True)).startswith("one endless")
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "use", [lambda path: compare(CHAT, path), lambda path: TextModel(path).generate("a", 2)]
)
def test_damaged_weights_give_no_answer(chat, tmp_path, monkeypatch, use):
    # As for a large file, the check goes on beside the first run.
    monkeypatch.setattr("fbmodel.storage.checking._BYTES_FOR_A_THREAD", 1)
    fbmodel.save(chat, path := tmp_path / "m.fbm")
    content = bytearray(path.read_bytes())
    content[content.index(chat.tensors["lm_head.weight"].tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(ChecksumError):
        use(path)


@pytest.mark.slow
def test_a_quantized_model_is_close(chat):
    optional("onnx")
    assert (
        0 < compare(chat, passes.quantize(chat, "int8")).kl < compare(chat, passes.quantize(chat, "int4")).kl
    )


@pytest.mark.slow
def test_it_needs_no_pytorch_and_answering_does_not_import_it():
    program = (
        "import sys, fbmodel.text as text; assert 'fbmodel.text.comparing' not in sys.modules;"
        "text.compare(sys.argv[1], sys.argv[1], 'a text');"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, CHAT], check=True, capture_output=True, cwd=ROOT)
