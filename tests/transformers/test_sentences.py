"""Embedders, rankers and classifiers give their reference's answer from raw text, or do not build."""

import inspect
import json
import re
import shutil

import numpy as np
import pytest

import fbmodel
from fbmodel import UnsupportedFormatError, ValidationError
from fbmodel.text import TextModel
from tests.support import optional
from tests.transformers.checkpoints import TEXTS, save_checkpoint, torch, transformers, write_vocabulary

library = optional("sentence_transformers")

from fbmodel.transformers import building, sentence_keys, text_metadata, tokenizer_keys  # noqa: E402

pytestmark = [pytest.mark.heavy, pytest.mark.slow]
modules = library.sentence_transformer.modules
LONG = [*TEXTS[:3], "The Start differs from the End, " + "and it goes on " * 30]
PAIRS = [("A query", text) for text in LONG]
NETWORK, PIPELINE = "sentence_bert_config.json", "config_sentence_transformers.json"
TEMPLATE = (
    "{{ bos_token }}{{ task }}{{ mood }}{% for m in messages %}{{ m.role[0] }}:"
    "{{ m.content if m.content is string else m.content[0].text | upper }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>so{% endif %}"
)
TEXT = {"method": "forward", "method_output_name": "last_hidden_state"}
TRACED = {}


def build(source, task=None, *, like):
    """Settings change no graph, so all the checkpoints that are `like` each other share one trace."""
    trace = building._traced

    def traced(*arguments):
        if like not in TRACED:
            TRACED[like] = trace(*arguments)
        return TRACED[like]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(building, "_traced", traced)
        return fbmodel.transformers.build(source, task)


def edited(original, folder, changes):
    shutil.copytree(original, folder)
    for name, change in changes.items():
        if change is None:
            (folder / name).unlink()
        elif isinstance(change, str):
            (folder / name).write_text(change)
        else:
            old = json.loads((folder / name).read_text()) if (folder / name).exists() else {}
            new = [old[0] | change, *old[1:]] if isinstance(old, list) else old | change
            (folder / name).write_text(json.dumps(new))
    return folder


def embeddings(model, named=None):
    if isinstance(model, fbmodel.Model):
        return TextModel(model).embed(LONG, prompt_name=named)
    theirs = library.SentenceTransformer(str(model))
    return getattr(theirs, f"encode_{named}" if named else "encode")(LONG)


def scores(model):
    if not isinstance(model, fbmodel.Model):
        return library.CrossEncoder(str(model)).predict(PAIRS)
    if len(labels := model.metadata["labels"]) == 1:
        return TextModel(model).rerank(PAIRS[0][0], LONG)
    return np.array([[row[label] for label in labels] for row in TextModel(model).classify(PAIRS)])


def assert_follows(folder, answers, like, task=None):
    """Also in the folder that the file gives back, and in a file that is built from the file."""
    expected, model = answers(folder), build(folder, task, like=like)
    fbmodel.save(model, file := folder.parent / "model.fbm")
    fbmodel.save(fbmodel.load(file), f"{folder.parent}/back/")
    again = build(file, like=like)
    for each in (model, folder.parent / "back", again):
        np.testing.assert_allclose(answers(each), expected, atol=2e-4)
    assert dict(again.metadata) == dict(model.metadata)
    return model


def saved(kind, parts, folder, **options):
    kind(modules=parts, **options).save(str(folder), create_model_card=False)
    return folder


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("bert"), "bert", "", num_hidden_layers=1)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = save_checkpoint(tmp_path_factory.mktemp("llama"), "llama", "ForCausalLM", num_hidden_layers=1)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def embedder(bert, tmp_path_factory):
    parts = [modules.Transformer(str(bert)), modules.Pooling(32), modules.Normalize()]
    prompts = {"query": "find ", "document": ""}
    return saved(library.SentenceTransformer, parts, tmp_path_factory.mktemp("embedder"), prompts=prompts)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    top = tmp_path_factory.mktemp("classifier")
    save_checkpoint(top / "bare", "bert", "ForSequenceClassification", num_hidden_layers=1, num_labels=3)
    library.CrossEncoder(str(top / "bare")).save(str(top / "whole"), create_model_card=False)
    return top / "whole"


