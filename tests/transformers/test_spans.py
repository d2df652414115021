"""Builds for entities, questions and zero-shot labels, and the checks that end them."""

import inspect
import json
import re
import shutil

import pytest

import fbmodel
from fbmodel.errors import UnsupportedFormatError, ValidationError
from fbmodel.ir.tensors import identity_of
from fbmodel.passes.weights import with_tensors
from fbmodel.text import TextModel
from fbmodel.text.settings import Task
from tests.transformers.checkpoints import save_checkpoint, tokenizers, transformers
from tests.transformers.spans import STORY, TAGS, assert_same_entities, named, pipeline_entities, save_bert

pytestmark = pytest.mark.slow
CLASSES = ["contradiction", "neutral", "entailment"]


def built(folder, task):
    """With the build's draft, by which a test can check it again without tracing."""
    from fbmodel.transformers.tasks.families import FAMILIES

    drafts, check = [], FAMILIES[task].check
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FAMILIES[task], "check", lambda *both: (drafts.append(both[0]), check(*both)))
        model = fbmodel.transformers.build(folder)
    return folder, drafts[0], model


@pytest.fixture(scope="module")
def spans():
    from fbmodel.transformers.tasks import spans

    return spans


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagger")
    return built(save_bert(folder, "ForTokenClassification", vocab_size=270, **named(TAGS)), Task.ENTITIES)


@pytest.fixture(scope="module")
def answerer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("answerer")
    return built(save_bert(folder, "ForQuestionAnswering", vocab_size=270), Task.QUESTIONS)


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    folder = tmp_path_factory.mktemp("judge")
    save_checkpoint(folder, "bert", "ForSequenceClassification", num_hidden_layers=1, **named(CLASSES))
    edit(folder / "tokenizer_config.json", model_max_length=96)
    return built(folder, Task.CLASSIFICATION)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def changed(model, **metadata):
    return model.replace(metadata=dict(model.metadata) | metadata)


def other_tokenizer(kind, **settings):
    """RoBERTa's offsets leave out a word's space, and those of sentencepiece have it."""
    special = {"pad_token": "<pad>", "cls_token": "<s>", "sep_token": "</s>", "unk_token": "<unk>"}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    splitters = tokenizers.pre_tokenizers
    backend.pre_tokenizer = splitters.ByteLevel() if kind == "roberta" else splitters.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=140, special_tokens=list(special.values()))
    backend.train_from_iterator([STORY], trainer)
    frame = {"trim_offsets": kind == "roberta", "add_prefix_space": True}
    backend.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 1), **frame)
    settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_max_length=96, **special | settings
    )


def with_tokenizer(spans, draft, model, tokenizer):
    """As if the checkpoint had had this one."""
    checkpoint = draft.checkpoint._replace(tokenizer=tokenizer)
    draft = draft._replace(checkpoint=checkpoint, metadata=dict(draft.metadata), assets=dict(draft.assets))
    spans.recipe(draft)
    return draft, model.replace(metadata=draft.metadata, assets=draft.assets)


def test_entities_are_the_pipelines_whole_words(tagger):
    folder, _, model = tagger
    texts = ["Ann met Bo.", "Bo met Ann.", "nai\u0308ve 한국어 x", STORY * 3]
    assert_same_entities(TextModel(model).entities(texts), pipeline_entities(folder, texts, "first", 47))


def test_tokens_are_joined_by_their_tags_where_a_tokenizer_marks_no_words(spans, tagger, tmp_path):
    folder, draft, model = tagger
    for name in ("config.json", "model.safetensors"):
        shutil.copy(folder / name, tmp_path)
    (tokenizer := other_tokenizer("sentencepiece")).save_pretrained(tmp_path)
    ours = TextModel(with_tokenizer(spans, draft, model, tokenizer)[1]).entities([STORY * 3])
    assert_same_entities(ours, pipeline_entities(tmp_path, [STORY * 3], "simple", 47))


