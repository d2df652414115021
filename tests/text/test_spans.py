"""Entities and answers from the golden built files, which needs no PyTorch."""

import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import fbmodel
from fbmodel.errors import ValidationError
from fbmodel.ir.tensors import identity_of
from fbmodel.passes.weights import with_tensors
from fbmodel.text import TextModel, compare, windows
from tests.support import ROOT, optional

tokenizers, _ = map(optional, ("tokenizers", "onnxruntime"))

TAGGER, ANSWERER, RANKER = (
    ROOT / f"tests/golden/v1-built-{name}.fbm" for name in ("entities", "questions", "ranker")
)
# What the pipelines gave for their checkpoints: of transformers 5 for entities, and of 4.57 for questions.
GOLDEN = json.loads((ROOT / "tests/golden/v1-built-spans.json").read_text("utf-8"))
STORY = GOLDEN["texts"][-1]


@pytest.fixture(scope="module")
def tagger():
    return TextModel(TAGGER, threads=1)


@pytest.fixture(scope="module")
def answerer():
    return TextModel(ANSWERER, threads=1)


def changed(path, **metadata):
    model = fbmodel.load(path).model.replace()
    model.metadata.update(metadata)
    return model


def test_the_entities_are_the_pipelines(tagger):
    found = tagger.entities(GOLDEN["texts"])
    for text, ours, theirs in zip(GOLDEN["texts"], found, GOLDEN["entities"], strict=True):
        assert [list(entity[:4]) for entity in ours] == [pytest.approx(each, abs=1e-4) for each in theirs]
        assert [entity.text for entity in ours] == [text[start:end] for _, start, end, _ in theirs]
    assert json.loads(json.dumps(found[0][0]._asdict())).keys() == {"label", "start", "end", "score", "text"}
    assert tagger.entities(["", " \n"]) == [[], []]
    assert tagger.entities([]) == []


def test_the_answers_are_the_pipelines(answerer):
    ours = [list(answerer.answer(**each)) for each in GOLDEN["questions"]]
    assert ours == [pytest.approx(answer, abs=1e-6) for answer in GOLDEN["answers"]]


@pytest.mark.parametrize("side", ["left", "right"])
def test_no_word_of_a_long_text_is_passed_over(side, monkeypatch):
    monkeypatch.setattr(windows, "_CHUNK", 500)
    every_word = changed(TAGGER, labels=["B-WORD"] * 7, **{"text.truncation_side": side})
    words = [f"{'abcdefg'[: n % 7]}x" for n in range(600)]
    [found] = TextModel(every_word, threads=1).entities(" ".join(words))
    assert [entity.text for entity in found] == words


@pytest.mark.parametrize("path", [TAGGER, RANKER])
def test_pieces_have_the_tokens_of_the_whole_text(path, monkeypatch):
    monkeypatch.setattr(windows, "_CHUNK", 37)
    monkeypatch.setattr(windows, "_MARGIN", 20)
    backend = tokenizers.Tokenizer.from_buffer(bytes(fbmodel.load(path).model.assets["tokenizer.json"]))
    whole = backend.encode(STORY * 3, add_special_tokens=False)
    ours = windows.tokens_of(backend, STORY * 3)
    assert ours["id"].tolist() == whole.ids
    assert ours[["start", "end"]].tolist() == whole.offsets
    assert (np.cumsum(ours["opens_word"]) - 1).tolist() == whole.word_ids


def test_a_long_context_takes_little_memory_for_each_token(answerer, monkeypatch):
    monkeypatch.setattr(windows, "_CHUNK", 1000)
    monkeypatch.setattr("fbmodel.text.questions.WINDOWS_AT_ONCE", 4)

    def peak(copies):
        tracemalloc.start()
        try:
            answerer.answer("Who?", STORY * copies)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(40) - peak(20) < 100 * len(STORY) * 20


def test_a_question_may_leave_less_room_than_the_usual_overlap(answerer):
    assert answerer.answer("x" * 65, STORY).text in STORY
    assert answerer.answer("x" * 90, "Ann").text == "Ann"


def test_bad_input_is_refused(tagger, answerer):
    for call, message in (
        (lambda: tagger.entities([1]), "text 0 is int"),
        (lambda: tagger.entities("x" * 40_000 + "\ud800"), "Unicode at character 40,000"),
        (lambda: tagger.answer("Who?", STORY), "use entities"),
        (lambda: answerer.entities(STORY), "use answer"),
        (lambda: answerer.answer(["Who?"], STORY), "one string"),
        (lambda: answerer.answer(" ", STORY), "question is empty"),
        (lambda: answerer.answer("Who?", " "), "context is empty"),
        (lambda: answerer.answer("x" * 80, STORY), "shorten it"),
        (lambda: answerer.answer("Who? " * 10_000_000, "Ann"), "shorten it"),
        (lambda: TextModel(changed(TAGGER, labels=["O"])).entities("Ann"), "7 classes, and 1 labels"),
        (lambda: TextModel(changed(TAGGER, **{"text.max_length": 2})), "no room"),
        (lambda: TextModel(changed(TAGGER, task="question-answering")), "no output 'end_logits'"),
        (lambda: TextModel(changed(RANKER, task="token-classification")).entities("Ann"), "no row for each"),
        (lambda: TextModel(RANKER).classify("Ann", labels=["sport"]), "use an entailment model"),
        (lambda: TextModel(RANKER).classify("Ann", multi_label=True), "labels of your own"),
    ):
        with pytest.raises(ValidationError, match=message):
            call()


@pytest.mark.parametrize(("path", "figure"), [(TAGGER, "same label"), (ANSWERER, "same answer")])
def test_two_files_are_compared(path, figure):
    model = fbmodel.load(path).model
    same = compare(model, model, [STORY * 2, "Ann met Bo."])
    assert (same.top1, same.distance) == (1, 0)
    assert f"{figure} 100.0%" in str(same)
    [head] = (name for name in model.tensors if name in ("classifier.weight", "qa_outputs.weight"))
    other = with_tensors(model, {identity_of(model.tensors.entry(head)): {"": -model.tensors[head]}})
    opposite = compare(model, other)
    assert opposite.top1 < 0.5
    assert opposite.gap > 0.01


@pytest.mark.parametrize("path", [TAGGER, ANSWERER])
def test_texts_without_a_token_show_no_agreement(path):
    with pytest.raises(ValidationError, match="no token"):
        compare(path, path, ["\x01\x02"])


def test_taggers_with_other_labels_are_not_compared():
    with pytest.raises(ValidationError, match="their labels"):
        compare(TAGGER, changed(TAGGER, labels=list("abcdefg")))


def test_neither_needs_pytorch():
    script = (
        "import sys; from fbmodel.text import TextModel\n"
        "TextModel(sys.argv[1]).entities('Ann'), TextModel(sys.argv[2]).answer('Who?', 'Ann')\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, TAGGER, ANSWERER], check=True)