def with_template(form, **network):
    modalities = {"text": TEXT, "message": TEXT | {"format": form}}
    return {"chat_template.jinja": TEMPLATE, NETWORK: {"modality_config": modalities, **network}}


SETTINGS = {
    "flat messages": with_template("flat", query_length=30),
    "structured messages": with_template(
        "structured",
        processing_kwargs={"chat_template": {"add_generation_prompt": True, "mood": "!", "max_length": 50}},
    ),
    "no suffix": with_template("flat", processing_kwargs={"chat_template": {"restore_suffix": False}}),
    "processing": {NETWORK: {"processing_kwargs": {"text": {"max_length": 12}}, "query_length": 9}},
    "roles": {NETWORK: {"query_length": 9, "document_length": 20}},
    "end token": {NETWORK: {"tokenizer_args": {"add_eos_token": True, "model_max_length": 40}}},
    "older name": {
        NETWORK: None,
        "sentence_roberta_config.json": {"max_seq_length": 11, "do_lower_case": True},
    },
}


def by_role(model):
    return np.stack([embeddings(model, named) for named in (None, "query", "document")])


@pytest.mark.parametrize("changes", SETTINGS.values(), ids=SETTINGS)
def test_an_embedders_settings_are_followed(embedder, tmp_path, changes):
    model = assert_follows(edited(embedder, tmp_path / "m", changes), by_role, "mean")
    assert np.abs(by_role(model) - by_role(embedder)).max() > 0.01


def test_the_poolers_output_of_a_network_with_arguments_for_its_config(bert, tmp_path):
    text = TEXT | {"method_output_name": "pooler_output"}
    first = modules.Transformer(
        str(bert), modality_config={"text": text}, module_output_name="sentence_embedding"
    )
    plain = saved(library.SentenceTransformer, [first, modules.Dense(32, 8)], tmp_path / "plain")
    folder = edited(plain, tmp_path / "m", {NETWORK: {"config_args": {"hidden_act": "tanh"}}})
    model = assert_follows(folder, embeddings, "pooler")
    assert np.abs(embeddings(model) - embeddings(plain)).max() > 0.01


@pytest.mark.parametrize("changes", [{}, {"chat_template.jinja": None}], ids=["template", "plain"])
def test_a_bare_causal_model_embeds_by_its_last_token(llama, tmp_path, changes):
    assert_follows(edited(llama, tmp_path / "m", changes), embeddings, "last", "feature-extraction")


def test_a_cross_encoder_whose_head_is_among_its_stages(bert, tmp_path):
    head = modules.Dense(16, 1, activation_function=None, module_output_name="scores")
    parts = [modules.Transformer(str(bert)), modules.Pooling(32, "cls"), modules.Dense(32, 16)]
    folder = saved(library.CrossEncoder, [*parts, modules.LayerNorm(16), head], tmp_path / "m")
    assert assert_follows(folder, scores, "head").metadata["task"] == "text-ranking"


def test_a_causal_ranker_that_scores_a_token_after_its_template(llama, tmp_path):
    options = {"processing_kwargs": {"chat_template": {"add_generation_prompt": True}}}
    first = modules.Transformer(str(llama), transformer_task="text-generation", **options)
    parts = [first, library.cross_encoder.modules.LogitScore(40, 41)]
    prompts = {"prompts": {"judge": "Fits?"}, "default_prompt_name": "judge"}
    folder = saved(library.CrossEncoder, parts, tmp_path / "m", activation_fn=torch.nn.Identity(), **prompts)
    ranker = TextModel(assert_follows(folder, scores, "token"))
    with pytest.raises(ValidationError, match="text 3 is too long"):
        ranker.rerank("A query", LONG, truncate=False)