@pytest.mark.parametrize("kind", ["roberta", "sentencepiece"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_other_tokenizers_pass_the_check(spans, tagger, answerer, kind, side):
    for _, draft, model in (tagger, answerer):
        tokenizer = other_tokenizer(kind, truncation_side=side, padding_side=side)
        draft, model = with_tokenizer(spans, draft, model, tokenizer)
        spans.check(draft, model)
        assert model.metadata.get("text.context_first", side == "left") is (side == "left")


def test_the_check_fails_for_a_spoiled_file(spans, tagger, answerer, judge):
    for check, (_, draft, model), spoiled in (
        (spans.check, tagger, {"labels": TAGS[::-1]}),
        (spans.check, tagger, {"text.truncation_side": "left"}),
        (spans.check, tagger, {"text.max_length": 50}),
        (spans.check, answerer, {"text.no_answer_id": -1}),
        (spans.check, answerer, {"text.context_first": True}),
        (spans.check, answerer, {"text.truncation_side": "left"}),
        (spans.zero_shot.check_zero_shot, judge, {"labels": CLASSES[::-1]}),
        (spans.zero_shot.check_zero_shot, judge, {"text.truncation_side": "left"}),
    ):
        with pytest.raises(ValidationError, match="the file would give"):
            check(draft, changed(model, **spoiled))


def test_a_tie_does_not_fail_the_check(spans, tagger, answerer):
    for (_, draft, model), head in ((tagger, "classifier.weight"), (answerer, "qa_outputs.weight")):
        zeros = {identity_of(model.tensors.entry(head)): {"": model.tensors[head] * 0}}
        spans.check(draft, with_tensors(model, zeros))


def test_the_pipelines_read_nothing_of_a_config_but_its_labels():
    for pipeline in (transformers.TokenClassificationPipeline, transformers.ZeroShotClassificationPipeline):
        read = set(re.findall(r"model\.config\b\.?(\w*)", inspect.getsource(pipeline)))
        assert read
        assert read <= {"id2label", "label2id"}


def test_a_pipeline_of_the_checkpoints_own_is_refused(tagger, tmp_path):
    shutil.copytree(tagger[0], tmp_path / "m")
    edit(tmp_path / "m/config.json", custom_pipelines={"token-classification": {"impl": "own.Pipeline"}})
    with pytest.raises(UnsupportedFormatError, match="custom_pipelines"):
        fbmodel.transformers.build(tmp_path / "m")


def test_a_file_goes_back_to_a_folder(tagger, tmp_path):
    fbmodel.save(changed(tagger[2], labels=TAGS[::-1]), tmp_path / "m.fbm")
    fbmodel.convert(tmp_path / "m.fbm", f"{tmp_path}/back/")
    theirs = pipeline_entities(tmp_path / "back", [STORY], "first", 47)
    assert_same_entities(TextModel(tmp_path / "m.fbm").entities(STORY), theirs)


def test_a_file_is_built_again_and_quantized(answerer, tmp_path):
    fbmodel.save(answerer[2], tmp_path / "m.fbm")
    again = fbmodel.transformers.build(tmp_path / "m.fbm", quantize="int8")
    assert re.match(r"same answer .* questions about sample texts", again.metadata["drift"])
    ours, theirs = (TextModel(model).answer("Who?", "Ann met Bo.") for model in (again, answerer[2]))
    assert ours == theirs._replace(score=pytest.approx(theirs.score, rel=0.2))


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (["sport", "law", "a much longer label than those"], {}),
        (["sport", "law"], {"multi_label": True, "hypothesis_template": "{{{0}}} is {0}."}),
        (["only"], {}),
    ],
)
def test_zero_shot_labels_are_the_pipelines(judge, labels, options):
    texts = ["Ann met Bo.", "naïve 東京", STORY * 200]
    theirs = transformers.pipeline("zero-shot-classification", str(judge[0]), device=-1)(
        texts, labels, **options
    )
    ours = TextModel(judge[2]).classify(texts, labels=labels, **options)
    assert [list(row) for row in ours] == [row["labels"] for row in theirs]
    assert [list(row.values()) for row in ours] == [pytest.approx(row["scores"], abs=1e-4) for row in theirs]


def test_the_sentence_about_a_label_is_whole_or_refused(judge):
    classify = transformers.pipeline("zero-shot-classification", str(judge[0]), device=-1)
    model, refused = TextModel(judge[2]), 0
    for label in ("x" * length for length in range(66, 80)):
        try:
            [ours] = model.classify([STORY], labels=[label])
        except ValidationError:
            refused += 1
        else:
            assert [ours[label]] == pytest.approx(classify(STORY, [label])["scores"], abs=1e-5)
    assert 0 < refused < 14


def test_zero_shot_labels_load_no_second_tokenizer(judge):
    model = TextModel(judge[2])
    assert model._zero_shot()._tokenizer.backend is model._tokenizer.backend


def test_the_check_takes_class_numbers_that_are_written_as_text(spans, judge, monkeypatch):
    _, draft, model = judge
    monkeypatch.setattr(draft.network.config, "label2id", {name: str(n) for n, name in enumerate(CLASSES)})
    spans.zero_shot.check_zero_shot(draft, model)
    with pytest.raises(ValidationError, match="the file would give"):
        spans.zero_shot.check_zero_shot(draft, changed(model, labels=CLASSES[::-1]))


def test_bad_labels_and_long_texts_are_refused(judge):
    model = TextModel(judge[2])
    room = 96 - 3 - len("This example is sport.")
    assert model.classify([], labels=["law"]) == []
    assert len(model.classify(["", "x" * room], labels=["law", "sport"], truncate=False)) == 2
    for texts, options, message in (
        (["", "x" * (room + 1)], {"labels": ["law", "sport"], "truncate": False}, "text 1 is too long"),
        ([("a", "pair")], {"labels": ["law"]}, "not a string"),
        ("Ann", {"labels": "law, sport"}, "list of strings"),
        ("Ann", {"labels": []}, "at least one"),
        ("Ann", {"labels": ["law", " "]}, "label 1"),
        ("Ann", {"labels": ["law", "law"]}, "twice"),
        ("Ann", {"labels": ["x" * 90]}, "shorten the label"),
        ("Ann", {"labels": ["x"], "hypothesis_template": "{}" * 1000}, "shorten the label"),
        *(
            ("Ann", {"labels": ["law"], "hypothesis_template": template}, "plain {}")
            for template in ("none", "{", "{name}", "{0.__class__}", "{:9999999999}", 3)
        ),
    ):
        with pytest.raises(ValidationError, match=re.escape(message)):
            model.classify(texts, **options)
