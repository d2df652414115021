"""A built file gives its checkpoint back: as a folder for the libraries, and to be built again."""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import fbmodel
from fbmodel.cli import main
from fbmodel.text import TextModel
from tests.formats.test_built_folders import GOLDEN, read
from tests.support import ROOT, optional
from tests.transformers.checkpoints import (
    TEMPLATE,
    TEXTS,
    byte_tokenizer,
    greedy,
    save_checkpoint,
    torch,
    transformers,
    write_vocabulary,
)

pytestmark = pytest.mark.heavy
library = optional("sentence_transformers")
build = fbmodel.transformers.build
ANSWERS = json.loads((ROOT / "tests/golden/v1-built.json").read_text())
LONG = [*TEXTS, "The Start differs from the End, " + "and it goes on " * 30]
CHAT = [{"role": "user", "content": "Hi"}]


def folder_of(file, folder, **options):
    fbmodel.save(fbmodel.load(file), f"{folder}/", **options)
    return folder


def built(source, file, *task):
    fbmodel.save(build(source, *task), file)
    return file


def command(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def assert_same_weights(folder, original):
    ours, theirs = (fbmodel.load(each / "model.safetensors").tensors for each in (folder, original))
    assert set(ours) == set(theirs)
    for name, weight in theirs.items():
        np.testing.assert_array_equal(ours[name], weight, strict=True)


def assert_same_tokenizer(folder, original):
    ours, theirs = map(transformers.AutoTokenizer.from_pretrained, (folder, original))
    assert (type(ours), ours.chat_template) == (type(theirs), theirs.chat_template)
    assert set(ours.all_special_tokens) == set(theirs.all_special_tokens)
    assert ours(LONG, padding=True, truncation=True) == theirs(LONG, padding=True, truncation=True)


def embedded(folder, **options):
    return library.SentenceTransformer(str(folder)).encode(LONG, **options)


def test_the_first_releases_files_give_their_answers(tmp_path):
    chat, embedder, ranker = (folder_of(file, tmp_path / name) for name, file in GOLDEN.items())
    assert greedy(chat, CHAT, 20)[1] == TextModel(GOLDEN["chat"]).generate(CHAT, 20)
    np.testing.assert_allclose(embedded(embedder), TextModel(GOLDEN["embedder"]).embed(LONG), atol=1e-4)
    np.testing.assert_allclose(embedded(embedder)[:3], ANSWERS["embeddings"], atol=1e-4)
    scores = library.CrossEncoder(str(ranker)).predict([("a query", text) for text in LONG])
    np.testing.assert_allclose(scores, TextModel(GOLDEN["ranker"]).rerank("a query", LONG), atol=1e-4)


def test_edited_metadata_comes_through(tmp_path):
    edits = {"text.max_length": 24, "text.truncation_side": "left", "text.default_prompt": "ask"}
    edits["text.prompts"] = {"ask": "Q: "}
    fbmodel.edit(GOLDEN["embedder"], output=(file := tmp_path / "embedder.fbm"), metadata=edits)
    np.testing.assert_allclose(
        embedded(folder_of(file, tmp_path / "e")), TextModel(file).embed(LONG), atol=1e-4
    )
    edits |= {"labels": ["fit"], "text.activation": "none", "text.rank_activation": "none"}
    fbmodel.edit(GOLDEN["ranker"], output=(file := tmp_path / "ranker.fbm"), metadata=edits)
    folder, ours = str(folder_of(file, tmp_path / "r")), TextModel(file)
    scores = library.CrossEncoder(folder).predict([("a", text) for text in LONG])
    np.testing.assert_allclose(scores, ours.rerank("a", LONG), atol=1e-4)
    [answer] = transformers.pipeline("text-classification", folder)(LONG[-1], truncation=True)
    assert [{answer["label"]: pytest.approx(answer["score"], abs=1e-4)}] == ours.classify(LONG[-1])
    assert fbmodel.transformers.from_pretrained(file).config.id2label == {0: "fit"}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """A checkpoint with every kind of stage and setting, and its build."""
    top, stages = tmp_path_factory.mktemp("embedder"), library.sentence_transformer.modules
    write_vocabulary(save_checkpoint(top / "bert", "bert", "", tokenizer=False, num_hidden_layers=1))
    sides = {"do_lower_case": False, "truncation_side": "left"}
    modules = [
        stages.Transformer(str(top / "bert"), processor_kwargs=sides),
        stages.Pooling(32, sorted(stages.Pooling.POOLING_MODES), include_prompt=False),
        stages.Dropout(),
        stages.Dense(192, 16, use_residual=True),
        stages.Dense(16, 16, bias=False, activation_function=torch.nn.GELU()),
        stages.LayerNorm(16),
        stages.Normalize(),
    ]
    prompts = {"prompts": {"query": "find this, ", "other": "x "}, "default_prompt_name": "query"}
    whole = library.SentenceTransformer(modules=modules, truncate_dim=12, similarity_fn_name="dot", **prompts)
    whole.save(str(folder := top / "whole"), create_model_card=False)
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 30, "do_lower_case": true}')
    return folder, built(folder, top / "embedder.fbm")