@pytest.mark.parametrize("template", [TEMPLATE, "{{ messages[-1].content }}"], ids=["pairs", "chats"])
def test_a_bare_ranker_has_its_template_only_where_its_reference_does(tmp_path, template):
    folder = save_checkpoint(
        tmp_path / "m", "bert", "ForSequenceClassification", num_hidden_layers=1, num_labels=1
    )
    plain = scores(folder)
    (folder / "chat_template.jinja").write_text(template)
    if template == TEMPLATE:
        model = assert_follows(folder, scores, "ranker")
    else:
        np.testing.assert_allclose(scores(model := build(folder, like="ranker")), plain, atol=1e-4)
    [answer] = transformers.pipeline("text-classification", str(folder))(LONG[0])
    assert TextModel(model).classify(LONG[0]) == [{answer["label"]: pytest.approx(answer["score"], abs=1e-4)}]


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("activation", ["Softmax", "Sigmoid"])
def test_a_classifier_with_an_activation_and_a_default_prompt(classifier, tmp_path, activation):
    own = {"activation_fn": f"torch.nn.{activation}", "prompts": {"p": "Is it? "}, "default_prompt_name": "p"}
    assert_follows(edited(classifier, tmp_path / "m", {PIPELINE: own}), scores, "classifier")


def test_an_activation_that_only_the_config_of_a_classifier_names(classifier, tmp_path):
    config = {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Sigmoid"}}
    folder = edited(classifier.parent / "bare", tmp_path / "m", {"config.json": config})
    np.testing.assert_allclose(scores(build(folder, like="classifier")), scores(folder), atol=2e-4)


def test_a_decoder_without_a_padding_token_classifies_by_its_very_last_token(tmp_path):
    sizes = {"num_hidden_layers": 1, "num_labels": 3, "pad_token_id": None}
    plain = save_checkpoint(tmp_path / "plain", "llama", "ForSequenceClassification", **sizes)
    folder = edited(plain, tmp_path / "m", {"tokenizer_config.json": {"pad_token": None}})
    # The pipeline also reads a pair with an empty second text as one text.
    given = [*TEXTS[:2], {"text": "a", "text_pair": "b"}, {"text": "a", "text_pair": ""}]
    theirs = transformers.pipeline("text-classification", str(folder))(given, top_k=None)
    ours = TextModel(build(folder, like="decoder")).classify([*TEXTS[:2], ("a", "b"), ("a", "")])
    assert ours == [pytest.approx({each["label"]: each["score"] for each in row}, abs=1e-4) for row in theirs]


def test_an_old_tokenizer_with_its_many_ignored_keys(bert, tmp_path):
    old = {"name_or_path": "old", "special_tokens_map_file": "/gone.json", "full_tokenizer_file": None}
    old |= {"do_basic_tokenize": True, "max_length": 128, "stride": 0, "truncation_strategy": "longest_first"}
    changes = {"tokenizer.json": None, "tokenizer_config.json": json.dumps(old)}
    write_vocabulary(folder := edited(bert, tmp_path / "m", changes))
    np.testing.assert_allclose(embeddings(build(folder, like="bare")), embeddings(folder), atol=1e-4)


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        *(
            (file, {"novelty": 1}, "novelty")
            for file in ("modules.json", PIPELINE, NETWORK, "1_Pooling/config.json", "tokenizer_config.json")
        ),
        (NETWORK, {"processing_kwargs": {"text": {"truncation": "only_first"}}}, "truncation"),
        (NETWORK, {"processing_kwargs": {"chat_template": {"chat_template": "other"}}}, "chat_template"),
        (NETWORK, {"query_expansion": {"strategy": "fixed", "length": 8}}, "query_expansion"),
        (NETWORK, {"modality_config": {"text": TEXT | {"method": "encode"}}}, "method"),
        (NETWORK, {"tokenizer_args": {"tokenizer_file": "/elsewhere.json"}}, "tokenizer_file"),
        (NETWORK, {"config_args": {"_configuration_file": "/elsewhere.json"}}, "_configuration_file"),
        (NETWORK, {"model_args": {"variant": "other"}}, "variant"),
        (PIPELINE, {"model_type": "SparseEncoder"}, "model_type"),
        ("tokenizer_config.json", {"split_special_tokens": True}, "split_special_tokens"),
    ],
)
def test_a_setting_that_is_not_followed_is_refused_by_name(embedder, tmp_path, file, change, named):
    with pytest.raises(UnsupportedFormatError, match=f"{re.escape(file)}.*'{named}'"):
        build(edited(embedder, tmp_path / "m", {file: change}), like="mean")


