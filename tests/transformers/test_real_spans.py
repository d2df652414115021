"""Real checkpoints for entities, questions and zero-shot labels, against transformers' pipelines."""

import pytest

import fbmodel
from fbmodel.text import TextModel
from fbmodel.text.samples import SENTENCES
from tests.support import hub_folder
from tests.transformers.checkpoints import transformers
from tests.transformers.spans import (
    STORY,
    assert_same_entities,
    install_transformers_4,
    pipeline_answers,
    pipeline_entities,
)

pytestmark = [pytest.mark.heavy, pytest.mark.slow]
LONG = " ".join([*SENTENCES, STORY, "The old lighthouse was built by Henrietta Okonkwo in 1874."])


@pytest.fixture
def built(tmp_path):
    def build(name):
        folder = hub_folder(name, "config.json")
        fbmodel.save(fbmodel.transformers.build(name), tmp_path / "m.fbm")
        return folder, TextModel(tmp_path / "m.fbm")

    yield build
    (tmp_path / "m.fbm").unlink(missing_ok=True)


def test_entities(built):
    folder, model = built("dslim/bert-base-NER")
    texts = [STORY, "Nothing here.", LONG]
    found = model.entities(texts)
    assert_same_entities(found, pipeline_entities(folder, texts, "first", 128))
    assert len(transformers.AutoTokenizer.from_pretrained(folder).tokenize(LONG)) > 512
    assert (found[2][-1].label, found[2][-1].text) == ("PER", "Henrietta Okonkwo")


def test_questions(built, tmp_path):
    folder, model = built("distilbert/distilbert-base-cased-distilled-squad")
    questions = [
        {"question": "Where is the bakery?", "context": STORY},
        {"question": "Who is Marta's partner?", "context": STORY, "align_to_words": False},
        {"question": "How long should the dough be left?", "context": LONG},
        {"question": "Who built the lighthouse?", "context": LONG},
    ]
    ours = [model.answer(**each) for each in questions]
    theirs = pipeline_answers(install_transformers_4(tmp_path / "older"), folder, questions)
    assert [list(answer) for answer in ours] == [pytest.approx(answer, abs=2e-4) for answer in theirs]
    assert ours[-1].text == "Henrietta Okonkwo"


def test_zero_shot_labels(built):
    folder, model = built("facebook/bart-large-mnli")
    classify = transformers.pipeline("zero-shot-classification", str(folder), device=-1)
    for text, labels, options in (
        ("The visitors scored twice and took the cup.", ["politics", "sport", "cooking"], {}),
        (STORY, ["food", "law"], {"multi_label": True, "hypothesis_template": "It is about {}."}),
        (LONG * 2, ["bread"], {}),
    ):
        [ours], theirs = model.classify([text], labels=labels, **options), classify(text, labels, **options)
        assert list(ours) == theirs["labels"]
        assert list(ours.values()) == pytest.approx(theirs["scores"], abs=2e-4)