@pytest.mark.slow
def test_an_embedders_folder_gives_the_checkpoints_answers(embedder, tmp_path):
    original, file = embedder
    command("convert", file, f"{(folder := tmp_path / 'new')}/")
    for part in ("", "3_Dense", "4_Dense", "5_LayerNorm"):
        assert_same_weights(folder / part, original / part)
    assert_same_tokenizer(folder, original)
    for options in ({}, {"prompt_name": "other"}):
        np.testing.assert_array_equal(embedded(folder, **options), embedded(original, **options))
    assert library.SentenceTransformer(str(folder)).similarity_fn_name == "dot"
    # As the first release built it.
    older = fbmodel.load(file).model
    for name in older.assets.keys() - {"config.json", "tokenizer.json"}:
        del older.assets[name]
    older.assets["tokenizer_config.json"] = json.dumps(
        {"tokenizer_class": "TokenizersBackend", "pad_token": "[PAD]", "sep_token": "[SEP]"}
    ).encode()
    fbmodel.save(older, f"{tmp_path}/older/")
    np.testing.assert_allclose(embedded(tmp_path / "older"), embedded(original), atol=1e-6)


@pytest.mark.slow
def test_an_embedder_is_built_again_over_itself_with_its_edits(embedder, tmp_path):
    edits = {"text.max_length": 20, "owner": "us", "revision": "abc", "license": "mit"}
    papers = {"README.md": b"A card.", "notes.txt": b"Ours."}
    fbmodel.edit(embedder[1], output=(file := tmp_path / "m.fbm"), metadata=edits, assets=papers)
    before = fbmodel.load(file, mode="read").model
    command("build", file, file)
    after = fbmodel.load(file)
    assert (dict(after.metadata), set(after.tensors)) == (dict(before.metadata), set(before.tensors))
    assert {name: after.assets[name] for name in papers} == papers
    np.testing.assert_allclose(TextModel(file).embed(LONG), TextModel(before).embed(LONG), atol=1e-6)


@pytest.fixture(scope="module")
def generator(tmp_path_factory):
    """A bfloat16 checkpoint with tied weights that lack their prefix, and its build."""
    top = tmp_path_factory.mktemp("generator")
    folder = save_checkpoint(top / "llama", "llama", "ForCausalLM", dtype=torch.bfloat16, num_hidden_layers=1)
    weights = fbmodel.load(folder / "model.safetensors", mode="read").tensors
    bare = {name.removeprefix("model."): weight for name, weight in weights.items()}
    fbmodel.save(bare, folder / "model.safetensors", metadata={"format": "pt"})
    tokenizer = byte_tokenizer(frames=False)
    tokenizer.padding_side, tokenizer.model_max_length = "left", 40
    tokenizer.chat_template = {"default": TEMPLATE, "tool_use": "tools"}
    tokenizer.save_pretrained(folder)
    transformers.GenerationConfig(eos_token_id=2, repetition_penalty=2.0).save_pretrained(folder)
    return folder, built(folder, top / "llama.fbm")