def test_a_classifiers_config_is_refused_by_name(classifier, tmp_path):
    for named, changes in {
        "top_k": {"config.json": {"task_specific_params": {"text-classification": {"top_k": 1}}}},
        "novelty": {"config.json": {"sentence_transformers": {"novelty": 1}}},
        "activation_fn": {PIPELINE: {"activation_fn": "torch.nn.Tanh"}},
    }.items():
        with pytest.raises(UnsupportedFormatError, match=f"'{named}'"):
            build(edited(classifier, tmp_path / named, changes), like="classifier")


def test_the_last_check_stops_a_build_that_would_answer_otherwise(embedder, classifier, monkeypatch):
    bare, described = classifier.parent / "bare", text_metadata.text_settings
    for folder, like, spoiled, reference in (
        (embedder, "mean", {"text.truncation_side": "left"}, "SentenceTransformer"),
        (embedder, "mean", {"text.default_prompt": "query"}, "SentenceTransformer"),
        (embedder, "mean", {"text.role_lengths": {"document": 90}}, "SentenceTransformer"),
        (classifier, "classifier", {"text.max_length": 95}, "CrossEncoder"),
        (classifier, "classifier", {"text.activation": "none"}, "pipeline"),
        (bare, "classifier", {"text.activation": "sigmoid"}, "pipeline"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(text_metadata, "text_settings", lambda *all, more=spoiled: described(*all) | more)
            with pytest.raises(ValidationError, match=f"the file would give .* {reference} gives"):
                build(folder, like=like)


def test_the_last_check_stops_a_graph_that_pools_otherwise(embedder, tmp_path):
    build(embedder, like="mean")
    folder = edited(embedder, tmp_path / "m", {"1_Pooling/config.json": {"pooling_mode": "max"}})
    with pytest.raises(ValidationError, match="SentenceTransformer gives"):
        build(folder, like="mean")


def known(table):
    return {*table.followed, *table.ignored, *table.neutral}


def arguments(function):
    return set(inspect.signature(function).parameters) - {"self", "kwargs", "args"}


def read_from(name, *sources):
    pattern = rf"""\b{name}(?:\[|\.get\(|\.pop\(|\.setdefault\()\s*"(\w+)\""""
    return {key for source in sources for key in re.findall(pattern, inspect.getsource(source))}


def test_the_tables_have_every_key_that_the_libraries_read():
    base, classes = library.base.model.BaseModel, (library.SentenceTransformer, library.CrossEncoder)
    pipeline = transformers.pipelines.text_classification
    of_config = set(re.findall(r"model\.config\.(\w+)", inspect.getsource(pipeline))) - {"num_labels"}
    tokenizers = transformers.PreTrainedTokenizerBase.__init__, transformers.TokenizersBackend.__init__
    # These are objects or files that the loading finds, and no settings.
    handed = {"tokenizer", "tokenizer_object", "tokenizer_file", "vocab_file", "_spm_precompiled_charsmap"}
    handed |= {"_json_padding", "_json_truncation"}
    kinds = {
        name: getattr(modules, name, library.cross_encoder.modules.LogitScore)
        for name in sentence_keys.STAGES
    }
    for table, read in (
        (sentence_keys.MODULE, read_from("module_config", base._load_config_modules)),
        (sentence_keys.PIPELINE, read_from("model_config", base, *classes)),
        (sentence_keys.NETWORK, arguments(modules.Transformer.__init__) - {"model_name_or_path"}),
        (sentence_keys.PROCESSING, modules.Transformer._VALID_PROCESSING_KWARGS_KEYS),
        (sentence_keys.MODALITY, set(library.base.modules.transformer.ModalityParams.__annotations__)),
        (sentence_keys.CONFIG, of_config),
        (tokenizer_keys.TOKENIZER, read_from("kwargs", *tokenizers) - handed),
        *((sentence_keys.STAGES[name], set(kind.config_keys)) for name, kind in kinds.items()),
    ):
        assert read
        assert read - known(table) == set()