@pytest.mark.slow
def test_a_generators_folder_gives_the_checkpoints_answers(generator, tmp_path):
    original, file = generator
    assert_same_weights(folder := folder_of(file, tmp_path), original)
    assert_same_tokenizer(folder, original)
    ours, theirs = (transformers.pipeline("text-generation", str(each)) for each in (folder, original))
    assert ours.model.dtype is torch.bfloat16
    for prompts in (CHAT, TEXTS[:2]):
        options = {"max_new_tokens": 12, "do_sample": False, "batch_size": 2}
        assert ours(prompts, **options) == theirs(prompts, **options)
    assert fbmodel.transformers.from_pretrained(file).dtype is torch.float32


@pytest.mark.slow
def test_another_task_gets_its_own_architecture_and_may_lose_nothing(generator, tmp_path):
    shutil.copy(generator[1], file := tmp_path / "m.fbm")
    command("build", file, file, "--task", "feature-extraction")
    assert fbmodel.load(file).metadata["source"] == "llama"
    assert_same_weights(folder := folder_of(file, tmp_path / "out"), generator[0])
    assert read(folder, "config.json")["architectures"] == ["LlamaModel"]
    assert read(folder, "generation_config.json")["repetition_penalty"] == 2
    # One by one, since its tokenizer pads on the left, which moves the positions.
    theirs = library.SentenceTransformer(str(folder), model_kwargs={"dtype": torch.float32})
    np.testing.assert_allclose(
        theirs.encode(TEXTS[:3], batch_size=1), TextModel(file).embed(TEXTS[:3]), atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("is_converted", [False, True], ids=["built", "converted"])
def test_a_head_that_the_task_leaves_out_goes_only_when_told(tmp_path, is_converted):
    shutil.copy(GOLDEN["ranker"], file := tmp_path / "m.fbm")
    if is_converted:
        fbmodel.convert(folder_of(GOLDEN["ranker"], tmp_path / "ranker"), file)
    before, model = file.read_bytes(), build(file, "feature-extraction")
    with pytest.raises(
        fbmodel.SerializationError, match=r"leaves out \('classifier\.\w+', 'classifier\.\w+'\)"
    ):
        fbmodel.save(model, file)
    assert file.read_bytes() == before
    fbmodel.save(model, file, allow_loss=True)
    assert (TextModel(file).task, fbmodel.load(file).metadata["source"]) == ("feature-extraction", "ranker")


@pytest.mark.slow
def test_the_first_releases_generator_is_built_again_over_itself(tmp_path):
    shutil.copy(GOLDEN["chat"], file := tmp_path / "m.fbm")
    command("build", file, file)
    assert TextModel(file).generate(CHAT, 20) == TextModel(GOLDEN["chat"]).generate(CHAT, 20)


@pytest.mark.slow
def test_an_image_classifier_keeps_its_names_labels_and_preprocessor(tmp_path):
    labels = {"id2label": {0: "cat", 1: "dog", 2: "owl"}}
    original = save_checkpoint(
        tmp_path / "vit", "vit", "ForImageClassification", num_hidden_layers=1, **labels
    )
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    (original / "preprocessor_config.json").write_text(json.dumps(settings | {"image_mean": [0.1, 0.2, 0.9]}))
    assert_same_weights(folder := folder_of(built(original, tmp_path / "m.fbm"), tmp_path / "out"), original)
    image = optional("PIL.Image").radial_gradient("L").convert("RGB")
    ours, theirs = (transformers.pipeline("image-classification", str(each)) for each in (folder, original))
    assert ours(image) == theirs(image)


def test_a_file_that_holds_no_checkpoint_is_refused(tmp_path):
    fbmodel.save({"w": np.ones(3)}, plain := tmp_path / "plain.fbm")
    fbmodel.save(fbmodel.load(GOLDEN["chat"]), escaping := tmp_path / "out.fbm", assets={"../x": b""})
    for file, message in ((plain, r"plain\.fbm: has no config\.json"), (escaping, "not a plain path")):
        with pytest.raises(fbmodel.ValidationError, match=message):
            build(file)
